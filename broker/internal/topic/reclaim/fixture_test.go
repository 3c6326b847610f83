package reclaim_test

import (
	"bytes"
	"fmt"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/broker/internal/topic/reclaim"
	"github.com/weir/weir/metadata"
)

const (
	kiB, miB = 1 << 10, 1 << 20
	// slack is small, so that the tests need little data.
	slack = 128 * kiB
)

// testNode is a node that reclaims at a small scale.
type testNode struct {
	*brokertest.Node
	t *testing.T
}

func smallScale(n *brokertest.Node) {
	n.Hooks.Reclaim = func(c *reclaim.Config) { c.Slack, c.Patience = slack, 2*time.Second }
}

func start(t *testing.T, options ...brokertest.Option) testNode {
	t.Parallel()
	return testNode{brokertest.Start(t, append([]brokertest.Option{smallScale}, options...)...), t}
}

// got fails the test with a panic, whose trace shows the call.
func got[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func (s testNode) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

func (s testNode) open(name string) *topic.Topic {
	return got(s.Topics.Open(brokertest.Context(s.t), got(naming.ParseTopic(name)), true))
}

func (s testNode) record(name string) *metadata.Topic {
	return s.Group.State().Topic(string(got(naming.ParseTopic(name))))
}

func (s testNode) setPolicies(name string, p metadata.Policies) {
	update := metadata.UpdatePolicies{Target: string(s.open(name).Name()), Set: p}
	s.must(s.Group.Propose(brokertest.Context(s.t), update))
}

func (s testNode) ledgers(name string) ledger.List { return s.open(name).Stored().Ledgers() }

// waitForAtMost waits until a topic's messages take at most twice the live bytes, plus the slack.
func (s testNode) waitForAtMost(name string, live int64) {
	s.t.Helper()
	brokertest.Eventually(s.t, fmt.Sprint(name, " takes at most twice ", live, " bytes"), func() bool {
		return s.ledgers(name).BytesFrom(0) <= 2*live+slack
	})
}

func (s testNode) jetStream() jetstream.JetStream {
	conn := got(nats.Connect(s.NATSURL(), nats.Timeout(brokertest.Timeout), nats.NoReconnect()))
	s.t.Cleanup(conn.Close)
	return got(jetstream.New(conn))
}

// payload is message number i, padded to a size.
func payload(i, size int) []byte {
	text := []byte(brokertest.Payload(i))
	return append(text, bytes.Repeat([]byte{' '}, max(size-len(text), 0))...)
}

// publish sends the messages numbered [from, to) without waiting for each, so that they share entries.
func (s testNode) publish(js jetstream.JetStream, subject string, from, to int, size func(i int) int) {
	var futures []jetstream.PubAckFuture
	for i := from; i < to; i++ {
		future := got(js.PublishAsync(subject, payload(i, size(i)), jetstream.WithStallWait(brokertest.Timeout)))
		futures = append(futures, future)
	}
	for _, future := range futures {
		select {
		case <-future.Ok():
		case err := <-future.Err():
			s.t.Fatal(err)
		}
	}
}

func ofSize(size int) func(int) int { return func(int) int { return size } }

// work takes count jobs from a work queue, acknowledges all but those that fail, and deletes its consumer.
func (s testNode) work(stream jetstream.Stream, count int, fails func(i int) bool) {
	ctx := brokertest.Context(s.t)
	consumer := got(stream.CreateConsumer(ctx, jetstream.ConsumerConfig{
		Durable: "worker", MaxDeliver: 1, MaxAckPending: -1,
	}))
	jobs := got(consumer.Messages())
	defer jobs.Stop()
	left := uint64(0)
	for range count {
		job := got(jobs.Next(jetstream.NextContext(ctx)))
		if fails(int(got(job.Metadata()).Sequence.Stream) - 1) {
			left++
		} else {
			s.must(job.Ack())
		}
	}
	brokertest.Eventually(s.t, "the acks have arrived", func() bool { return got(stream.Info(ctx)).State.Msgs == left })
	s.must(stream.DeleteConsumer(ctx, "worker"))
}

// expectStream fails unless a new consumer gets just the messages with these numbers, each whole.
func (s testNode) expectStream(name string, numbers []int, size func(i int) int) {
	s.t.Helper()
	ctx := brokertest.Context(s.t)
	stream := got(s.jetStream().Stream(ctx, name))
	if count := got(stream.Info(ctx)).State.Msgs; count != uint64(len(numbers)) {
		s.t.Fatalf("stream %s has %d messages, want %d", name, count, len(numbers))
	}
	consumer := got(stream.CreateConsumer(ctx, jetstream.ConsumerConfig{Durable: "check", MaxAckPending: -1}))
	messages := got(consumer.Messages())
	defer messages.Stop()
	for _, i := range numbers {
		m := got(messages.Next(jetstream.NextContext(ctx)))
		sequence := got(m.Metadata()).Sequence.Stream
		if sequence != uint64(i+1) || !bytes.Equal(m.Data(), payload(i, size(i))) {
			s.t.Fatalf("got %.20q at sequence %d, want message %d", m.Data(), sequence, i)
		}
	}
	s.must(stream.DeleteConsumer(ctx, "check"))
}

func numbers(from, to, step int) (all []int) {
	for i := from; i < to; i += step {
		all = append(all, i)
	}
	return all
}
