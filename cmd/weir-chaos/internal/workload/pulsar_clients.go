package workload

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/backoff"
	pulsarlog "github.com/apache/pulsar-client-go/pulsar/log"

	"github.com/weir/weir/cmd/internal/endpoint"
	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

const (
	ackWindow = 20 * time.Millisecond
	maxAcks   = 1000
	// relaySkew is under the time of any failover, after which a lost ack would show.
	relaySkew = 400 * time.Millisecond
	// A slow consumer sleeps and works by turns, and a restless one stays for a visit.
	slowSleep, slowWork = 5 * time.Second, time.Second
	visit               = 1500 * time.Millisecond
)

// pulsarClients differ in how soon they give up a silent broker. Consumers of one subscription
// share a connection, which puts their deliveries and receipts in one order, except under relay.
type pulsarClients struct{ eager, patient, consuming pulsar.Client }

// steadyBackoff keeps the client's own back-off, which doubles up to a minute, out of the waits measured.
type steadyBackoff struct{}

func (steadyBackoff) Next() time.Duration       { return 2 * retryPause }
func (steadyBackoff) IsMaxBackoffReached() bool { return false }
func (steadyBackoff) Reset()                    {}

func newBackoff() backoff.Policy { return steadyBackoff{} }

func (l *Load) connectPulsar() error {
	if l.pulsar != nil {
		return nil
	}
	e, err := cluster.Endpoint(l.Nodes, endpoint.Pulsar)
	if err != nil {
		return err
	}
	c := &pulsarClients{}
	for client, keepAlive := range map[*pulsar.Client]time.Duration{&c.eager: time.Second, &c.consuming: time.Second, &c.patient: 5 * time.Second} {
		*client, err = e.Pulsar(l.ctx, pulsar.ClientOptions{
			KeepAliveInterval: keepAlive, ConnectionTimeout: time.Second, OperationTimeout: 5 * time.Second, Logger: pulsarlog.NewLoggerWithSlog(l.Log),
		})
		if err != nil {
			return err
		}
		l.closers = append(l.closers, (*client).Close)
	}
	l.pulsar = c
	return nil
}

func (l *Load) openTopic(topic string, keep bool, consumers ...consumer) error {
	if err := errors.Join(l.connectPulsar(), l.Admin.CreateTopic(l.ctx, topic, keep)); err != nil {
		return err
	}
	l.Topics = append(l.Topics, topic)
	if keep {
		same := func(id history.ID) history.ID { return id }
		l.readBacks = append(l.readBacks, func(ctx context.Context) error { return l.readPulsar(ctx, topic, same) })
	}
	for _, c := range consumers {
		if err := l.consume(topic, c); err != nil {
			return err
		}
	}
	return nil
}

func idOf(id pulsar.MessageID) history.ID {
	return history.ID{Ledger: id.LedgerID(), Entry: id.EntryID(), Index: max(0, id.BatchIdx())}
}

type producer struct {
	name             string
	batched, patient bool
	shape            func(*history.Publish, *pulsar.ProducerMessage)
}

func (l *Load) produce(topic string, rate float64, p producer) error {
	client := l.pulsar.eager
	if p.patient {
		client = l.pulsar.patient
	}
	sender, err := client.CreateProducer(pulsar.ProducerOptions{
		Topic: topic, Name: p.name, SendTimeout: -1, DisableBatching: !p.batched, BackOffPolicyFunc: newBackoff,
	})
	if err != nil {
		return err
	}
	l.pace(rate, func(number int) {
		publish := history.Publish{Topic: topic, Message: history.Message{Producer: p.name, Number: number}}
		message := &pulsar.ProducerMessage{Payload: payload(publish.Message)}
		// A used sequence id must be dropped, by a new owner too.
		stale := !p.batched && number%refuseEvery == refuseEvery-1
		if stale {
			message.SequenceID = new(int64(number - 1))
		} else if !p.batched {
			message.SequenceID = new(int64(number))
		}
		if p.shape != nil {
			p.shape(&publish, message)
		}
		answer := l.Recorder.Publish(publish)
		sender.SendAsync(l.ctx, message, func(id pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
			switch {
			case stale:
				answer(history.Refused, nil, err)
			case err != nil:
				answer(history.Unknown, nil, err)
			case id.EntryID() < 0: // the receipt of a resend that was stored before
				answer(history.Acknowledged, nil, nil)
			default:
				answer(history.Acknowledged, new(idOf(id)), nil)
			}
		})
	})
	return nil
}

type consumer struct {
	name                       string
	kind                       pulsar.SubscriptionType
	count                      int
	noReceipts, slow, restless bool
}

// arrivals records messages as they come off the connection, before the client's queue delays them.
type arrivals struct {
	recorder *history.Recorder
	group    history.Group
	consumer string
}

func (a arrivals) BeforeConsume(m pulsar.ConsumerMessage) {
	a.recorder.Deliver(history.Delivery{Group: a.group, Consumer: a.consumer, Message: identify(m.Payload()), ID: idOf(m.ID()), At: a.recorder.Now()})
}
func (arrivals) OnAcknowledge(pulsar.Consumer, pulsar.MessageID)        {}
func (arrivals) OnNegativeAcksSend(pulsar.Consumer, []pulsar.MessageID) {}

func (l *Load) consume(topic string, c consumer) error {
	group, client := history.Group{Topic: topic, Name: c.name}, l.pulsar.consuming
	if c.slow {
		client = l.pulsar.patient // its full queue may block the connection
	}
	order := map[pulsar.SubscriptionType]history.Order{
		pulsar.Exclusive: history.TotalOrder, pulsar.Failover: history.TotalOrder, pulsar.Shared: history.AnyOrder, pulsar.KeyShared: history.KeyOrder,
	}[c.kind]
	subscription := history.Subscription{Group: group, Order: order, Unhurried: c.slow}
	if l.Relayed && c.count > 1 {
		subscription.Skew = relaySkew
	}
	l.Recorder.Subscribe(subscription)
	subscribe := func(name string) (pulsar.Consumer, error) {
		return client.Subscribe(pulsar.ConsumerOptions{
			Topic: topic, SubscriptionName: c.name, Name: name, Type: c.kind,
			SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest, BackOffPolicyFunc: newBackoff,
			AckWithResponse: !c.noReceipts, EnableBatchIndexAcknowledgment: true,
			Interceptors: pulsar.ConsumerInterceptors{arrivals{l.Recorder, group, name}},
		})
	}
	for i := range c.count {
		receiver, err := subscribe(fmt.Sprint("consumer-", i))
		if err != nil {
			return err
		}
		go func() {
			for c.slow && pause(l.producing, slowSleep) {
				l.receiveFor(slowWork, receiver, group, c)
			}
			l.receive(l.ctx, receiver, group, c)
		}()
	}
	if c.restless {
		go func() {
			for i := 0; pause(l.producing, visit/3); i++ {
				if receiver, err := subscribe(fmt.Sprint("visitor-", i)); err == nil {
					l.receiveFor(visit, receiver, group, c)
					pause(l.ctx, retryPause) // so that it leaves with messages unacknowledged
					receiver.Close()
				}
			}
		}()
	}
	return nil
}

func (l *Load) receiveFor(d time.Duration, receiver pulsar.Consumer, group history.Group, c consumer) {
	ctx, cancel := context.WithTimeout(l.ctx, d)
	defer cancel()
	l.receive(ctx, receiver, group, c)
}

// receive acknowledges in groups, which cut through batches, and repeats an ack until it succeeds.
func (l *Load) receive(ctx context.Context, receiver pulsar.Consumer, group history.Group, c consumer) {
	for ctx.Err() == nil {
		var ids []pulsar.MessageID
		var messages []history.Message
		window, cancel := context.WithTimeout(ctx, ackWindow)
		for len(ids) < maxAcks {
			m, err := receiver.Receive(window)
			if err != nil {
				<-window.Done() // a consumer that the client has closed fails at once
				break
			}
			ids, messages = append(ids, m.ID()), append(messages, identify(m.Payload()))
		}
		cancel()
		for len(ids) > 0 {
			n := untilRepeat(ids)
			receipt := l.Recorder.Ack(group, messages[:n])
			for receiver.AckIDList(ids[:n]) != nil {
				if !pause(l.ctx, retryPause) {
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
	lastIndex := map[int64]int32{}
	for i, id := range ids {
		if last, seen := lastIndex[id.EntryID()]; seen && id.BatchIdx() <= last {
			return i
		}
		lastIndex[id.EntryID()] = id.BatchIdx()
	}
	return len(ids)
}

// readPulsar reads a topic, and records ids in the terms of the protocol that wrote it.
func (l *Load) readPulsar(ctx context.Context, topic string, translate func(history.ID) history.ID) error {
	group := history.Group{Topic: topic, Name: "read-back"}
	l.Recorder.Subscribe(history.Subscription{Group: group, Order: history.TotalOrder, Reader: true})
	reader, err := l.pulsar.patient.CreateReader(pulsar.ReaderOptions{Topic: topic, StartMessageID: pulsar.EarliestMessageID(), BackoffPolicyFunc: newBackoff})
	if err != nil {
		return fmt.Errorf("read %s back: %w", topic, err)
	}
	defer within(ctx, reader.Close)
	for reader.HasNext() {
		m, err := reader.Next(ctx)
		if err != nil {
			return fmt.Errorf("read %s back: %w", topic, err)
		}
		l.Recorder.Deliver(history.Delivery{Group: group, Consumer: "reader", Message: identify(m.Payload()), ID: translate(idOf(m.ID())), At: l.Recorder.Now()})
	}
	return nil
}
