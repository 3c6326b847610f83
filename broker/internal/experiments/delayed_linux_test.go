package experiments

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/message/field"
	"github.com/weir/weir/broker/internal/pulsar/wire"
)

// delayed returns the payload of one message of 128 bytes that is to be delivered at a time.
func delayed(at time.Time) []byte {
	const producerName, sequenceID, publishTime, deliverAt = 1, 2, 3, 19
	metadata := field.AppendBytes(nil, producerName<<3|field.Delimited, "experiment")
	metadata = field.AppendNumber(metadata, sequenceID<<3|field.Varint, 0)
	metadata = field.AppendNumber(metadata, publishTime<<3|field.Varint, uint64(time.Now().UnixMilli()))
	metadata = field.AppendNumber(metadata, deliverAt<<3|field.Varint, uint64(at.UnixMilli()))
	frame := binary.BigEndian.AppendUint32(make([]byte, message.ChecksumSize), uint32(len(metadata)))
	frame = append(append(frame, metadata...), make([]byte, 128)...)
	message.Seal(frame)
	return frame
}

// TestDelayed publishes a few messages that are due soon behind many that are due at random times tomorrow. It does
// that twice, and the second time kills the node as soon as they are stored.
func TestDelayed(t *testing.T) {
	r := begin(t, "Waiting", "When", "The last due one is late by", "Entries read", "Live", "Peak resident")
	const subscriptions, soon, day = 20, 100, 24 * time.Hour
	weir, topic := weirBinary(t), topicName(defaultNamespace, 0)
	bySize(t, []int{100_000, 1_000_000}, func(t *testing.T, size int) {
		waiting, node := shrunk(size), startProcesses(t, weir, 1, "--memory-limit", "128MiB")[0]
		arrivals := make(chan error, subscriptions*(waiting+2*soon))
		subscribe := func(firstDue int, due func() time.Time) (consumers []session) {
			for i := range subscriptions {
				c := mustDial(t, node.pulsar)
				c.sharing = wire.CommandSubscribe_Shared
				consumer, err := c.subscribe(topic, fmt.Sprint("s", i), true, func(s session, id []byte) {
					s.consumed(id, 1)
					var position wire.MessageIdData
					err := position.UnmarshalVT(id)
					if position.GetEntryId() < int64(firstDue) || time.Now().Before(due()) {
						err = fmt.Errorf("message %d came early or twice", position.GetEntryId())
					}
					arrivals <- err
				})
				must(t, err)
				consumer.flow(1000)
				consumers = append(consumers, consumer)
			}
			return consumers
		}
		var due atomic.Int64
		dueTime := func() time.Time { return time.UnixMilli(due.Load()) }
		producer := mustProduce(t, node.pulsar, topic)
		publishSoon := func() {
			due.Store(time.Now().Add(shrunk(5 * time.Second)).UnixMilli())
			must(t, producer.fill(soon, delayed(dueTime())))
		}
		await := func(when string, consumers []session) {
			for range subscriptions * soon {
				must(t, consumers[0].waitForResult(arrivals))
			}
			late, used := time.Since(dueTime()), node.memory()
			r.row("%d | %s | %.0f ms | %.0f | %.0f MiB | %.0f MiB", waiting, when, millis(late),
				node.metric("weir_dispatch_read_entries_total"), used.live/miB, used.peak/miB)
		}

		consumers, rng := subscribe(waiting, dueTime), rand.New(rand.NewPCG(1, 0))
		profiled := node.profile("publish", 3*time.Second)
		for range waiting - 1 {
			producer.publish(delayed(time.Now().Add(day+time.Duration(rng.Int64N(int64(day))))), func(error) {})
		}
		must(t, producer.fill(1, delayed(time.Now().Add(day))))
		profiled()
		publishSoon()
		await("just published", consumers)
		for _, consumer := range consumers {
			must(t, consumer.leave()) // which waits until its acknowledgements are durable
		}

		publishSoon()
		node.restart()
		defer node.profile("restart", time.Second)()
		await("after `kill -9`", subscribe(waiting+soon, dueTime))
	})
}
