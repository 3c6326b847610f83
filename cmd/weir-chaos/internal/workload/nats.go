package workload

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/cmd/internal/endpoint"
	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

const (
	stream = "jetstream"
	// A publisher has one message in flight, since a resend could otherwise overtake the next.
	publishers     = 8
	requestTimeout = 2 * time.Second
	fetchSize      = 200
	fetchWait      = 100 * time.Millisecond
	// ackWait is when what a lost pull took comes again.
	ackWait = 3 * time.Second
)

// startJetStream has a connection that starts on each node, so that most requests are forwarded.
func startJetStream(l *Load, rate float64) error {
	var clients []jetstream.JetStream
	for i := range l.Nodes {
		e, err := cluster.Endpoint(slices.Concat(l.Nodes[i:], l.Nodes[:i]), endpoint.NATS)
		if err != nil {
			return err
		}
		conn, err := e.NATS(l.ctx, nats.DontRandomize(), nats.PingInterval(time.Second), nats.Timeout(time.Second),
			nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { l.Log.Warn("NATS", "error", err) }))
		if err != nil {
			return err
		}
		l.closers = append(l.closers, conn.Close)
		client, err := jetstream.New(conn)
		if err != nil {
			return err
		}
		clients = append(clients, client)
	}
	if _, err := clients[0].CreateStream(l.ctx, jetstream.StreamConfig{Name: stream, Subjects: []string{stream + ".*"}, Duplicates: time.Hour}); err != nil {
		return err
	}
	l.Topics = append(l.Topics, stream)
	// Pulsar's client reads it back, so the two protocols must agree on every sequence.
	l.readBacks = append(l.readBacks, func(ctx context.Context) error { return l.readPulsar(ctx, stream, sequenceOf) })

	group := history.Group{Topic: stream, Name: "pull"}
	l.Recorder.Subscribe(history.Subscription{Group: group, Order: history.AnyOrder})
	for i, client := range clients[:2] {
		consumer, err := client.CreateOrUpdateConsumer(l.ctx, stream, jetstream.ConsumerConfig{Durable: group.Name, AckWait: ackWait})
		if err != nil {
			return err
		}
		go l.pull(consumer, group, fmt.Sprint("consumer-", i))
	}
	for i := range publishers {
		name := fmt.Sprint(stream, ".", i)
		l.pace(rate/publishers, func(number int) { l.publish(clients[i%len(clients)], history.Message{Producer: name, Number: number}) })
	}
	return l.connectPulsar()
}

// sequenceOf is the JetStream sequence of a message that a Pulsar client has read.
func sequenceOf(id history.ID) history.ID { return history.ID{Entry: id.Entry + int64(id.Index) + 1} }

// publish sends a message, with the same id each time, until the stream has stored or refused it.
func (l *Load) publish(client jetstream.JetStream, m history.Message) {
	options := []jetstream.PublishOpt{jetstream.WithMsgID(m.String())}
	if m.Number%refuseEvery == refuseEvery-1 {
		options = append(options, jetstream.WithExpectLastSequence(math.MaxInt32))
	}
	answer := l.Recorder.Publish(history.Publish{Topic: stream, Message: m})
	for {
		ctx, cancel := context.WithTimeout(l.ctx, requestTimeout)
		ack, err := client.Publish(ctx, m.Producer, payload(m), options...)
		cancel()
		if err == nil {
			answer(history.Acknowledged, &history.ID{Entry: int64(ack.Sequence)}, nil)
			return
		} else if refusal, ok := errors.AsType[*jetstream.APIError](err); ok && refusal.ErrorCode == jetstream.JSErrCodeStreamWrongLastSequence {
			answer(history.Refused, nil, err)
			return
		}
		l.Log.Warn("a publish failed", "message", m, "error", err)
		if !pause(l.ctx, retryPause) {
			return
		}
	}
}

// pull dates a delivery by its request, which is the earliest that the broker can have sent it.
func (l *Load) pull(consumer jetstream.Consumer, group history.Group, name string) {
	for l.ctx.Err() == nil {
		asked := l.Recorder.Now()
		batch, err := consumer.Fetch(fetchSize, jetstream.FetchMaxWait(fetchWait))
		if err == nil {
			var acks sync.WaitGroup
			for m := range batch.Messages() {
				d := history.Delivery{Group: group, Consumer: name, Message: identify(m.Data()), At: asked}
				if metadata, err := m.Metadata(); err == nil {
					d.ID.Entry = int64(metadata.Sequence.Stream)
				}
				l.Recorder.Deliver(d)
				receipt := l.Recorder.Ack(group, []history.Message{d.Message})
				acks.Go(func() {
					ctx, cancel := context.WithTimeout(l.ctx, requestTimeout)
					defer cancel()
					if m.DoubleAck(ctx) == nil { // otherwise it may come again
						receipt()
					}
				})
			}
			acks.Wait()
			err = batch.Error()
		}
		if err != nil {
			l.Log.Warn("a pull failed", "consumer", name, "error", err)
			pause(l.ctx, retryPause)
		}
	}
}
