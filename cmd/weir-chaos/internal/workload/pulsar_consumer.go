package workload

import (
	"context"
	"fmt"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/cmd/weir-chaos/internal/history"
	"github.com/weir/weir/metadata"
)

const (
	ackWindow = 20 * time.Millisecond
	maxAcks   = 1000
	// subscribeTimeout is three times the operation timeout of the clients.
	subscribeTimeout = 15 * time.Second
	// relaySkew is shorter than any failover, so it can't hide an ack that a failover lost.
	relaySkew = 400 * time.Millisecond
	// A slow consumer alternates between sleeping and working. A consumer that comes and goes stays for visit.
	slowSleep, slowWork = 5 * time.Second, time.Second
	visit               = 1500 * time.Millisecond
)

// arrivals records messages as they come off the connection, before the client's queue delays them.
type arrivals struct {
	recorder *history.Recorder
	group    history.Group
	consumer string
}

func (a arrivals) BeforeConsume(m pulsar.ConsumerMessage) {
	c := copyOf(m)
	a.recorder.Deliver(history.Delivery{
		Group: a.group, Consumer: a.consumer, Message: c.Message, ID: c.ID, At: a.recorder.Now(),
	})
}
func (arrivals) OnAcknowledge(pulsar.Consumer, pulsar.MessageID)        {}
func (arrivals) OnNegativeAcksSend(pulsar.Consumer, []pulsar.MessageID) {}

func (s *session) consume(t topic, c consumer) error {
	group, client := history.Group{Topic: t.name, Name: c.name}, s.pulsar.consuming
	if c.slow {
		client = s.pulsar.patient // its full queue may block the connection
	}
	order := map[pulsar.SubscriptionType]history.Order{
		pulsar.Exclusive: history.TotalOrder, pulsar.Failover: history.TotalOrder,
		pulsar.Shared: history.AnyOrder, pulsar.KeyShared: history.KeyOrder,
	}[c.kind]
	subscription := history.Subscription{Group: group, Order: order, Unhurried: c.slow, Interrupted: t.lifetime > 0}
	if s.Relayed && c.count > 1 {
		subscription.Skew = relaySkew
	}
	s.Recorder.Subscribe(subscription)
	subscribe := func(name string) (pulsar.Consumer, error) {
		return s.subscribe(client, pulsar.ConsumerOptions{
			Topic: t.name, SubscriptionName: c.name, Name: name, Type: c.kind,
			SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest, BackOffPolicyFunc: newBackoff,
			AckWithResponse: !c.noReceipts, EnableBatchIndexAcknowledgment: true,
			Interceptors: pulsar.ConsumerInterceptors{arrivals{s.Recorder, group, name}},
		})
	}
	for i := range c.count {
		receiver, err := subscribe(fmt.Sprint("consumer-", i))
		if err != nil {
			return err
		}
		go func() {
			for c.slow && pause(s.producing, slowSleep) {
				s.receiveFor(slowWork, receiver, group, c)
			}
			s.receive(s.ctx, receiver, group, c)
		}()
	}
	if c.comesAndGoes {
		go func() {
			for i := 0; pause(s.producing, visit/3); i++ {
				if receiver, err := subscribe(fmt.Sprint("visitor-", i)); err == nil {
					s.receiveFor(visit, receiver, group, c)
					pause(s.ctx, retryPause) // so that it leaves with messages unacknowledged
					receiver.Close()
				}
			}
		}()
	}
	return nil
}

// subscribe gives up on a call that never returns. The Go client's Subscribe hangs if one partition fails while another
// reconnects, because the reconnect waits for a goroutine that starts only once all partitions have succeeded.
func (s *session) subscribe(client pulsar.Client, options pulsar.ConsumerOptions) (pulsar.Consumer, error) {
	ctx, cancel := context.WithTimeout(s.ctx, subscribeTimeout)
	defer cancel()
	var receiver pulsar.Consumer
	var err error
	returned := make(chan struct{})
	go func() {
		defer close(returned)
		receiver, err = client.Subscribe(options)
	}()
	select {
	case <-returned:
		return receiver, err
	case <-ctx.Done():
		go func() {
			<-returned
			if err == nil {
				receiver.Close()
			}
		}()
		return nil, fmt.Errorf("subscribe to %s: %w", options.Topic, ctx.Err())
	}
}

func (s *session) receiveFor(d time.Duration, receiver pulsar.Consumer, group history.Group, c consumer) {
	ctx, cancel := context.WithTimeout(s.ctx, d)
	defer cancel()
	s.receive(ctx, receiver, group, c)
}

// receive acknowledges messages in groups, which may split a batch, and repeats each ack until it succeeds.
func (s *session) receive(ctx context.Context, receiver pulsar.Consumer, group history.Group, c consumer) {
	for ctx.Err() == nil {
		var ids []pulsar.MessageID
		var messages []history.Copy
		window, cancel := context.WithTimeout(ctx, ackWindow)
		for len(ids) < maxAcks {
			m, err := receiver.Receive(window)
			if err != nil {
				<-window.Done() // a consumer that the client has closed fails at once
				break
			}
			ids, messages = append(ids, m.ID()), append(messages, copyOf(m))
		}
		cancel()
		for len(ids) > 0 {
			n := untilRepeat(ids)
			receipt := s.Recorder.Ack(group, messages[:n])
			for receiver.AckIDList(ids[:n]) != nil {
				if !pause(s.ctx, retryPause) {
					return
				}
			}
			if !c.noReceipts {
				receipt()
			}
			ids, messages = ids[n:], messages[n:]
		}
	}
}

// untilRepeat counts the ids before the first that starts a batch over. Given ids from two
// deliveries of one batch, AckIDList sends only those of the later, and reports success for all.
func untilRepeat(ids []pulsar.MessageID) int {
	type batch struct {
		partition     int32
		ledger, entry int64
	}
	lastIndex := map[batch]int32{}
	for i, id := range ids {
		b := batch{id.PartitionIdx(), id.LedgerID(), id.EntryID()}
		if last, seen := lastIndex[b]; seen && id.BatchIdx() <= last {
			return i
		}
		lastIndex[b] = id.BatchIdx()
	}
	return len(ids)
}

// readBack reads a topic, and records ids in the terms of the protocol that wrote it. So for a stream,
// the two protocols must agree on every sequence.
func (s *session) readBack(ctx context.Context, t topic, generation int) error {
	group := history.Group{Topic: t.name, Name: "read-back"}
	s.Recorder.Subscribe(history.Subscription{
		Group: group, Order: history.TotalOrder, Reader: true, Leftovers: t.poisoned(),
	})
	for _, part := range t.parts() {
		err := s.read(ctx, part, func(c history.Copy) {
			if t.stream {
				c.ID = history.ID{Ledger: int64(generation), Entry: c.ID.Entry + int64(c.ID.Index) + 1}
			}
			s.Recorder.Deliver(history.Delivery{
				Group: group, Consumer: "reader", Message: c.Message, ID: c.ID, At: s.Recorder.Now(),
			})
		})
		if err != nil {
			return fmt.Errorf("read %s back: %w", part, err)
		}
	}
	return nil
}

func (s *session) read(ctx context.Context, topic string, found func(history.Copy)) error {
	reader, err := s.pulsar.patient.CreateReader(pulsar.ReaderOptions{
		Topic: topic, StartMessageID: pulsar.EarliestMessageID(), BackoffPolicyFunc: newBackoff,
	})
	if err != nil {
		return err
	}
	defer runUntil(ctx, reader.Close)
	last, err := reader.GetLastMessageID()
	if err != nil {
		return err
	}
	for reader.HasNext() {
		m, err := reader.Next(ctx)
		if err != nil {
			return err
		}
		found(copyOf(m))
		// The client gives a chunked message the batch index -1 and the last id the index 0, so it
		// would wait for one more.
		if m.ID().BatchIdx() < 0 && m.ID().EntryID() >= last.EntryID() {
			break
		}
	}
	return nil
}

func copyOf(m pulsar.Message) history.Copy {
	_, partition := metadata.SplitPartition(m.Topic())
	return history.Copy{Message: identify(m.Payload()), ID: idOf(m.ID(), max(0, partition))}
}
