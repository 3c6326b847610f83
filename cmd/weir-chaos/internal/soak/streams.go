package soak

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

const (
	// idWindow is short, so that the ids that a stream remembers soon stop growing in number.
	idWindow = 30 * time.Second
	// maxDeliver lets an ordinary message outlast a delivery that is lost.
	maxDeliver = 3
	ackWait    = 5 * time.Second
	fetchWait  = time.Second

	// One message in poisonEvery is never acknowledged by the consumer. The first lastingPoison of those stay for the
	// whole run. Of the others only the latest passingPoison stay, so that the live set is constant.
	poisonEvery   = 20
	lastingPoison = 8
	passingPoison = 16
)

// stream is what all jobs on streams share.
type stream struct {
	*account
	js      jetstream.JetStream
	size    int
	withIDs bool

	api      jetstream.Stream
	consumer jetstream.Consumer
	// unconfirmed has the subjects of the acks that may not have been stored.
	unconfirmed []string
}

func (s *stream) createStream(ctx context.Context, config jetstream.StreamConfig) (err error) {
	config.Name, config.Subjects, config.Duplicates = s.name, []string{s.name}, idWindow
	s.api, err = s.js.CreateStream(ctx, config)
	return err
}

func (s *stream) createWithConsumer(ctx context.Context, config jetstream.StreamConfig) (err error) {
	if err := s.createStream(ctx, config); err != nil {
		return err
	}
	s.consumer, err = s.api.CreateOrUpdateConsumer(ctx,
		jetstream.ConsumerConfig{Durable: "worker", AckWait: ackWait, MaxDeliver: maxDeliver})
	return err
}

func (s *stream) id(number uint64) []jetstream.PublishOpt {
	if !s.withIDs {
		return nil
	}
	return []jetstream.PublishOpt{jetstream.WithMsgID(fmt.Sprint(number))}
}

// publish sends some messages at once. With ids it then repeats the last, which must not be stored again.
func (s *stream) publish(ctx context.Context, count int) (failure error) {
	started, first := time.Now(), s.sent+1
	var futures []jetstream.PubAckFuture
	for range count {
		number, data := s.next(s.size)
		future, err := s.js.PublishAsync(s.name, data, s.id(number)...)
		if err != nil {
			failure = err
			break
		}
		futures = append(futures, future)
	}
	for i, future := range futures {
		select {
		case ack := <-future.Ok():
			s.stored(message{first + uint64(i), ack.Sequence}, s.size)
		case failure = <-future.Err():
		}
	}
	if failure != nil || !s.withIDs {
		return failure
	}
	ack, err := s.js.Publish(ctx, s.name, s.payload(s.sent, s.size), s.id(s.sent)...)
	if err == nil && !ack.Duplicate && time.Since(started) < idWindow {
		return fmt.Errorf("%w: message %d was stored twice, in spite of its id", errBroken, s.sent)
	}
	return err
}

// work publishes a burst and consumes it. It first catches up, so that no limit drops what is unread.
func (s *stream) work(ctx context.Context, handle func(number uint64, m jetstream.Msg) error) error {
	if len(s.undelivered) == 0 {
		if err := s.publish(ctx, burst); err != nil {
			return err
		}
	}
	for len(s.undelivered) > 0 {
		if ctx.Err() != nil {
			return s.missing(ctx.Err())
		}
		if err := s.fetch(len(s.undelivered), handle); err != nil {
			return s.missing(err)
		}
	}
	return s.confirmAcks(ctx)
}

func (s *stream) fetch(count int, handle func(number uint64, m jetstream.Msg) error) error {
	batch, err := s.consumer.Fetch(count, jetstream.FetchMaxWait(fetchWait))
	if err != nil {
		return err
	}
	for m := range batch.Messages() {
		number, err := s.delivered(m.Data())
		if err != nil {
			return err
		}
		if err := handle(number, m); err != nil {
			return err
		}
	}
	return batch.Error()
}

func (s *stream) ack(_ uint64, m jetstream.Msg) error {
	s.unconfirmed = append(s.unconfirmed, m.Reply())
	return nil
}

// confirmAcks sends the acks, and waits until the last is stored.
func (s *stream) confirmAcks(ctx context.Context) (err error) {
	for i, subject := range s.unconfirmed {
		if i < len(s.unconfirmed)-1 {
			err = s.js.Conn().Publish(subject, []byte("+ACK"))
		} else {
			_, err = s.js.Conn().RequestWithContext(ctx, subject, []byte("+ACK"))
		}
		if err != nil {
			return err
		}
	}
	s.unconfirmed = nil
	return nil
}

// holds checks that the stream has these messages, whole.
func (s *stream) holds(ctx context.Context, messages []message) error {
	for _, m := range messages {
		found, err := s.api.GetMsg(ctx, m.sequence)
		if errors.Is(err, jetstream.ErrMsgNotFound) {
			return fmt.Errorf("%w: the acknowledged message %+v is gone", errBroken, m)
		} else if err != nil {
			return err
		}
		if number, err := s.identify(found.Data); err != nil {
			return err
		} else if number != m.number {
			return fmt.Errorf("%w: message %d is in the place of %+v", errBroken, number, m)
		}
	}
	return nil
}

// cappedStream drops its oldest messages at a limit of bytes.
type cappedStream struct{ stream }

func (s *cappedStream) create(ctx context.Context) error {
	return s.createWithConsumer(ctx, jetstream.StreamConfig{MaxBytes: cappedBytes})
}

func (s *cappedStream) step(ctx context.Context) error { return s.work(ctx, s.ack) }

func (s *cappedStream) verify(ctx context.Context) error { return s.holds(ctx, s.latest(recentCount)) }

// latest returns the acknowledged messages among the last count that were sent.
func (s *stream) latest(count uint64) []message {
	return slices.DeleteFunc(slices.Clone(s.recent), func(m message) bool { return m.number+count <= s.sent })
}

// sparseStream keeps its last few messages, and is written so rarely that it is unloaded between any two.
type sparseStream struct{ stream }

func (s *sparseStream) create(ctx context.Context) error {
	if err := s.createStream(ctx, jetstream.StreamConfig{MaxMsgs: sparseKept}); err != nil {
		return err
	}
	return s.publish(ctx, sparseKept)
}

// step reads the message that its publish is about to push out, since the stream has no consumer.
func (s *sparseStream) step(ctx context.Context) error {
	clear(s.undelivered)
	kept := s.latest(sparseKept)
	if err := s.holds(ctx, kept[:min(1, len(kept))]); err != nil {
		return err
	}
	return s.publish(ctx, 1)
}

func (s *sparseStream) verify(ctx context.Context) error { return s.holds(ctx, s.latest(sparseKept)) }

// poisonedStream is a work queue or an interest stream whose consumer refuses some messages up to max_deliver.
type poisonedStream struct {
	stream
	retention jetstream.RetentionPolicy

	// poison has the messages that the stream must hold, oldest first, and ackSubjects has where to acknowledge each.
	poison      []message
	ackSubjects map[message]string
}

func (s *poisonedStream) create(ctx context.Context) error {
	s.ackSubjects = map[message]string{}
	return s.createWithConsumer(ctx, jetstream.StreamConfig{Retention: s.retention})
}

func (s *poisonedStream) handle(number uint64, m jetstream.Msg) error {
	if number%poisonEvery != 0 {
		return s.ack(number, m)
	}
	metadata, err := m.Metadata()
	if err != nil {
		return err
	}
	refused := message{number, metadata.Sequence.Stream}
	if _, known := s.ackSubjects[refused]; !known {
		s.poison = append(s.poison, refused)
	}
	s.ackSubjects[refused] = m.Reply()
	return m.Nak()
}

// step also does what an operator would: it looks at an old poison message, and acknowledges it.
func (s *poisonedStream) step(ctx context.Context) error {
	for len(s.poison) > lastingPoison+passingPoison {
		refused := s.poison[lastingPoison]
		if err := s.holds(ctx, []message{refused}); err != nil {
			return err
		}
		s.unconfirmed = append(s.unconfirmed, s.ackSubjects[refused])
		s.poison = slices.Delete(s.poison, lastingPoison, lastingPoison+1)
		delete(s.ackSubjects, refused)
	}
	return s.work(ctx, s.handle)
}

// verify checks that the stream holds the poison and nothing else.
func (s *poisonedStream) verify(ctx context.Context) error {
	if s.repeated.Load() > 0 {
		// A publish that failed may have been stored, and must be consumed like the others.
		if err := s.fetch(recentCount, s.handle); err != nil {
			return err
		}
	}
	if err := errors.Join(s.confirmAcks(ctx), s.holds(ctx, s.poison)); err != nil {
		return err
	}
	info, err := s.api.Info(ctx)
	if err == nil && info.State.Msgs != uint64(len(s.poison)) {
		return fmt.Errorf("it holds %d messages, of which %d are unacknowledged", info.State.Msgs, len(s.poison))
	}
	return err
}
