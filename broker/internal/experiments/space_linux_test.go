package experiments

import (
	"fmt"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/broker/internal/naming"
)

// spaceClient is a stock NATS client that fills streams.
type spaceClient struct {
	jetstream.JetStream
	t *testing.T
	// refused counts the publishes that had to be sent again.
	refused atomic.Int64
}

func newStreamClient(t *testing.T, url string) *spaceClient {
	conn, err := nats.Connect(url)
	must(t, err)
	t.Cleanup(conn.Close)
	js, err := jetstream.New(conn)
	must(t, err)
	return &spaceClient{JetStream: js, t: t}
}

func (c *spaceClient) create(config jetstream.StreamConfig) jetstream.Stream {
	stream, err := c.CreateStream(c.t.Context(), config)
	must(c.t, err)
	return stream
}

// fill publishes count messages to the streams s0, s1 and so on in turn, 128 at a time.
func (c *spaceClient) fill(streams, count, size int) {
	data := make([]byte, size)
	each(c.t, count, 128, func(i int) (err error) {
		for began := time.Now(); time.Since(began) < brokertest.Timeout; time.Sleep(100 * time.Millisecond) {
			if _, err = c.Publish(c.t.Context(), fmt.Sprint("s", i%streams), data); err == nil {
				break
			}
			c.refused.Add(1)
		}
		return err
	})
}

// TestDiskUse runs each workload on a disk of 1 GiB, and looks at the disk again 30 s after its last removal.
func TestDiskUse(t *testing.T) {
	r := begin(t, "Workload", "Took", "Publishes refused", "Peak on disk", "30 s later", "Of that, journal",
		"Ledgers hold", "Copied")
	const size = 16 * kiB
	for name, workload := range map[string]func(*spaceClient){
		"8 streams capped at 1 MiB, 200 MiB through each": func(c *spaceClient) {
			for i := range 8 {
				c.create(jetstream.StreamConfig{Name: fmt.Sprint("s", i), MaxBytes: miB})
			}
			c.fill(8, shrunk(8*200*miB/size), size)
		},
		"A work queue with one failed job before 80 MiB": func(c *spaceClient) {
			stream := c.create(jetstream.StreamConfig{Name: "s0", Retention: jetstream.WorkQueuePolicy})
			count := shrunk(80*miB/size) + 1
			c.fill(1, count, size)
			consumer, err := stream.CreateConsumer(c.t.Context(), jetstream.ConsumerConfig{Durable: "c", MaxDeliver: 1})
			must(c.t, err)
			jobs, err := consumer.Messages()
			must(c.t, err)
			defer jobs.Stop()
			for i := range count {
				job, err := jobs.Next()
				must(c.t, err)
				if i > 0 {
					must(c.t, job.Ack())
				}
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			node := brokertest.Start(t, brokertest.WithDiskOf(1024*miB))
			var peak int64
			stop := every(100*time.Millisecond, func() { peak = max(peak, node.DiskUsed()) })
			defer stop()
			client, began := newStreamClient(t, node.NATSURL()), time.Now()
			workload(client)
			took := time.Since(began)
			time.Sleep(30 * time.Second)
			stop()
			var held int64
			for _, record := range node.Group.State().Topics("") {
				loaded, err := node.Topics.Open(t.Context(), naming.Topic(record.Name), false)
				must(t, err)
				held += loaded.Stored().Ledgers().BytesFrom(0)
			}
			r.row("%s | %.1f s | %d | %d MiB | %d MiB | %.1f MiB | %.2f MiB | %.2f MiB", name, took.Seconds(),
				client.refused.Load(), peak/miB, node.DiskUsed()/miB, float64(node.Store.Stats().JournalBytes)/miB,
				float64(held)/miB, float64(node.Reclaim.Totals().CopiedBytes)/miB)
		})
	}
}

// TestSparseStreams seals each stream's ledger after every message, as ten idle minutes would.
func TestSparseStreams(t *testing.T) {
	r := begin(t, "Streams", "Messages in each", "Ledgers", "Most in one stream", "Live heap",
		"Of that, write cache", "Merges", "Copied")
	streams, messages := shrunk(1000), 144
	node := brokertest.Start(t, func(n *brokertest.Node) {
		n.Hooks.Ledger = func(c *ledger.Config) { c.IdleAfter, c.SweepEvery = time.Millisecond, 50*time.Millisecond }
	})
	client := newStreamClient(t, node.NATSURL())
	each(t, streams, 32, func(i int) error {
		_, err := client.CreateStream(t.Context(), jetstream.StreamConfig{Name: fmt.Sprint("s", i)})
		return err
	})
	for range messages {
		client.fill(streams, streams, 20)
		brokertest.Eventually(t, "all ledgers are sealed", func() bool { return node.Ledgers.Stats().OpenLedgers == 0 })
	}
	time.Sleep(5 * time.Second)
	var ledgers, most int
	for _, record := range node.Group.State().Topics("") {
		count := len(record.Messages.Ledgers) + len(record.State.Ledgers)
		ledgers, most = ledgers+count, max(most, count)
	}
	var memory runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&memory)
	totals := node.Reclaim.Totals()
	r.row("%d | %d | %d | %d | %d MiB | %d MiB | %d | %d MiB", streams, messages, ledgers, most, memory.HeapAlloc/miB,
		node.Store.Stats().WriteCacheBytes/miB, totals.Rewrites, totals.CopiedBytes/miB)
}

// TestPublishDuringRewrite purges 60% of each of three streams of 200 MiB, and publishes 500 messages a second to the
// first of them while what is left is measured and copied.
func TestPublishDuringRewrite(t *testing.T) {
	r := begin(t, "Nodes", "Quiet p50", "p99", "While rewriting, p50", "p99", "Copied", "Done after the purge")
	weir := weirBinary(t)
	bySize(t, []int{1, 3}, func(t *testing.T, size int) {
		const streams, messageSize = 3, 16 * kiB
		nodes, count := startProcesses(t, weir, size), shrunk(200*miB/messageSize)
		total := func(metric string) (sum float64) {
			for _, p := range nodes {
				sum += p.metric(metric)
			}
			return sum
		}
		client := newStreamClient(t, "nats://"+nodes[0].nats)
		var filled []jetstream.Stream
		for i := range streams {
			filled = append(filled, client.create(jetstream.StreamConfig{Name: fmt.Sprint("s", i)}))
		}
		client.fill(streams, streams*count, messageSize)

		var into atomic.Pointer[timings]
		data := make([]byte, 128)
		stop := every(2*time.Millisecond, func() {
			sent, times := time.Now(), into.Load()
			go func() {
				if _, err := client.Publish(t.Context(), "s0", data); err == nil && times != nil {
					times.add(time.Since(sent))
				}
			}()
		})
		defer stop()
		// Both phases ask for metrics as often, since that takes CPU too.
		await := func(done func() bool) {
			for deadline := time.Now().Add(brokertest.Timeout); !done(); time.Sleep(200 * time.Millisecond) {
				if time.Now().After(deadline) {
					t.Fatal("the rewrites don't happen")
				}
			}
		}
		var quiet, busy timings
		time.Sleep(shrunk(5 * time.Second)) // The stores finish flushing.
		into.Store(&quiet)
		began := time.Now()
		await(func() bool { return total("weir_rewrites_total") > 0 || time.Since(began) > shrunk(8*time.Second) })
		into.Store(nil)

		for _, stream := range filled {
			must(t, stream.Purge(t.Context(), jetstream.WithPurgeSequence(uint64(count*6/10))))
		}
		purged := time.Now()
		await(func() bool { return total("weir_rewrite_measured_bytes_total") > 0 })
		into.Store(&busy)
		await(func() bool { return total("weir_rewrites_total") >= streams })
		took := time.Since(purged)
		brokertest.Eventually(t, "a publish was timed", func() bool { return busy.count() > 0 })
		stop()
		r.row("%d | %.2f ms | %.2f ms | %.2f ms | %.2f ms | %.0f MiB | %.1f s", size, quiet.percentile(50),
			quiet.percentile(99), busy.percentile(50), busy.percentile(99),
			total("weir_rewrite_copied_bytes_total")/miB, took.Seconds())
	})
}
