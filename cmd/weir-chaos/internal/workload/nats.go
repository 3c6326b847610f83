package workload

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/cmd/internal/endpoint"
	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

const (
	requestTimeout = 2 * time.Second
	fetchSize      = 200
	fetchWait      = 100 * time.Millisecond
	// ackWait is how soon the messages of a lost pull are delivered again.
	ackWait = 2 * time.Second
	pullers = 2
)

// A publish's ack doesn't say which incarnation of the stream stored it. So each generation of a stream captures its
// own subjects, STREAM.GENERATION.PUBLISHER, and a message's subject says which generation may have stored it.
func subjects(t topic, generation int) string { return fmt.Sprintf("%s.%d.", t.name, generation) }

func generationOf(subject string) int64 {
	_, rest, _ := strings.Cut(subject, ".")
	digits, _, _ := strings.Cut(rest, ".")
	generation, err := strconv.ParseInt(digits, 10, 64)
	if err != nil {
		return -1
	}
	return generation
}

// manageStreams sends a JetStream API request to a random node. The connection never reconnects, so the request
// can't be repeated on another node.
func (l *Load) manageStreams(request func(context.Context, jetstream.JetStream) error) error {
	node := l.Nodes[rand.IntN(len(l.Nodes))]
	conn, err := nats.Connect(node.NATSAddr, nats.NoReconnect(), nats.Timeout(requestTimeout))
	if err != nil {
		return errors.Join(errNotSent, err)
	}
	defer conn.Close()
	client, err := jetstream.New(conn)
	if err != nil {
		return err
	}
	ctx, cancel := l.requestContext()
	defer cancel()
	return request(ctx, client)
}

func (l *Load) createStream(t topic, generation int) error {
	return l.manageStreams(func(ctx context.Context, client jetstream.JetStream) error {
		_, err := client.CreateStream(ctx, jetstream.StreamConfig{
			Name: t.name, Subjects: []string{subjects(t, generation) + "*"}, Duplicates: time.Hour,
			Retention: t.retention, AllowMsgSchedules: t.scheduled,
		})
		return err
	})
}

// connectToEachNode opens one connection to each node, so that most requests must be forwarded to a stream's owner.
// A connection moves to another node when its own fails.
func (s *session) connectToEachNode() (clients []jetstream.JetStream, err error) {
	for i := range s.Nodes {
		client, err := s.connectNATS(slices.Concat(s.Nodes[i:], s.Nodes[:i]))
		if err != nil {
			return nil, err
		}
		clients = append(clients, client)
	}
	return clients, nil
}

// openStream starts the consumers of a stream, and then its publishers.
func (s *session) openStream(t topic, generation int) error {
	clients, err := s.connectToEachNode()
	if err != nil {
		return err
	}
	if t.poisoned() {
		return s.openPoisoned(t, clients)
	}
	if t.scheduled {
		return s.openScheduled(t, clients)
	}
	if t.followed {
		if err := s.follow(t, clients); err != nil {
			return err
		}
	}
	group := history.Group{Topic: t.name, Name: "pull"}
	s.Recorder.Subscribe(history.Subscription{Group: group, Order: history.AnyOrder, Interrupted: t.lifetime > 0})
	for i := range pullers {
		config := jetstream.ConsumerConfig{Durable: group.Name, AckWait: ackWait}
		consumer, err := clients[i%len(clients)].CreateOrUpdateConsumer(s.ctx, t.name, config)
		if err != nil {
			return err
		}
		go s.pull(t, consumer, fmt.Sprint("consumer-", i), func() bool { return true })
	}
	// A publisher has one message in flight, since a resend could otherwise overtake the next.
	for i := range t.publishers {
		subject := fmt.Sprint(subjects(t, generation), i)
		s.pace(t.rate/float64(t.publishers), func(number int) {
			s.publish(clients[i%len(clients)], t, history.Message{Producer: subject, Number: number})
		})
	}
	return nil
}

func (s *session) connectNATS(nodes []cluster.Node, options ...nats.Option) (jetstream.JetStream, error) {
	e, err := cluster.Endpoint(nodes, endpoint.NATS)
	if err != nil {
		return nil, err
	}
	conn, err := e.NATS(s.ctx, append([]nats.Option{
		nats.DontRandomize(), nats.PingInterval(time.Second), nats.Timeout(time.Second),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { s.Log.Warn("NATS", "error", err) }),
	}, options...)...)
	if err != nil {
		return nil, err
	}
	s.onClose(conn.Close)
	return jetstream.New(conn)
}

// publish sends a message, with the same id each time, until the stream has stored or refused it.
// Each generation uses the same ids again, which a new stream must not remember.
func (s *session) publish(client jetstream.JetStream, t topic, m history.Message) {
	publisher := m.Producer[strings.LastIndex(m.Producer, ".")+1:]
	options := []jetstream.PublishOpt{jetstream.WithMsgID(fmt.Sprint(publisher, "#", m.Number))}
	if m.Number%refuseEvery == refuseEvery-1 {
		options = append(options, jetstream.WithExpectLastSequence(math.MaxInt32))
	}
	answer := s.Recorder.Publish(history.Publish{Topic: t.name, Message: m, Poisons: poisons(t, m)})
	ack, err := s.publishUntilAnswered(client, &nats.Msg{Subject: m.Producer, Data: payload(m)}, options...)
	if err == nil {
		answer(history.Acknowledged, &history.ID{Ledger: generationOf(m.Producer), Entry: int64(ack.Sequence)}, nil)
	} else if isWrongSequence(err) {
		answer(history.Refused, nil, err)
	}
}

func isWrongSequence(err error) bool {
	refusal, ok := errors.AsType[*jetstream.APIError](err)
	return ok && refusal.ErrorCode == jetstream.JSErrCodeStreamWrongLastSequence
}

// publishUntilAnswered returns once the message is stored, its condition has failed, or the session has ended.
func (s *session) publishUntilAnswered(
	client jetstream.JetStream, m *nats.Msg, options ...jetstream.PublishOpt,
) (*jetstream.PubAck, error) {
	for {
		ctx, cancel := context.WithTimeout(s.ctx, requestTimeout)
		ack, err := client.PublishMsg(ctx, m, options...)
		cancel()
		if err == nil || isWrongSequence(err) {
			return ack, err
		}
		s.Log.Warn("a publish failed", "subject", m.Subject, "error", err)
		if !pause(s.ctx, retryPause) {
			return nil, s.ctx.Err()
		}
	}
}

// pull records each delivery at the time of its request, which is the earliest that the broker can have sent it.
// It sends no request while it isn't wanted.
func (s *session) pull(t topic, consumer jetstream.Consumer, name string, wanted func() bool) {
	group := history.Group{Topic: t.name, Name: consumer.CachedInfo().Name}
	for s.ctx.Err() == nil {
		if !wanted() {
			pause(s.ctx, retryPause)
			continue
		}
		asked := s.Recorder.Now()
		var acks sync.WaitGroup
		s.fetch(consumer, func(m jetstream.Msg) {
			d := history.Delivery{Group: group, Consumer: name, Message: identify(m.Data()), At: asked}
			if metadata, err := m.Metadata(); err == nil {
				sequence := originSequence(m.Headers(), metadata.Sequence.Stream)
				d.ID = history.ID{Ledger: generationOf(m.Subject()), Entry: sequence}
				d.Count, d.ConsumerSequence = int(metadata.NumDelivered), metadata.Sequence.Consumer
			}
			s.Recorder.Deliver(d)
			if poisons(t, d.Message) == group.Name {
				_ = m.Nak() // if this is lost, the ack wait does the same
				return
			}
			receipt := s.Recorder.Ack(group, []history.Copy{{Message: d.Message, ID: d.ID}})
			acks.Go(func() {
				ctx, cancel := context.WithTimeout(s.ctx, requestTimeout)
				defer cancel()
				if m.DoubleAck(ctx) == nil { // otherwise it may come again
					receipt()
				}
			})
		})
		acks.Wait()
	}
}

// fetch handles the messages of one pull, and pauses if that fails.
func (s *session) fetch(consumer jetstream.Consumer, handle func(jetstream.Msg)) {
	batch, err := consumer.Fetch(fetchSize, jetstream.FetchMaxWait(fetchWait))
	if err == nil {
		for m := range batch.Messages() {
			handle(m)
		}
		err = batch.Error()
	}
	if err != nil {
		info := consumer.CachedInfo()
		s.Log.Warn("a pull failed", "stream", info.Stream, "consumer", info.Name, "error", err)
		pause(s.ctx, retryPause)
	}
}
