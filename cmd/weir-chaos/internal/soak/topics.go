package soak

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
)

func (a *account) openProducer(client pulsar.Client) (pulsar.Producer, error) {
	return client.CreateProducer(pulsar.ProducerOptions{Topic: a.name, SendTimeout: stepTimeout})
}

func (a *account) subscribe(client pulsar.Client) (pulsar.Consumer, error) {
	return client.Subscribe(pulsar.ConsumerOptions{
		Topic: a.name, SubscriptionName: "worker", Type: pulsar.Shared,
		SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest,
		// An ack then leaves before the consumer is closed.
		AckGroupingOptions: &pulsar.AckGroupingOptions{},
	})
}

// send sends some messages, which the client packs into batches.
func (a *account) send(ctx context.Context, producer pulsar.Producer, count, size int) (failure error) {
	type answer struct {
		number uint64
		err    error
	}
	answers := make(chan answer, count)
	for range count {
		number, data := a.next(size)
		producer.SendAsync(ctx, &pulsar.ProducerMessage{Payload: data},
			func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) { answers <- answer{number, err} })
	}
	for range count {
		if got := <-answers; got.err == nil {
			a.stored(message{number: got.number}, size)
		} else {
			failure = got.err
		}
	}
	return failure
}

// receive consumes until at most backlog acknowledged messages are left.
func (a *account) receive(ctx context.Context, consumer pulsar.Consumer, backlog int) error {
	for len(a.undelivered) > backlog {
		m, err := consumer.Receive(ctx)
		if err != nil {
			return a.missing(err)
		}
		if _, err := a.delivered(m.Payload()); err != nil {
			return err
		}
		if err := consumer.Ack(m); err != nil {
			return err
		}
	}
	return nil
}

// visit opens a producer and a consumer, sends some small messages, consumes all but a backlog, and closes both.
func (a *account) visit(ctx context.Context, client pulsar.Client, count, backlog int) error {
	consumer, err := a.subscribe(client)
	if err != nil {
		return err
	}
	defer consumer.Close()
	producer, err := a.openProducer(client)
	if err != nil {
		return err
	}
	defer producer.Close()
	return errors.Join(a.send(ctx, producer, count, smallSize), a.receive(ctx, consumer, backlog))
}

// retainedTopic is a Pulsar topic with deduplication, whose consumed messages are kept by a retention policy.
type retainedTopic struct {
	*account
	retention cluster.Policy
	size      int

	producer pulsar.Producer
	consumer pulsar.Consumer
}

func (t *retainedTopic) create(ctx context.Context) (err error) {
	if err := t.admin.CreateTopic(ctx, cluster.Topic{Name: t.name, Deduplicated: true}); err != nil {
		return err
	}
	if err := t.admin.SetPolicy(ctx, t.name, t.retention); err != nil {
		return err
	}
	if t.consumer == nil {
		if t.consumer, err = t.subscribe(t.pulsar); err != nil {
			return err
		}
	}
	t.producer, err = t.openProducer(t.pulsar)
	return err
}

func (t *retainedTopic) step(ctx context.Context) error {
	if len(t.undelivered) == 0 {
		if err := t.send(ctx, t.producer, burst, t.size); err != nil {
			return err
		}
	}
	return t.receive(ctx, t.consumer, 0)
}

// verify reads the topic from its start. It must have the latest messages, although they are consumed.
func (t *retainedTopic) verify(ctx context.Context) error {
	reader, err := t.pulsar.CreateReader(pulsar.ReaderOptions{
		Topic: t.name, StartMessageID: pulsar.EarliestMessageID(),
	})
	if err != nil {
		return err
	}
	defer reader.Close()
	for unread := slices.Clone(t.recent); len(unread) > 0; {
		m, err := reader.Next(ctx)
		if err != nil {
			return fmt.Errorf("retention has not kept the messages %v: %w", unread, err)
		}
		number, err := t.identify(m.Payload())
		if err != nil {
			return err
		}
		unread = slices.DeleteFunc(unread, func(m message) bool { return m.number == number })
	}
	return nil
}

// sparseTopic is a Pulsar topic whose clients come now and then. Its subscription stays a few messages behind.
type sparseTopic struct{ *account }

func (t *sparseTopic) create(ctx context.Context) error {
	if err := t.admin.CreateTopic(ctx, cluster.Topic{Name: t.name}); err != nil {
		return err
	}
	// One message a batch, since the client acknowledges a batch only when it has consumed all of it.
	for len(t.undelivered) < sparseKept {
		if err := t.step(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (t *sparseTopic) step(ctx context.Context) error { return t.visit(ctx, t.pulsar, 1, sparseKept) }

func (t *sparseTopic) verify(ctx context.Context) error { return t.visit(ctx, t.pulsar, 0, 0) }
