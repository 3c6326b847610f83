package ledger

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/metadata"
)

// BenchmarkAppend appends to stores on disks in memory, so it shows what the code costs.
func BenchmarkAppend(b *testing.B) {
	for _, nodes := range []int{1, 3} {
		b.Run(fmt.Sprint(nodes, " nodes"), func(b *testing.B) {
			c := newCluster(b, nodes, func(c *cluster) { c.memory = 1 << 20 })
			n := c.node("n1")
			l := n.open(c.topic("a"))
			b.ReportAllocs()
			for b.Loop() {
				e := entry.Alloc(128)
				c.must(n.memory.Publishes.Acquire(context.Background(), int64(len(e))))
				l.Append(e, c.mustAsync)
			}
			c.must(l.Close(c.context()))
		})
	}
}

func (c *cluster) mustAsync(err error) {
	if err != nil {
		c.t.Error(err)
	}
}

// BenchmarkSweep sweeps 100,000 loaded topics, each with a sealed ledger in both of its logs.
func BenchmarkSweep(b *testing.B) {
	c := newCluster(b, 1, func(c *cluster) { c.config.SweepEvery = time.Hour })
	n := c.node("n1")
	n.own()
	for i := range 100_000 {
		ref := c.topic(fmt.Sprint(i))
		for _, ref.Kind = range []metadata.LogKind{metadata.MessageLog, metadata.StateLog} {
			opening := &metadata.Opening{Stores: []string{n.self}, WriteQuorum: 1, AckQuorum: 1}
			roll := metadata.RollLog{Log: ref, Epoch: c.epoch(ref), Token: 1, Open: opening}
			c.must(c.state.Apply(roll))
			roll.Version, roll.Open = 1, nil
			roll.Seal = &metadata.Seal{Ledger: c.ledgers(ref)[0].ID, Entries: 1, EndSequence: 1}
			c.must(c.state.Apply(roll))
			_, err := n.Open(context.Background(), ref, roll.Epoch, Options{})
			c.must(err)
		}
	}
	n.sweeper.sealDueLedgers(n.tracker.view(), time.Now())
	for b.Loop() {
		v := n.tracker.view()
		n.sweeper.sealDueLedgers(v, time.Now())
		n.sweeper.scan(v, time.Now())
	}
}
