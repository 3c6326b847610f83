package cluster

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

// The counters of what a node has done to free disk and memory.
const (
	RewritesMetric = "weir_rewrites_total"
	UnloadsMetric  = "weir_topic_unloads_total"
)

const countInterval = 500 * time.Millisecond

// Reclaimed counts the rewrites of ledgers, merges included, and the unloads of topics.
type Reclaimed struct{ Rewrites, Unloads int }

func (r Reclaimed) String() string {
	return fmt.Sprintf("%d rewrites, %d unloads", r.Rewrites, r.Unloads)
}

// Missing returns an error unless both have happened.
func (r Reclaimed) Missing() (err error) {
	if r.Rewrites == 0 {
		err = errors.New("no ledger was rewritten")
	}
	if r.Unloads == 0 {
		err = errors.Join(err, errors.New("no topic was unloaded"))
	}
	return err
}

// ReclaimCounter adds up the nodes' counters through their restarts. It misses what a node did just before it ended.
type ReclaimCounter struct {
	mu   sync.Mutex
	seen map[boot]Reclaimed
}

// boot is one run of a node's process, whose counters start at 0.
type boot struct {
	node    string
	started float64
}

// CountReclaimed asks the nodes until ctx ends.
func CountReclaimed(ctx context.Context, nodes []Node) *ReclaimCounter {
	c := &ReclaimCounter{seen: map[boot]Reclaimed{}}
	for _, node := range nodes {
		go func() {
			for ; ctx.Err() == nil; time.Sleep(countInterval) {
				if metrics, err := node.Metrics(ctx); err == nil {
					c.note(node.Name, metrics)
				}
			}
		}()
	}
	return c
}

func (c *ReclaimCounter) note(node string, metrics map[string]float64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.seen[boot{node, metrics["process_start_time_seconds"]}] = Reclaimed{
		Rewrites: int(metrics[RewritesMetric]), Unloads: int(metrics[UnloadsMetric]),
	}
}

// Total is the sum so far.
func (c *ReclaimCounter) Total() (total Reclaimed) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, r := range c.seen {
		total.Rewrites += r.Rewrites
		total.Unloads += r.Unloads
	}
	return total
}
