package experiments

import (
	"fmt"
	"math"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/broker/internal/registry"
)

// TestFlowControl reads a backlog with a consumer that grants its permits anew once it has used them.
func TestFlowControl(t *testing.T) {
	r := begin(t, "Messages in a batch", "Read sizing", "Delivered", "Read from the log", "Read from the store",
		"Most beyond permits", "Took")
	const permits = 250
	name := topicName(defaultNamespace, 0)
	ratios := &panel{
		title: "Bytes read from the log for each delivered", xLabel: "messages in a batch",
		ticks: []string{"1", "10", "100", "1000"},
	}
	for _, size := range []int{1, 10, 100, 1000} {
		for _, sizing := range []string{"precise", "an entry a permit"} {
			t.Run(fmt.Sprint(size, "/", sizing), func(t *testing.T) {
				node := brokertest.Start(t, func(n *brokertest.Node) {
					n.Hooks.Registry = func(c *registry.Config) { c.Env.ImpreciseReads = sizing != "precise" }
				})
				entries := shrunk(200_000 / size)
				must(t, mustProduce(t, node.Config.PulsarAddr, name).fill(entries, batch(size, 128)))

				granted, received, overdraft, all := permits, 0, 0, make(chan error, 1)
				started := time.Now()
				c := mustDial(t, node.Config.PulsarAddr)
				consumer, err := c.subscribe(name, "s", true, func(s session, _ []byte) {
					received += size
					overdraft = max(overdraft, received-granted)
					if received == entries*size {
						all <- nil
					} else if received >= granted {
						s.flow(received + permits - granted)
						granted = received + permits
					}
				})
				must(t, err)
				consumer.flow(permits)
				must(t, consumer.waitForResult(all))
				took, totals := time.Since(started), &node.Topics.Env().Counters
				r.row("%d | %s | %.1f MB | %.1f MB | %.1f MB | %d | %.0f ms", size, sizing,
					float64(totals.Out.Bytes.Load())/1e6, float64(totals.Read.Bytes.Load())/1e6,
					float64(node.Store.Stats().ReadBytes)/1e6, overdraft, millis(took))
				ratios.add(sizing, float64(totals.Read.Bytes.Load())/float64(totals.Out.Bytes.Load()))
			})
		}
	}
	plot(t, "flow-control", ratios)
}

const (
	cachingLimit = 32 * miB
	// The backlog is in entries of this many messages of 1 KiB.
	backlogBatch = 32
)

// TestCaching has one subscription follow a topic's end while four replay its backlog.
func TestCaching(t *testing.T) {
	r := begin(t, "Cached for", "Replay", "Tail hit rate", "Peak tail cache")
	for _, variant := range []struct {
		name          string
		activeEntries int
	}{{"active cursors", 0}, {"all cursors", math.MaxInt}, {"none", -1}} {
		t.Run(variant.name, func(t *testing.T) {
			node := brokertest.Start(t, func(n *brokertest.Node) {
				n.Config.MemoryLimit = cachingLimit
				n.Hooks.Ledger = func(c *ledger.Config) { c.ActiveEntries = variant.activeEntries }
			})
			scene := newReplayScene(t, node.Config.PulsarAddr, cachingLimit)
			for _, pace := range replayPaces {
				hits, peak := node.Ledgers.Stats().TailHits, int64(0)
				stop := every(10*time.Millisecond, func() { peak = max(peak, node.Ledgers.Stats().TailBytes) })
				times, rate := scene.run(t, pace, shrunk(3000))
				stop()
				r.row("%s | %.0f MB/s | %.1f%% | %d KiB", variant.name, rate/1e6,
					100*float64(node.Ledgers.Stats().TailHits-hits)/float64(times.count()), peak/kiB)
			}
		})
	}
}

// replayPaces are in bytes a second, over all replays.
var replayPaces = []float64{0, 100e6, 300e6, math.Inf(1)}

// replayScene is a topic with a backlog of ten times the memory limit, and a subscription at its end.
type replayScene struct {
	addr, topic string
	producer    session
	backlog     int // entries
	tailed      atomic.Int64
}

func newReplayScene(t *testing.T, addr string, limit int) *replayScene {
	s := &replayScene{addr: addr, topic: topicName(defaultNamespace, 0), backlog: 10 * limit / (backlogBatch * kiB)}
	s.producer = mustProduce(t, addr, s.topic)
	must(t, s.producer.fill(s.backlog, batch(backlogBatch, kiB)))
	tail, err := mustDial(t, addr).subscribe(s.topic, "tail", false, func(consumer session, id []byte) {
		consumer.consumed(id, 1)
		s.tailed.Add(1)
	})
	must(t, err)
	tail.flow(1000)
	return s
}

// run times publishes while four subscriptions replay, and returns the bytes a second that those got.
func (s *replayScene) run(t *testing.T, pace float64, publishes int) (*timings, float64) {
	var replayed atomic.Int64
	for i := 0; i < 4 && pace > 0; i++ {
		defer s.replay(t, fmt.Sprint("replay-", pace, "-", i), pace/4, &replayed)()
	}
	s.tailed.Store(0)
	started := time.Now()
	times := timePublishes(t, s.producer, publishes)
	rate := float64(replayed.Load()) * backlogBatch * kiB / time.Since(started).Seconds()
	brokertest.Eventually(t, "the tail is read", func() bool { return s.tailed.Load() == int64(publishes) })
	return times, rate
}

// timePublishes sends 1,000 messages a second without waiting, and times each to its receipt.
func timePublishes(t *testing.T, producer session, count int) *timings {
	var times timings
	payload, started := batch(1, kiB), time.Now()
	for i := range count {
		time.Sleep(time.Until(started.Add(time.Duration(i) * time.Millisecond)))
		sent := time.Now()
		producer.publish(payload, func(error) { times.add(time.Since(sent)) })
	}
	brokertest.Eventually(t, "all receipts have come", func() bool { return times.count() == count })
	return &times
}

// replay reads the backlog again and again, at a pace in bytes a second, and counts its entries.
// It never reads past the backlog, so the tail cache's hits are all the other subscription's.
func (s *replayScene) replay(t *testing.T, subscription string, pace float64, replayed *atomic.Int64) (stop func()) {
	const window = 64 // entries
	var received atomic.Int64
	var consumer session
	c, started := mustDial(t, s.addr), time.Now()
	granted, backlog := int64(0), int64(s.backlog)
	stopReading := every(time.Millisecond, func() {
		if granted%backlog == 0 && received.Load() == granted {
			var err error
			if granted > 0 {
				err = consumer.leave() // nothing was acknowledged, so the next consumer starts over
			}
			if err == nil {
				consumer, err = c.subscribe(s.topic, subscription, true, func(session, []byte) {
					received.Add(1)
					replayed.Add(1)
				})
			}
			if err != nil {
				t.Error(err)
			}
		} else if granted%backlog == 0 {
			return
		}
		due := min(float64(received.Load()+window), 1+pace*time.Since(started).Seconds()/(backlogBatch*kiB))
		if more := min(int64(due)-granted, backlog-granted%backlog); more > 0 {
			granted += more
			consumer.flow(int(more) * backlogBatch)
		}
	})
	return func() { stopReading(); c.close() }
}
