package ledger

import (
	"context"
	"fmt"
	"testing"

	"github.com/weir/weir/broker/internal/entry"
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
