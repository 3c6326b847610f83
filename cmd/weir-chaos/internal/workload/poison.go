package workload

import (
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

// Poison is the name of the workload that makes the nodes rewrite ledgers and unload topics.
const Poison = "poison"

const (
	// Each consumer never acknowledges one in poisonEvery of a publisher's jobs.
	poisonEvery = 40
	// maxDeliver is so high that no fault loses every delivery of an ordinary job. Poison is refused at once.
	maxDeliver = 10
	// A busy stream gets jobBytes a second whatever --rate is, so that it soon has enough dead bytes for a rewrite.
	jobBytes   = 1 << 20
	maxJobSize = 256 << 10
	// A stream's clients are busy and silent in turn. The silence is long enough for the stream to be unloaded.
	busyFor, silentFor = 6 * time.Second, 7 * time.Second
)

func (d drawing) poison() []topic {
	topics := []topic{
		{name: "poison-queue", retention: jetstream.WorkQueuePolicy},
		{name: "poison-interest", retention: jetstream.InterestPolicy},
	}
	for i := range topics {
		t := &topics[i]
		t.stream, t.publishers, t.deduplicated, t.keep = true, 4, true, true
	}
	return topics
}

func (t topic) poisoned() bool { return t.retention != jetstream.LimitsPolicy }

// workers returns the names of a poisoned stream's consumers. A work queue allows only one.
func (t topic) workers() []string {
	if t.retention == jetstream.InterestPolicy {
		return []string{"first", "second"}
	}
	return []string{"worker"}
}

// poisons returns the name of the consumer that never acknowledges a message, or "". Each has poison of its own.
func poisons(t topic, m history.Message) string {
	if nth := m.Number % poisonEvery; t.poisoned() && nth < len(t.workers()) {
		return t.workers()[nth]
	}
	return ""
}

// openPoisoned starts the clients of a work queue or an interest stream.
func (s *session) openPoisoned(t topic, clients []jetstream.JetStream) error {
	// The two streams take turns, so that most faults meet one that is busy and one that is silent.
	started := time.Now()
	if t.retention == jetstream.InterestPolicy {
		started = started.Add(-silentFor)
	}
	busy := func() bool { return time.Since(started)%(busyFor+silentFor) < busyFor }
	wanted := func() bool {
		return busy() || s.producing.Err() != nil || s.Recorder.TopicCaughtUp(t.name, history.Forever) != nil
	}
	for i, name := range t.workers() {
		group := history.Group{Topic: t.name, Name: name}
		s.Recorder.Subscribe(history.Subscription{
			Group: group, Order: history.AnyOrder, Interrupted: true, MaxDeliver: maxDeliver,
		})
		consumer, err := clients[i%len(clients)].CreateOrUpdateConsumer(s.ctx, t.name,
			jetstream.ConsumerConfig{Durable: name, AckWait: ackWait, MaxDeliver: maxDeliver, MaxAckPending: -1})
		if err != nil {
			return err
		}
		go s.pull(t, consumer, name, wanted)
	}
	for i := range t.publishers {
		m := history.Message{Producer: fmt.Sprint(subjects(t, 0), i, sizeMark, int(min(jobBytes/t.rate, maxJobSize)))}
		s.pace(t.rate/float64(t.publishers), func(int) {
			if busy() {
				s.publish(clients[i%len(clients)], t, m)
				m.Number++
			}
		})
	}
	return nil
}
