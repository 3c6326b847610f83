package ledger

import (
	"context"
	"slices"

	"github.com/weir/weir/broker/internal/sched"
)

const (
	// A rewrite is small if its old ledgers hold at most smallRewriteBytes. Those spend their time waiting for Raft,
	// so many run at once, and never behind a large one.
	smallRewriteBytes = 256 << 10
	maxSmallRewrites  = 16
	maxLargeRewrites  = 2
)

// rewrites bounds the number and the rate of a node's rewrites.
type rewrites struct {
	m *Manager
	// Each channel holds the turns that are free.
	small, large, lowDisk chan struct{}
	pacer
}

func (rs *rewrites) start(m *Manager) {
	rs.m, rs.small, rs.large, rs.lowDisk = m, turns(maxSmallRewrites), turns(maxLargeRewrites), turns(1)
}

func turns(n int) chan struct{} {
	free := make(chan struct{}, n)
	for range n {
		free <- struct{}{}
	}
	return free
}

// enter waits for the turn of a rewrite of so many bytes.
func (rs *rewrites) enter(ctx context.Context, topic string, bytes int64) (leave func(), err error) {
	bySize := rs.large
	if bytes <= smallRewriteBytes {
		bySize = rs.small
	}
	if err := rs.m.cfg.Sched.Wait(ctx, bySize); err != nil {
		return nil, err
	}
	if !rs.m.tracker.placesOnLowDisk(topic) {
		return func() { bySize <- struct{}{} }, nil
	}
	if err := rs.m.cfg.Sched.Wait(ctx, rs.lowDisk); err != nil {
		bySize <- struct{}{}
		return nil, err
	}
	return func() {
		rs.lowDisk <- struct{}{}
		bySize <- struct{}{}
	}, nil
}

// placesOnLowDisk reports whether a new ledger of a topic would need a store that is low on disk.
func (t *tracker) placesOnLowDisk(topic string) bool {
	layout, _ := t.place(topic, true, nil)
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.ContainsFunc(layout.stores, (*member).low)
}

// pace waits until the rate allows a step, and delays later steps by its cost.
func (rs *rewrites) pace(ctx context.Context, cost int64) error {
	cfg := &rs.m.cfg
	now := cfg.Sched.Now()
	start, _ := rs.reserve(now, cost, cfg.RewriteRate)
	wait := start.Sub(now)
	if wait <= 0 {
		return ctx.Err()
	}
	return sched.Sleep(ctx, cfg.Sched, wait)
}
