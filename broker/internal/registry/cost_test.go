package registry_test

import (
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/metadata"
)

// This test counts the allocations of the whole process, so it doesn't run beside others.
func TestCreatingAndDeletingATopicCostsTheSameBesideMany(t *testing.T) {
	if testing.Short() {
		t.Skip("loads thousands of topics")
	}
	f := &fixture{t: t, Node: brokertest.Start(t, func(n *brokertest.Node) { n.Config.BundleMaxTopics = 1_000_000 })}
	ctx, state := brokertest.Context(t), f.Group.State()
	grow := func(name string, count int) {
		f.must(f.Catalog.Create(ctx, naming.Topic(prefix+name), count, nil))
		for i := range count / 2 {
			got(f.Topics.Open(ctx, naming.Topic(metadata.PartitionName(prefix+name, i)), false))
		}
		brokertest.Eventually(t, "the node is at rest", func() bool {
			busy := f.Topics.Totals().Unknown > 0
			for _, loaded := range f.Topics.Loaded() {
				busy = busy || !loaded.Idle()
			}
			return !busy
		})
	}
	// Each round waits for the catalog only, so the pause at the end lets the other followers of metadata catch up.
	cost := func() (allocated uint64) {
		const rounds = 30
		var before, after runtime.MemStats
		listed, reviews := state.TopicsListed(), f.Topics.Totals().Reviews
		runtime.ReadMemStats(&before)
		for i := range rounds {
			name := naming.Topic(fmt.Sprint(prefix, "brief-", i))
			got(f.Topics.Open(ctx, name, true))
			f.Balancer.Status()
			f.Catalog.Held()
			f.must(f.Catalog.Delete(ctx, name))
		}
		time.Sleep(1500 * time.Millisecond)
		runtime.ReadMemStats(&after)
		listed, reviews = state.TopicsListed()-listed, f.Topics.Totals().Reviews-reviews
		if listed > 0 || reviews > 3*rounds {
			t.Errorf("%d topics came and went; %d were listed and %d reviewed for that", rounds, listed, reviews)
		}
		return (after.TotalAlloc - before.TotalAlloc) / rounds
	}
	grow("few", 100)
	few := cost()
	grow("many", 10_000)
	many := cost()
	t.Logf("a topic's life allocates %d bytes beside 100 topics, and %d beside 10,100", few, many)
	if many > few*3/2 {
		t.Error("that grows with the number of topics")
	}
}
