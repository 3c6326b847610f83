package pulsar_test

import (
	"fmt"
	"net"
	"testing"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/pulsar/wire"
)

func smallMemory(n *brokertest.Node) { n.Config.MemoryLimit = 16 << 20 }

func TestEntriesReadStayNearPermitsOverTheAverage(t *testing.T) {
	t.Parallel()
	n := brokertest.Start(t)
	const permits, rounds = 1000, 3
	for _, size := range []int{1, 500} {
		name, wanted := fmt.Sprint("batches-of-", size), permits/size
		fill(t, n, name, wanted*rounds+100, batch(size, 1))
		r := connect(t, n)
		r.subscribe(subscription(name, 0, wire.CommandSubscribe_Shared))
		for round := 1; round <= rounds; round++ {
			r.flow(0, permits)
			for range wanted {
				r.delivery()
			}
			r.sync()
			stats := openTopic(t, n, name).Stats().Subscriptions[0]
			consumer := stats.Consumers[0]
			if stats.EntriesRead > uint64(wanted*round+1) || consumer.Permits != 0 ||
				consumer.MessagesPerEntry != float64(size) {
				t.Fatalf("%s, round %d: read %d entries to deliver %d; %+v",
					name, round, stats.EntriesRead, wanted*round, consumer)
			}
		}
	}
}

func TestBatchLargerThanThePermitsOverdrawsThem(t *testing.T) {
	t.Parallel()
	n := brokertest.Start(t)
	fill(t, n, "t", 2, batch(10, 1))
	r := connect(t, n)
	r.subscribe(subscription("t", 0, wire.CommandSubscribe_Exclusive))
	r.flow(0, 1)
	r.delivery()
	r.flow(0, 9)
	r.sync()
	stats := openTopic(t, n, "t").Stats().Subscriptions[0].Consumers[0]
	if stats.Permits != 0 || stats.Delivered != 10 {
		t.Fatalf("%+v", stats)
	}
	r.flow(0, 1)
	r.delivery()
}

func TestTailCacheServesOnlyConsumersThatKeepUp(t *testing.T) {
	t.Parallel()
	n := brokertest.Start(t)
	const backlog = 1500
	wantEmpty := func(when string) {
		t.Helper()
		if stats := n.Ledgers.Stats(); stats.TailBytes != 0 || stats.TailHits != 0 {
			t.Fatalf("%s: %+v", when, stats)
		}
	}
	fill(t, n, "t", backlog, batch(1, 1))
	wantEmpty("with no consumer")

	r := connect(t, n)
	r.subscribe(subscription("t", 0, wire.CommandSubscribe_Exclusive))
	fill(t, n, "t", 100, batch(1, 1))
	wantEmpty("with a consumer that is far behind")

	r.flow(0, 10_000)
	for range backlog + 100 {
		r.delivery()
	}
	r.sync()
	before := n.Ledgers.Stats()
	fill(t, n, "t", 100, batch(1, 1))
	for range 100 {
		r.delivery()
	}
	if after := n.Ledgers.Stats(); after.TailHits < before.TailHits+100 || after.StoreReads != before.StoreReads {
		t.Fatalf("once caught up: %+v, then %+v", before, after)
	}
	brokertest.Eventually(t, "what was passed has left the cache", func() bool {
		return n.Ledgers.Stats().TailBytes == 0
	})
}

func TestClientsThatStopReadingDontHoldUpOneThatReads(t *testing.T) {
	brokertest.Slow(t, "it moves tens of megabytes")
	t.Parallel()
	n := brokertest.Start(t, smallMemory)
	const entries = 200
	fill(t, n, "t", entries, batch(1, 100<<10))
	follow := func(name string) *raw {
		r, s := connect(t, n), subscription("t", 0, wire.CommandSubscribe_Exclusive)
		s.Subscription = &name
		r.subscribe(s)
		r.flow(0, entries)
		return r
	}
	var stuck []*raw
	for i := range 12 {
		stuck = append(stuck, follow(fmt.Sprint("stuck", i)))
	}
	brokertest.Eventually(t, "their queues are set aside", func() bool { return n.Memory.Stalled.Used() > 0 })
	reading := follow("reading")
	for i := range int64(entries) {
		if got := reading.delivery().id.GetEntryId(); got != i {
			t.Fatalf("entry %d, want %d", got, i)
		}
	}
	for _, r := range stuck {
		r.socket.Close()
	}
	waitForMemoryRelease(t, n)
}

func TestAtTheMemoryLimitAPublishWaitsAndItsConnectionIsKeptAlive(t *testing.T) {
	t.Parallel()
	n := brokertest.Start(t)
	r := connect(t, n)
	r.openProducer(producerRequest("t", 0))
	share := n.Memory.Publishes
	share.Force(share.Limit())
	r.write(sendFrame(0, 0, batch(1, 1)))
	r.next(wire.TypePong) // unasked, and ahead of any receipt
	share.Release(share.Limit())
	r.next(wire.TypeSendReceipt)
}

func TestTrickledPublishGivesWayAndIsStillStored(t *testing.T) {
	brokertest.Slow(t, "it waits for timers that take seconds")
	t.Parallel()
	n := brokertest.Start(t, smallMemory)
	payload := batch(1, 4<<20) // more than the whole share
	frame := sendFrame(0, 0, payload)
	slow := connect(t, n)
	slow.openProducer(producerRequest("t", 0))
	slow.write(frame[:100])
	brokertest.Eventually(t, "it holds memory", func() bool {
		return n.Memory.Publishes.Used()+n.Memory.Stalled.Used() > 0
	})
	fill(t, n, "t", 2, batch(1, 1))
	slow.write(frame[100:])
	slow.next(wire.TypeSendReceipt)

	slow.write(frame[:100])
	must(t, slow.socket.(*net.TCPConn).CloseWrite())
	waitForLog(t, n, "in the middle of a frame")
	waitForMemoryRelease(t, n)
}
