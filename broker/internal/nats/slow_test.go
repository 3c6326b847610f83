package nats_test

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/brokertest/cable"
)

func smallMemory(n *brokertest.Node) { n.Config.MemoryLimit = 16 << 20 }

func TestPullsOnSlowLinksAreNeverClosed(t *testing.T) {
	brokertest.Slow(t, "it moves large messages over slow links")
	t.Parallel()
	nodes := brokertest.StartCluster(t, 3, smallMemory)
	r := connect(t, nodes[0].NATSURL())
	s := r.stream("s", streamConfig{})
	const count = 2
	payload := bytes.Repeat([]byte("0123456"), 600_000)
	for range count {
		must(r.js.Publish(r.Context(), "s.a", payload))
	}
	var batches []jetstream.MessageBatch
	for i := range 2 * len(nodes) { // Two are at the stream's owner, and the others' pulls are forwarded.
		link := cable.New(t)
		link.Plug(nodes[i%len(nodes)].Config.NATSAddr)
		link.Throttle(3 << 20)
		name := fmt.Sprint("slow", i)
		r.consumer(s, consumerConfig{Durable: name})
		slow := connect(t, link.Addr(), nats.NoReconnect())
		batches = append(batches,
			must(must(slow.js.Consumer(r.Context(), "s", name)).Fetch(count, jetstream.FetchMaxWait(timeout))))
	}
	for _, batch := range batches {
		messages := r.drain(batch, nil)
		r.equal("sequences", sequences(messages), "[1 2]")
		for _, m := range messages {
			r.equal("intact", bytes.Equal(m.Data(), payload), true)
		}
	}
}

func TestConnectionWithManyPullsIsGivenLessAndDelaysNobody(t *testing.T) {
	brokertest.Slow(t, "it moves tens of megabytes")
	t.Parallel()
	node := brokertest.Start(t, smallMemory)
	r := connect(t, node.NATSURL())
	const pulls, size = 40, 1 << 20
	s := r.stream("s", streamConfig{})
	must(r.js.Publish(r.Context(), "s.a", make([]byte, size)))
	slow := dialRaw(t, node.NATSURL())
	slow.send("SUB in 1")
	for i := range pulls {
		r.consumer(s, consumerConfig{Durable: fmt.Sprint("c", i)})
		slow.send(fmt.Sprintf("PUB $JS.API.CONSUMER.MSG.NEXT.s.c%d in 0\r\n", i))
	}
	r.eventually("entries read", func() any { return node.Topics.Env().Counters.Read.Count.Load() >= pulls }, true)

	// It has read nothing yet.
	other := r.stream("other", streamConfig{})
	r.publish("other.a", 0, 100)
	r.fetch(r.consumer(other, consumerConfig{Durable: "fast"}), 100)
	given := 0
	for info := range s.ListConsumers(r.Context()).Info() {
		given += info.NumAckPending
	}
	if given == 0 || given > pulls/2 { // The sockets' buffers take some.
		t.Errorf("it was given %d messages", given)
	}
	for range pulls {
		r.equal("line", slow.line()[:8], "MSG s.a ")
		must(slow.in.Discard(size + 2))
	}
}
