package nats_test

import (
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/broker/internal/brokertest"
)

// At version 1 a load brings back what no filter takes, until the filters have been applied again.
func TestUnwantedMessagesEvictNothingAfterALoad(t *testing.T) {
	t.Parallel()
	node := brokertest.Start(t, brokertest.AtVersion1)
	r := connect(t, node.NATSURL())
	s := r.stream("s", streamConfig{Retention: jetstream.InterestPolicy, MaxMsgs: 20, MaxBytes: 4000})
	r.consumer(s, consumerConfig{Durable: "c", FilterSubject: "s.a"})
	r.publish("s.a", 0, 10)
	r.publish("s.b", 0, 500)
	r.restart(node)
	r.equal("after the load", r.state(s), "10 in 1..510")
}

func TestGuessedSizesEvictNoJobAfterALoad(t *testing.T) {
	t.Parallel()
	node := brokertest.Start(t)
	r := connect(t, node.NATSURL())
	s := r.stream("q", streamConfig{Retention: jetstream.WorkQueuePolicy, MaxBytes: 300 << 10})
	c := r.consumer(s, consumerConfig{Durable: "c", FilterSubject: "q.large"})
	r.publish("q.small", 0, 1)
	r.restart(node) // That message gets a ledger to itself.
	r.publish("q.small", 0, 200)
	for range 8 {
		must(r.js.Publish(r.Context(), "q.large", make([]byte, 100<<10)))
		r.doubleAck(r.fetch(c, 1)...)
	}
	r.restart(node)
	r.equal("after the load", r.state(s), "201 in 1..209")
}
