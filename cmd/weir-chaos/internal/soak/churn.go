package soak

import (
	"context"
	"fmt"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
)

// churn makes something under a name that was never used, uses it and deletes it, over and over. A round that
// failed is repeated under the same name, so nothing is left behind.
type churn struct {
	*clients
	name   string
	round  func(c *clients, ctx context.Context, name string, number int) error
	rounds int
}

func (*churn) create(context.Context) error { return nil }
func (*churn) verify(context.Context) error { return nil } // Each round has read its own messages.

func (c *churn) step(ctx context.Context) error {
	err := c.round(c.clients, ctx, fmt.Sprint(c.name, "-", c.rounds), c.rounds)
	if err == nil {
		c.rounds++
	}
	return err
}

// churnTopic uses a Pulsar topic. Every other round has connections of its own.
func (c *clients) churnTopic(ctx context.Context, name string, number int) (err error) {
	client := c.pulsar
	if number%2 == 0 {
		if client, err = c.dialPulsar(number % cluster.Size); err != nil {
			return err
		}
		defer client.Close()
	}
	if err := newAccount(c, name).visit(ctx, client, burst, 0); err != nil {
		return err
	}
	return c.admin.DeleteTopic(ctx, name, false)
}

// churnStream uses a stream and a consumer. Every other round has a connection of its own.
func (c *clients) churnStream(ctx context.Context, name string, number int) (err error) {
	s := stream{account: newAccount(c, name), js: c.streams[number%cluster.Size], size: smallSize}
	if number%2 == 0 {
		if s.js, err = c.dialNATS(number % cluster.Size); err != nil {
			return err
		}
		defer s.js.Conn().Close()
	}
	if err := s.createWithConsumer(ctx, jetstream.StreamConfig{}); err != nil {
		return err
	}
	if err := s.work(ctx, s.ack); err != nil {
		return err
	}
	return s.js.DeleteStream(ctx, name)
}

// churnConsumer adds a consumer to a stream that lasts, and a subscription to a topic that lasts. It removes each
// while it has a message that it hasn't acknowledged.
func (c *clients) churnConsumer(ctx context.Context, name string, number int) error {
	js, host := c.streams[number%cluster.Size], fmt.Sprint("capped-", number%cappedStreams)
	consumer, err := js.CreateOrUpdateConsumer(ctx, host, jetstream.ConsumerConfig{Durable: name})
	if err != nil {
		return err
	}
	if _, err := consumer.Next(jetstream.FetchMaxWait(ackWait)); err != nil {
		return err
	}
	if err := js.DeleteConsumer(ctx, host, name); err != nil {
		return err
	}
	subscriber, err := c.pulsar.Subscribe(pulsar.ConsumerOptions{
		Topic: "retained-by-time", SubscriptionName: name, ReceiverQueueSize: 1,
		SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest,
	})
	if err != nil {
		return err
	}
	defer subscriber.Close()
	if _, err := subscriber.Receive(ctx); err != nil {
		return err
	}
	return subscriber.Unsubscribe()
}
