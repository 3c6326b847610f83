package nats_test

import (
	"fmt"
	"runtime"
	"testing"

	"github.com/weir/weir/broker/internal/brokertest"
)

// This test measures the heap of the whole process, so it doesn't run beside others.
func TestEachStreamOfAConnectionCostsTheSame(t *testing.T) {
	brokertest.Slow(t, "creates thousands of streams")
	const rounds, perRound = 4, 1000
	node := brokertest.Start(t, func(n *brokertest.Node) { n.Config.BundleMaxTopics = 1_000_000 })
	r := connect(t, node.NATSURL())
	measure := func() (stats runtime.MemStats) {
		runtime.GC() // Pools take two collections to empty.
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return stats
	}
	listed := node.Group.State().TopicsListed()
	var live, allocations [rounds]int64
	for round := range rounds {
		before := measure()
		for i := range perRound {
			r.stream(fmt.Sprint("s", round, "-", i), streamConfig{})
		}
		r.ok(r.js.DeleteStream(r.Context(), fmt.Sprint("s", round, "-0")))
		after := measure()
		live[round] = (int64(after.HeapAlloc) - int64(before.HeapAlloc)) / perRound
		allocations[round] = int64(after.Mallocs-before.Mallocs) / perRound
	}
	t.Logf("in rounds of %d, each stream keeps %d bytes and takes %d allocations", perRound, live, allocations)
	if live[rounds-1] > 40<<10 || allocations[rounds-1] > 2*allocations[0] {
		t.Error("that grows with the number of streams")
	}
	// A scan for each stream would list millions.
	if listed = node.Group.State().TopicsListed() - listed; listed > rounds*perRound {
		t.Errorf("%d topics were listed", listed)
	}
}
