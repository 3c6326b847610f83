package pulsar_test

import (
	"bytes"
	"fmt"
	"net"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/brokertest/cable"
	"github.com/weir/weir/broker/internal/pulsar/wire"
)

// connectSlowly connects over a link of that many bytes a second.
func connectSlowly(t *testing.T, n *brokertest.Node, rate int) *raw {
	link := cable.New(t)
	link.Plug(n.Config.PulsarAddr)
	link.Throttle(rate)
	socket, err := net.Dial("tcp", link.Addr())
	must(t, err)
	t.Cleanup(func() { socket.Close() })
	r := &raw{t, socket, wire.NewReader(socket)}
	r.send(wire.TypeConnect, &wire.CommandConnect{ClientVersion: new("raw"), ProtocolVersion: new(int32(21))})
	r.next(wire.TypeConnected)
	return r
}

func TestConsumersOnSlowLinksAreNeverClosed(t *testing.T) {
	brokertest.Slow(t, "it moves large messages over slow links")
	t.Parallel()
	n := brokertest.Start(t, smallMemory)
	const entries = 2
	fill(t, n, "t", entries, batch(1, 4<<20))
	var clients []*raw
	for i := range 4 {
		r, s := connectSlowly(t, n, 3<<20), subscription("t", 0, wire.CommandSubscribe_Exclusive)
		s.Subscription = new(fmt.Sprint("slow", i))
		r.subscribe(s)
		r.flow(0, entries)
		clients = append(clients, r)
	}
	for i := range int64(entries) {
		for _, r := range clients {
			if got := r.delivery().id.GetEntryId(); got != i {
				t.Fatalf("entry %d, want %d", got, i)
			}
		}
	}
	waitForMemoryRelease(t, n)
}

func TestConnectionWithManyPartitionsIsGivenLess(t *testing.T) {
	brokertest.Slow(t, "it moves tens of megabytes")
	t.Parallel()
	n := brokertest.Start(t, smallMemory)
	const partitions, size = 40, 1 << 20
	r := connect(t, n)
	for i := range uint64(partitions) {
		fill(t, n, fmt.Sprint("t", i), 1, batch(1, size))
		r.subscribe(subscription(fmt.Sprint("t", i), i, wire.CommandSubscribe_Exclusive))
	}
	for i := range uint64(partitions) {
		r.flow(i, 1)
	}
	var given uint64
	brokertest.Eventually(t, "every partition has read its message", func() bool {
		var read uint64
		given = 0
		for i := range partitions {
			stats := openTopic(t, n, fmt.Sprint("t", i)).Stats().Subscriptions[0]
			read, given = read+min(stats.EntriesRead, 1), given+stats.Consumers[0].Delivered
		}
		return read == partitions
	})
	if given > partitions/2 { // The sockets' buffers take some.
		t.Errorf("a connection that has read nothing was given %d messages", given)
	}
	for range partitions {
		r.delivery()
	}
	waitForMemoryRelease(t, n)
}

func TestSlowPublishesThatOverflowTheirShareAreStillStored(t *testing.T) {
	brokertest.Slow(t, "it waits for timers that take seconds")
	t.Parallel()
	n := brokertest.Start(t, smallMemory)
	consumer := brokertest.Consumer(t, brokertest.PulsarClient(t, n.PulsarURL()),
		pulsar.ConsumerOptions{Topic: "t", SubscriptionName: "s"})
	payload := batch(1, 1<<20)
	frame := sendFrame(0, 0, payload)
	slow := connect(t, n)
	slow.openProducer(producerRequest("t", 0))
	n.Memory.Stalled.Force(n.Memory.Stalled.Limit())
	slow.write(frame[:100_000])
	brokertest.Eventually(t, "it holds memory", func() bool { return n.Memory.Publishes.Used() > 0 })
	brokertest.Eventually(t, "it has given that back", func() bool { return n.Memory.Publishes.Used() == 0 })
	slow.write(frame[100_000:])
	slow.next(wire.TypeSendReceipt)
	if got := receive(t, consumer).Payload(); len(got) != 1<<20 || !bytes.HasSuffix(payload, got) {
		t.Errorf("a message of %d bytes that is not the one sent", len(got))
	}
	n.Memory.Stalled.Release(n.Memory.Stalled.Limit())
	waitForMemoryRelease(t, n)
}
