package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/cmd/internal/endpoint"
)

const (
	// These bound the messages that produce has sent and that are not yet acknowledged.
	sendWindow      = 20_000
	sendWindowBytes = 16 << 20
	// A message above longMessageBytes is sent unbatched, and in chunks if it is above the node's limit.
	longMessageBytes = 64 << 10
	// receiveWindow is how many messages consume asks for ahead of its output. It doesn't shrink
	// with --count: the Go client grants a permit for each acknowledged message that it skips in a
	// batch, and if those overfill its queue, it reads no answer to an ack.
	receiveWindow = 4000
	// ackTimeout is how long acknowledgements are retried. It is longer than a failover takes.
	ackTimeout   = 15 * time.Second
	ackRetry     = 100 * time.Millisecond
	closeTimeout = 2 * time.Second
)

// closePulsar waits only briefly, because the client would keep waiting for a dead node. By this time, the node has
// confirmed every publish and acknowledgement that matters.
func closePulsar(client pulsar.Client) {
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	_, _ = runCancelable(ctx, func() (any, error) {
		client.Close()
		return nil, nil
	})
}

// pulsarSink has two producers because the client can't both batch and chunk.
// It keeps their messages in order by flushing one before it switches to the other.
type pulsarSink struct {
	command                  *produceCommand
	client                   pulsar.Client
	batched, single, current pulsar.Producer
}

func openPulsarSink(ctx context.Context, node endpoint.Endpoint, c *produceCommand) (sink, error) {
	// A node that refuses publishes also delays its answer to a new producer, so --timeout applies to that wait too.
	const forEver = 100 * 365 * 24 * time.Hour
	client, err := node.Pulsar(ctx, pulsar.ClientOptions{
		MemoryLimitBytes: sendWindowBytes, OperationTimeout: cmp.Or(c.Timeout, forEver),
	})
	if err != nil {
		return nil, err
	}
	s := &pulsarSink{command: c, client: client}
	if err := s.useProducer(ctx, c.BatchSize > 0); err != nil {
		client.Close()
		return nil, err
	}
	return s, nil
}

// useProducer switches to the batching producer or to the chunking one, and opens it on first use.
func (s *pulsarSink) useProducer(ctx context.Context, batch bool) (err error) {
	next := &s.single
	if batch {
		next = &s.batched
	}
	if s.current != nil && s.current != *next {
		if err := s.current.FlushWithCtx(ctx); err != nil {
			return err
		}
	}
	if *next == nil {
		c := s.command
		options := pulsar.ProducerOptions{
			Topic: c.Topic, SendTimeout: c.Timeout, MaxPendingMessages: sendWindow,
			DisableBatching: !batch, EnableChunking: !batch,
			BatchingMaxSize: uint(c.BatchSize), BatchingMaxMessages: sendWindow / 4, BatchingMaxPublishDelay: c.Linger,
		}
		if c.Timeout == 0 {
			options.SendTimeout = -1
		}
		*next, err = s.client.CreateProducer(options)
		if err != nil && strings.Contains(err.Error(), "request timed out") {
			return fmt.Errorf("open topic %s: no answer within %s: ask `weir health` why, or raise --timeout",
				c.Topic, c.Timeout)
		} else if err != nil {
			return fmt.Errorf("open topic %s: %w", c.Topic, err)
		}
	}
	s.current = *next
	return nil
}

func (s *pulsarSink) send(ctx context.Context, payload []byte, done func(error)) {
	c := s.command
	if err := s.useProducer(ctx, c.BatchSize > 0 && len(payload) <= longMessageBytes); err != nil {
		done(err)
		return
	}
	message := &pulsar.ProducerMessage{Payload: payload, Key: c.Key, Properties: c.Properties}
	s.current.SendAsync(ctx, message, func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
		if errors.Is(err, pulsar.ErrSendTimeout) {
			err = fmt.Errorf("no acknowledgement within %s: ask `weir health` why, or raise --timeout", c.Timeout)
		}
		done(err)
	})
}

// flush returns no error, because each message that fails reports its own.
func (s *pulsarSink) flush(ctx context.Context) { _ = s.current.FlushWithCtx(ctx) }

func (s *pulsarSink) close() { closePulsar(s.client) }

// pulsarSource is a consumer of a durable subscription, or else a reader.
type pulsarSource struct {
	topic    string
	client   pulsar.Client
	consumer pulsar.Consumer
	receive  func(context.Context) (pulsar.Message, error)
}

var subscriptionTypes = map[string]pulsar.SubscriptionType{
	"exclusive": pulsar.Exclusive, "failover": pulsar.Failover, "shared": pulsar.Shared, "key-shared": pulsar.KeyShared,
}

func openPulsarSource(ctx context.Context, node endpoint.Endpoint, c *consumeCommand) (source, error) {
	client, err := node.Pulsar(ctx, pulsar.ClientOptions{OperationTimeout: ackTimeout})
	if err != nil {
		return nil, err
	}
	s := &pulsarSource{topic: fullName(c.Topic), client: client}
	if c.Subscription == "" {
		err = s.read(c)
	} else {
		err = s.subscribe(c)
	}
	if err != nil {
		client.Close()
		return nil, fmt.Errorf("open topic %s: %w", c.Topic, err)
	}
	return s, nil
}

func (s *pulsarSource) read(c *consumeCommand) error {
	options := pulsar.ReaderOptions{
		Topic: s.topic, StartMessageID: pulsar.EarliestMessageID(), ReceiverQueueSize: receiveWindow,
	}
	if c.Start.latest {
		options.StartMessageID = pulsar.LatestMessageID()
	}
	reader, err := s.client.CreateReader(options)
	if err != nil {
		return err
	}
	s.receive = reader.Next
	if c.Start.time.IsZero() {
		return nil
	}
	return reader.SeekByTime(c.Start.time)
}

func (s *pulsarSource) subscribe(c *consumeCommand) (err error) {
	options := pulsar.ConsumerOptions{
		Topic: s.topic, SubscriptionName: c.Subscription, Type: subscriptionTypes[c.Type],
		SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest, ReceiverQueueSize: receiveWindow,
		AckWithResponse: true, EnableBatchIndexAcknowledgment: true,
	}
	if c.Start.latest {
		options.SubscriptionInitialPosition = pulsar.SubscriptionPositionLatest
	}
	if s.consumer, err = s.client.Subscribe(options); err == nil {
		s.receive = s.consumer.Receive
	}
	return err
}

func (s *pulsarSource) next(ctx context.Context) (received, error) {
	message, err := s.receive(ctx)
	return pulsarMessage{message}, err
}

func (s *pulsarSource) ack(messages []received) error {
	if s.consumer == nil {
		return nil
	}
	ids := make([]pulsar.MessageID, len(messages))
	for i, message := range messages {
		ids[i] = message.(pulsarMessage).ID()
	}
	deadline := time.Now().Add(ackTimeout)
	err := s.consumer.AckIDList(ids)
	for err != nil && time.Now().Before(deadline) {
		time.Sleep(ackRetry)
		err = s.consumer.AckIDList(ids)
	}
	if each, ok := errors.AsType[pulsar.AckError](err); ok {
		for _, cause := range each {
			return cause // the whole error's text lists every id
		}
	}
	return err
}

func (s *pulsarSource) ping() error {
	_, err := s.client.TopicPartitions(s.topic)
	return err
}

func (s *pulsarSource) close() { closePulsar(s.client) }

type pulsarMessage struct{ pulsar.Message }

func (m pulsarMessage) payload() []byte { return m.Payload() }

func (m pulsarMessage) describe() record {
	return record{
		Topic: m.Topic(), Sequence: m.ID().EntryID() + int64(max(m.ID().BatchIdx(), 0)), Time: m.PublishTime().UTC(),
		Key: m.Key(), Properties: m.Properties(), Redeliveries: uint64(m.RedeliveryCount()),
	}
}
