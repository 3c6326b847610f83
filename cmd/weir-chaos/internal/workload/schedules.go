package workload

import (
	"encoding/json"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

// Each message of this workload is a schedule that fires once. One consumer takes the copies. Another refuses them all,
// and a second stream captures its advisories as dead letters. Both count as subscriptions of the stream, so a schedule
// that never fires or an advisory that is never stored is a loss, and a schedule that fires twice is a duplicate.

const maxScheduleRate = 50

func (d drawing) schedules() []topic {
	if d.Version1 {
		return nil
	}
	return []topic{{name: "schedules", stream: true, scheduled: true, publishers: 2, deduplicated: true}}
}

func (t topic) firedSubject() string   { return subjects(t, 0) + "fired" }
func (t topic) deadLetterName() string { return t.name + "-dead" }

func (s *session) openScheduled(t topic, clients []jetstream.JetStream) error {
	stream, err := clients[0].Stream(s.ctx, t.name)
	if err != nil {
		return err
	}
	fired := jetstream.ConsumerConfig{Durable: "fired", FilterSubject: t.firedSubject(), AckWait: ackWait}
	var copies sync.Map // of history.Copy, by sequence
	err = s.consumeCopies(t, stream, fired, func(m jetstream.Msg) (history.Copy, error) {
		metadata, err := m.Metadata()
		if err != nil {
			return history.Copy{}, err
		}
		found := history.Copy{Message: identify(m.Data()), ID: history.ID{Entry: int64(metadata.Sequence.Stream)}}
		copies.Store(metadata.Sequence.Stream, found)
		return found, nil
	})
	if err != nil {
		return err
	}
	if err := s.readDeadLetters(t, stream, clients[len(clients)-1], &copies); err != nil {
		return err
	}
	for i := range t.publishers {
		s.pace(min(t.rate, maxScheduleRate)/float64(t.publishers), func(number int) {
			m := history.Message{Producer: fmt.Sprint(subjects(t, 0), i), Number: number}
			s.schedule(clients[i%len(clients)], t, m)
		})
	}
	return nil
}

// schedule publishes a message that is due in up to 2 s. Each has a lane of its own, since they fire in any order.
func (s *session) schedule(client jetstream.JetStream, t topic, m history.Message) {
	delay := time.Duration(m.Number%20+1) * 100 * time.Millisecond
	record := history.Publish{Topic: t.name, Message: m, Lane: strconv.Itoa(m.Number), Due: s.Recorder.Now() + delay}
	message := &nats.Msg{Subject: fmt.Sprint(m.Producer, "-", m.Number), Data: payload(m), Header: nats.Header{
		"Nats-Schedule":        {"@at " + time.Now().Add(delay).Format(time.RFC3339Nano)},
		"Nats-Schedule-Target": {t.firedSubject()},
	}}
	answer := s.Recorder.Publish(record)
	if _, err := s.publishUntilAnswered(client, message, jetstream.WithMsgID(m.String())); err == nil {
		answer(history.Acknowledged, nil, nil) // The checks go by the id of the copy.
	}
}

// readDeadLetters refuses every copy, and then finds each among copies by the sequence in its advisory.
func (s *session) readDeadLetters(
	t topic, stream jetstream.Stream, client jetstream.JetStream, copies *sync.Map,
) error {
	dead, err := client.CreateStream(s.ctx, jetstream.StreamConfig{
		Name: t.deadLetterName(), Subjects: []string{"$JS.EVENT.ADVISORY.CONSUMER.MAX_DELIVERIES." + t.name + ".*"},
	})
	if err != nil {
		return err
	}
	refuser, err := stream.CreateConsumer(s.ctx, jetstream.ConsumerConfig{
		Durable: "refuser", FilterSubject: t.firedSubject(), AckWait: ackWait, MaxDeliver: 1,
	})
	if err != nil {
		return err
	}
	go s.fetchEach(refuser, func(m jetstream.Msg) { _ = m.Nak() }) // If that is lost, the ack wait does the same.

	letters := jetstream.ConsumerConfig{Durable: "dead-letters", AckWait: ackWait}
	return s.consumeCopies(t, dead, letters, func(m jetstream.Msg) (history.Copy, error) {
		var advisory struct {
			Sequence uint64 `json:"stream_seq"`
		}
		if err := json.Unmarshal(m.Data(), &advisory); err != nil {
			return history.Copy{}, err
		}
		found, known := copies.Load(advisory.Sequence)
		if !known {
			return history.Copy{}, fmt.Errorf("the other consumer has yet to get sequence %d", advisory.Sequence)
		}
		return found.(history.Copy), nil
	})
}

// consumeCopies starts a consumer, and records each message as a delivery of the copy that resolve finds.
func (s *session) consumeCopies(
	t topic, stream jetstream.Stream, config jetstream.ConsumerConfig,
	resolve func(jetstream.Msg) (history.Copy, error),
) error {
	group := history.Group{Topic: t.name, Name: config.Durable}
	s.Recorder.Subscribe(history.Subscription{Group: group, Order: history.AnyOrder})
	consumer, err := stream.CreateConsumer(s.ctx, config)
	if err != nil {
		return err
	}
	go s.fetchEach(consumer, func(m jetstream.Msg) {
		found, err := resolve(m)
		if err != nil {
			s.Log.Warn("a message is left for its redelivery", "consumer", group, "error", err)
			return
		}
		s.Recorder.Deliver(history.Delivery{
			Group: group, Consumer: group.Name, Message: found.Message, ID: found.ID, At: s.Recorder.Now(),
		})
		s.Recorder.Ack(group, []history.Copy{found})
		_ = m.Ack() // If this is lost, the message comes again.
	})
	return nil
}

func (s *session) fetchEach(consumer jetstream.Consumer, handle func(jetstream.Msg)) {
	for s.ctx.Err() == nil {
		s.fetch(consumer, handle)
	}
}
