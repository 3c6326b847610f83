package registry_test

import (
	"errors"
	"fmt"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/topic"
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
		name := func(i int) naming.Topic { return naming.Topic(fmt.Sprint(prefix, "brief-", i)) }
		for i := range rounds {
			got(f.Topics.Open(ctx, name(i), true))
			f.Balancer.Status()
			f.Catalog.Held()
		}
		if listed = state.TopicsListed() - listed; listed > 0 {
			t.Errorf("%d topics came, and %d were listed for that", rounds, listed)
		}
		for i := range rounds {
			f.must(f.Catalog.Delete(ctx, name(i)))
		}
		time.Sleep(1500 * time.Millisecond)
		runtime.ReadMemStats(&after)
		if reviews = f.Topics.Totals().Reviews - reviews; reviews > 4*rounds {
			t.Errorf("%d topics came and went, and %d were reviewed for that", rounds, reviews)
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

// This test measures the heap of the whole process, so it doesn't run beside others.
func TestUnloadedTopicTakesUnder2KiB(t *testing.T) {
	if testing.Short() {
		t.Skip("loads thousands of topics")
	}
	const perRound = 2000
	f := startWith(t, func(n *brokertest.Node) { n.Config.MemoryLimit = 16 << 20 })
	ctx := brokertest.Context(t)
	// The first round grows the caches and the tables of loaded topics.
	heapAfterRound := func(round int) int64 {
		var group errgroup.Group
		group.SetLimit(200)
		for i := range perRound {
			group.Go(func() error {
				name := fmt.Sprint(prefix, "topic-", round, "-", i)
				err := f.Catalog.Create(ctx, naming.Topic(name), 0, nil)
				err = errors.Join(err, f.Group.Propose(ctx, metadata.UpdatePolicies{Target: name, Set: keep(time.Hour)}))
				return errors.Join(err, f.subscribe(ctx, name, "s", topic.Earliest))
			})
		}
		f.must(group.Wait())
		f.awaitRest(0)
		var stats runtime.MemStats
		runtime.GC() // Pools take two collections to empty.
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	before := heapAfterRound(0)
	heapAfterRound(1)
	each := (heapAfterRound(2) - before) / (2 * perRound)
	t.Logf("an unloaded topic with a policy and a subscription takes %d bytes", each)
	if each > 2<<10 {
		t.Error("that is over 2 KiB")
	}
}
