package workload

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

// A stream's push consumer, its mirror and a stream that sources it each count as one more subscription of the stream,
// so the same checks apply to them.

func (d drawing) followers() []topic {
	if d.Version1 {
		return nil
	}
	return []topic{{name: "followed", stream: true, followed: true, publishers: 4, deduplicated: true, keep: true}}
}

func (t topic) mirrorName() string  { return t.name + "-mirror" }
func (t topic) sourcerName() string { return t.name + "-sourced" }

// follow starts the followers of a stream.
func (s *session) follow(t topic, clients []jetstream.JetStream) error {
	origin := &jetstream.StreamSource{Name: t.name}
	for i, config := range []jetstream.StreamConfig{
		{Name: t.mirrorName(), Mirror: origin},
		{Name: t.sourcerName(), Sources: []*jetstream.StreamSource{origin}},
	} {
		group := history.Group{Topic: t.name, Name: config.Name}
		s.Recorder.Subscribe(history.Subscription{Group: group, Order: history.AnyOrder})
		stream, err := clients[i%len(clients)].CreateStream(s.ctx, config)
		if err != nil {
			return err
		}
		consumer, err := stream.CreateConsumer(s.ctx, jetstream.ConsumerConfig{Durable: group.Name, AckWait: ackWait})
		if err != nil {
			return err
		}
		go s.pull(t, consumer, group.Name, func() bool { return true })
	}
	return s.consumePushed(t, clients)
}

// originSequence returns the sequence that a message has in the stream that it was published to.
func originSequence(header nats.Header, own uint64) int64 {
	fields := strings.Fields(header.Get("Nats-Stream-Source"))
	if len(fields) < 2 {
		return int64(own)
	}
	sequence, _ := strconv.ParseInt(fields[1], 10, 64) // a garbled one gives an id that no receipt has
	return sequence
}

// consumePushed starts a queue group with a member on each connection. Its acks have no receipts, since a redelivery
// may be on its way when one comes.
func (s *session) consumePushed(t topic, clients []jetstream.JetStream) error {
	group, subject := history.Group{Topic: t.name, Name: "push"}, "pushed."+t.name
	s.Recorder.Subscribe(history.Subscription{Group: group, Order: history.AnyOrder})
	for i, client := range clients {
		_, err := client.Conn().QueueSubscribe(subject, group.Name, func(m *nats.Msg) {
			d := history.Delivery{
				Group: group, Consumer: fmt.Sprint("member-", i), Message: identify(m.Data), At: s.Recorder.Now(),
			}
			if metadata, err := m.Metadata(); err == nil {
				d.ID = history.ID{Ledger: generationOf(m.Subject), Entry: int64(metadata.Sequence.Stream)}
			}
			s.Recorder.Deliver(d)
			s.Recorder.Ack(group, []history.Copy{{Message: d.Message, ID: d.ID}})
			_ = m.Ack() // if this is lost, the message comes again
		})
		if err != nil {
			return err
		}
	}
	_, err := clients[0].CreatePushConsumer(s.ctx, t.name, jetstream.ConsumerConfig{
		Durable: group.Name, AckWait: ackWait, DeliverSubject: subject, DeliverGroup: group.Name,
	})
	return err
}
