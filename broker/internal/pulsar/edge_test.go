package pulsar_test

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/pulsar/wire"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/broker/internal/vfs"
)

// expectStoredAfter sends one batch with these ids, and checks how many messages the topic has had.
func (s stock) expectStoredAfter(want int64, ids ...int64) {
	s.Helper()
	sendIDs(s.T, s.client, pulsar.ProducerOptions{}, "x", ids...)
	expectStored(s.T, s.node, want)
}

// The Go and C++ clients name only the first sequence id of a batch.
func TestDeduplicationKeepsThePartOfABatchThatIsNotStored(t *testing.T) {
	s := start(t)
	setDeduplication(t, s.node, true)
	s.expectStoredAfter(3, 0, 1, 2)
	s.expectStoredAfter(3, 0, 1, 2)
	s.expectStoredAfter(5, 0, 1, 2, 3, 4)
	s.node.Restart() // replays the messages
	s.expectStoredAfter(5, 0, 1, 2, 3, 4)
	openTopic(t, s.node, "t").Unload(brokertest.Context(t)) // writes a snapshot
	s.expectStoredAfter(5, 0, 1, 2, 3, 4)
	s.expectStoredAfter(6, 5)
}

func TestDeduplicationLooksIntoBatchesWhoseIDsHaveGaps(t *testing.T) {
	brokertest.Slow(t, "it waits for timers that take seconds")
	s := start(t)
	setDeduplication(t, s.node, true)
	s.expectStoredAfter(3, 100, 150, 200)
	s.expectStoredAfter(4, 100, 250)
	s.node.Restart()
	s.expectStoredAfter(4, 100, 250)

	// What the client sends again after a reconnect is the very same frame.
	loaded := openTopic(t, s.node, "t")
	s.expectStoredAfter(6, 300, 400)
	last, _, err := loaded.View().Last(brokertest.Context(t))
	must(t, err)
	r, request := connect(t, s.node), producerRequest("t", 0)
	request.ProducerName = new("p")
	r.openProducer(request)
	r.write(sendFrame(0, 300, last.Body()))
	r.next(wire.TypeSendReceipt)
	s.expectStoredAfter(6)
}

func TestSeekByTimeFollowsTheProducersClock(t *testing.T) {
	t.Parallel()
	n := brokertest.Start(t)
	for _, skew := range []time.Duration{-time.Hour, 0, 10 * time.Minute} {
		name, r, stamps := fmt.Sprint("t", skew), connect(t, n), make([]time.Time, 5)
		r.openProducer(producerRequest(name, 0))
		for i := range stamps {
			var b message.Builder
			b.Add(message.Message{})
			time.Sleep(2 * time.Millisecond) // so that the stamps differ
			stamps[i] = time.Now().Add(skew).Truncate(time.Millisecond)
			r.write(sendFrame(0, uint64(i), b.Finish("raw", 0, stamps[i]).Body()))
			r.next(wire.TypeSendReceipt)
		}
		for i, stamp := range stamps {
			id, err := openTopic(t, n, name).View().Find(brokertest.Context(t), stamp)
			if err != nil || id.Entry != int64(i) {
				t.Errorf("with a clock off by %v, the time of message %d leads to %d, %v", skew, i, id.Entry, err)
			}
		}
	}
}

// The Go client gives up for good when its ranges are refused.
func TestStickyConsumerGetsItsRangesBackFromItsDeadConnection(t *testing.T) {
	brokertest.Slow(t, "it waits for timers that take seconds")
	t.Parallel()
	n := brokertest.Start(t)
	join := func(slot int32) *raw {
		r, s := connect(t, n), subscription("t", 0, wire.CommandSubscribe_Key_Shared)
		s.ConsumerName = new(fmt.Sprint("c", slot))
		s.KeySharedMeta = stickyRange(slot, slot)
		r.subscribe(s)
		return r
	}
	silent := join(0)
	for slot := range int32(5) {
		join(slot + 1)
	}
	join(0)
	silent.next(wire.TypeCloseConsumer)
}

func TestBusyNonPersistentTopicLeavesRoomForOthers(t *testing.T) {
	t.Parallel()
	n := brokertest.Start(t, func(n *brokertest.Node) { n.Config.MemoryLimit = 16 << 20 })
	const quiet = "non-persistent://public/default/quiet"
	r := connect(t, n)
	r.subscribe(subscription(quiet, 0, wire.CommandSubscribe_Exclusive))
	r.flow(0, 1)
	r.sync()
	fill(t, n, "non-persistent://public/default/busy", 1000, batch(1, 1<<10))
	fill(t, n, quiet, 1, batch(1, 8<<10))
	r.delivery()
}

// stuckDisk is the real disk, whose reads wait while the lock is held.
type stuckDisk struct {
	vfs.OS
	stuck sync.RWMutex
}

type stuckFile struct {
	vfs.File
	disk *stuckDisk
}

func (d *stuckDisk) Open(path string) (vfs.File, error) {
	file, err := d.OS.Open(path)
	return stuckFile{file, d}, err
}

func (f stuckFile) ReadAt(p []byte, offset int64) (int, error) {
	f.disk.stuck.RLock()
	defer f.disk.stuck.RUnlock()
	return f.File.ReadAt(p, offset)
}

func TestReadsThatHangHoldUpNeitherOtherTopicsNorASeek(t *testing.T) {
	brokertest.Slow(t, "it waits for timers that take seconds")
	disk := &stuckDisk{}
	s := start(t, func(n *brokertest.Node) {
		n.Config.MemoryLimit = 16 << 20
		n.Hooks.Store = func(c *store.Config) { c.FS, c.WriteCacheBytes = disk, 256<<10 }
	})
	fill(t, s.node, "old", 32, batch(1, 64<<10)) // enough to push the first out of the write cache
	disk.stuck.Lock()
	defer disk.stuck.Unlock()
	r := connect(t, s.node)
	for id := range uint64(40) { // more than the share for reads admits at once
		sub := subscription("old", id, wire.CommandSubscribe_Exclusive)
		sub.Subscription = new(fmt.Sprint(id))
		r.subscribe(sub)
		r.flow(id, 1)
	}
	r.sync()

	consumer := s.consumer(pulsar.ConsumerOptions{})
	brokertest.Publish(t, s.producer(pulsar.ProducerOptions{}), 0, 1)
	brokertest.Expect(t, consumer, 0, 1)

	must(t, openTopic(t, s.node, "old").Seek(brokertest.Context(t), "0", topic.Position{ID: topic.Latest}))
	r.next(wire.TypeCloseConsumer)
	sub := subscription("old", 0, wire.CommandSubscribe_Exclusive)
	sub.Subscription = new("0")
	r.subscribe(sub)
	r.flow(0, 1)
	fill(t, s.node, "old", 1, batch(1, 1))
	if got := r.delivery().id.GetEntryId(); got != 32 {
		t.Fatalf("got entry %d, want the new one", got)
	}
}
