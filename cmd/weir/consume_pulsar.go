package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/cmd/internal/browse"
	"github.com/weir/weir/cmd/internal/endpoint"
	"github.com/weir/weir/cmd/internal/record"
)

const (
	// receiveWindow is how many messages consume asks for ahead of its output. It doesn't shrink
	// with --count: the Go client grants a permit for each acknowledged message that it skips in a
	// batch, and if those overfill its queue, it reads no answer to an ack.
	receiveWindow = 4000
	// ackTimeout is how long acknowledgements and the reopening of a reader are retried. A failover takes less.
	ackTimeout = 15 * time.Second
	ackRetry   = 100 * time.Millisecond
)

// pulsarSource is a consumer of a durable subscription, or else a reader.
type pulsarSource struct {
	topic    string
	client   pulsar.Client
	consumer pulsar.Consumer
	reader   *topicReader
}

var subscriptionTypes = map[string]pulsar.SubscriptionType{
	"exclusive": pulsar.Exclusive, "failover": pulsar.Failover, "shared": pulsar.Shared, "key-shared": pulsar.KeyShared,
}

func openPulsarSource(ctx context.Context, node endpoint.Endpoint, c *consumeCommand) (source, error) {
	if c.MatchSubject != "" {
		return nil, errors.New("--match-subject needs a stream, and a nats:// URL")
	}
	client, err := node.Pulsar(ctx, pulsar.ClientOptions{OperationTimeout: ackTimeout})
	if err != nil {
		return nil, err
	}
	s := &pulsarSource{topic: fullName(c.Topic), client: client}
	if c.Subscription == "" {
		err = s.read(ctx, node, c)
	} else {
		err = s.subscribe(c)
	}
	if err != nil {
		closePulsar(client)
		return nil, fmt.Errorf("open topic %s: %w", c.Topic, err)
	}
	return s, nil
}

func (s *pulsarSource) read(ctx context.Context, node endpoint.Endpoint, c *consumeCommand) (err error) {
	options := pulsar.ReaderOptions{
		Topic: s.topic, StartMessageID: pulsar.EarliestMessageID(), ReceiverQueueSize: receiveWindow,
	}
	if c.Start.latest {
		options.StartMessageID = pulsar.LatestMessageID()
	}
	if c.StartSequence != nil {
		if err := browseAt(ctx, node, c.Topic, func(t browse.Topic) error {
			return startAt(ctx, t, *c.StartSequence, &options)
		}); err != nil {
			return err
		}
	}
	s.reader, err = newTopicReader(s.client, options, c.Start.time)
	return err
}

// startAt makes a reader start at a sequence, or a little before it.
func startAt(ctx context.Context, topic browse.Topic, sequence int64, options *pulsar.ReaderOptions) error {
	if parts, err := topic.Parts(ctx); err != nil {
		return err
	} else if parts[0] != topic {
		return fmt.Errorf("each partition has sequences of its own: name one, such as %s", parts[0].Name)
	}
	id, found, err := topic.StartFor(ctx, sequence)
	if found {
		options.StartMessageID, options.StartMessageIDInclusive = pulsar.NewMessageID(id.Ledger, id.Entry, -1, 0), true
	}
	return err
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
	s.consumer, err = s.client.Subscribe(options)
	return err
}

func (s *pulsarSource) next(ctx context.Context) (received, error) {
	if s.reader != nil {
		message, err := s.reader.next(ctx)
		return pulsarMessage{message}, err
	}
	message, err := s.consumer.Receive(ctx)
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

func (s *pulsarSource) close() {
	if s.reader != nil {
		s.reader.stop(nil)
	}
	closePulsar(s.client)
}

type pulsarMessage struct{ pulsar.Message }

func (m pulsarMessage) payload() []byte { return m.Payload() }

func (m pulsarMessage) describe() record.Record {
	r := record.Record{
		Topic: m.Topic(), Sequence: m.ID().EntryID() + int64(max(m.ID().BatchIdx(), 0)), Time: m.PublishTime(),
		Redeliveries: uint64(m.RedeliveryCount()),
		Message:      record.Message{Key: m.Key(), OrderingKey: m.OrderingKey(), Properties: m.Properties()},
	}
	if r.Payload = m.Payload(); r.Payload == nil && !m.IsNullValue() {
		r.Payload = []byte{}
	}
	if at := m.EventTime(); at.UnixMilli() > 0 {
		r.EventTime = at
	}
	if version := m.SchemaVersion(); len(version) == 8 {
		r.SchemaVersion = new(int64(binary.BigEndian.Uint64(version)))
	}
	return r
}
