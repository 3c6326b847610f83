package delay_test

import (
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/budget"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/registry"
	"github.com/weir/weir/broker/internal/topic"
)

const (
	topicName = naming.Topic("persistent://public/default/delayed")
	day       = 24 * time.Hour
)

// fixture is a node whose clock stands still until a test sets it, with one topic and a stock client.
type fixture struct {
	*brokertest.Node
	t         *testing.T
	client    pulsar.Client
	consumers []pulsar.Consumer
	start     time.Time
	elapsed   atomic.Int64
	// times has the delivery time of each message.
	times []time.Time
}

// start gives the indexes a share of some bytes, or the usual one if that is 0.
func start(t *testing.T, share int64) *fixture {
	t.Parallel()
	f := &fixture{t: t, start: time.Now().Truncate(time.Second)}
	f.Node = brokertest.Start(t, func(n *brokertest.Node) {
		n.Config.MemoryLimit, n.Hooks.WallClock = 128<<20, f.now
		if share > 0 {
			n.Hooks.Registry = func(c *registry.Config) { c.Env.Memory.Delays = budget.NewShare(share) }
		}
	})
	f.client = brokertest.PulsarClient(t, f.PulsarURL())
	return f
}

func (f *fixture) now() time.Time { return f.start.Add(time.Duration(f.elapsed.Load())) }

func (f *fixture) must(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f *fixture) topic() *topic.Topic {
	t, err := f.Topics.Open(brokertest.Context(f.t), topicName, true)
	f.must(err)
	return t
}

// setClock spares the subscriptions the wait until they notice.
func (f *fixture) setClock(elapsed time.Duration) {
	f.elapsed.Store(int64(elapsed))
	l := f.topic().Lock()
	defer l.Unlock()
	for s := range l.Subscriptions.All {
		s.Wake()
	}
}

func (f *fixture) entriesRead() int { return int(f.topic().Env().Counters.Read.Count.Load()) }

func (f *fixture) subscribe(subscriptions int, kind pulsar.SubscriptionType) {
	f.consumers = nil
	for i := range subscriptions {
		f.consumers = append(f.consumers, brokertest.Consumer(f.t, f.client, pulsar.ConsumerOptions{
			Topic: string(topicName), SubscriptionName: strconv.Itoa(i), Type: kind,
		}))
	}
}

func (f *fixture) closeConsumers() {
	for _, c := range f.consumers {
		c.Close()
	}
}

// crash restarts the node, with a new client that has no consumers.
func (f *fixture) crash() {
	f.closeConsumers()
	f.client.Close()
	f.Restart()
	f.client = brokertest.PulsarClient(f.t, f.PulsarURL())
}

// publish sends messages of one key, each due some time after the start.
func (f *fixture) publish(count int, due func(i int) time.Duration) {
	producer := brokertest.Producer(f.t, f.client, pulsar.ProducerOptions{Topic: string(topicName)})
	defer producer.Close()
	var sent sync.WaitGroup
	for i := range count {
		at := f.start.Add(due(i))
		m := &pulsar.ProducerMessage{Key: "k", Payload: []byte(strconv.Itoa(len(f.times))), DeliverAt: at}
		f.times = append(f.times, at)
		sent.Add(1)
		producer.SendAsync(f.t.Context(), m, func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
			if err != nil {
				f.t.Error(err)
			}
			sent.Done()
		})
	}
	sent.Wait()
}

func after(d time.Duration) func(int) time.Duration { return func(int) time.Duration { return d } }

// expectDue has each consumer receive, in order, just the messages that have come due since some time.
func (f *fixture) expectDue(since time.Duration, ack bool) {
	f.t.Helper()
	ctx := brokertest.Context(f.t)
	for _, c := range f.consumers {
		for i, at := range f.times {
			if !at.After(f.start.Add(since)) || at.After(f.now()) {
				continue
			}
			m, err := c.Receive(ctx)
			f.must(err)
			if string(m.Payload()) != strconv.Itoa(i) {
				f.t.Fatalf("subscription %s got message %s, want %d", c.Subscription(), m.Payload(), i)
			}
			if ack {
				f.must(c.Ack(m))
			}
		}
	}
}

func (f *fixture) awaitEach(what string, condition func(topic.SubscriptionStats) bool) {
	f.t.Helper()
	brokertest.Eventually(f.t, "every subscription "+what, func() bool {
		for _, s := range f.topic().Stats().Subscriptions {
			if !condition(s) {
				return false
			}
		}
		return true
	})
}

func (f *fixture) awaitDelayed(count int) {
	f.t.Helper()
	f.awaitEach("has passed the delayed messages", func(s topic.SubscriptionStats) bool { return s.Delayed == count })
}

func (f *fixture) awaitNoMemory() {
	f.t.Helper()
	brokertest.Eventually(f.t, "the index is gone", func() bool { return f.Memory.Delays.Used() == 0 })
}

func TestOneScanServesAllSubscriptions(t *testing.T) {
	const waiting, soon, subscriptions = 10_000, 100, 20
	f := start(t, 0)
	f.subscribe(subscriptions, pulsar.Shared)
	f.publish(waiting, func(i int) time.Duration { return day + time.Duration(i)*time.Millisecond })
	f.publish(soon, after(5*time.Second))
	f.awaitDelayed(waiting + soon)
	if read := f.entriesRead(); read > 2*waiting {
		t.Errorf("%d entries were read while they were published", read)
	}

	f.crash()
	f.subscribe(subscriptions, pulsar.Shared)
	f.awaitDelayed(waiting + soon)
	f.setClock(5 * time.Second)
	f.expectDue(0, true)
	if read := f.entriesRead(); read > waiting*11/10+soon*subscriptions {
		t.Errorf("%d entries were read after the crash", read)
	}
	if used := f.Memory.Delays.Used(); used < 8*waiting || used > 16*waiting {
		t.Errorf("the index takes %d bytes", used)
	}
	f.closeConsumers()
	f.topic().Unload(brokertest.Context(t))
	f.awaitNoMemory()
}

func TestATopicWithoutDelaysHasNoIndex(t *testing.T) {
	f := start(t, 0)
	f.subscribe(2, pulsar.Shared)
	brokertest.Publish(t, brokertest.Producer(t, f.client, pulsar.ProducerOptions{
		Topic: string(topicName), DisableBatching: true,
	}), 0, 100)
	for _, c := range f.consumers {
		brokertest.Expect(t, c, 0, 100)
	}
	if used, read := f.Memory.Delays.Used(), f.entriesRead(); used != 0 || read != 200 {
		t.Errorf("the index takes %d bytes, and %d entries were read", used, read)
	}
}

// scattered spreads messages over 100 s, in no order.
func scattered(i int) time.Duration { return day + time.Duration(1+i*7919%100_000)*time.Millisecond }

// The share has room for a third of the timers. The clock jumps past each horizon, so no refill is in time.
func TestAFullIndexKeepsTimesAndOrder(t *testing.T) {
	const waiting, subscriptions, steps, share = 3000, 8, 5, 12 << 10
	f := start(t, share)
	f.subscribe(subscriptions, pulsar.KeyShared)
	f.publish(waiting, scattered)
	f.awaitDelayed(waiting)
	for step := range time.Duration(steps) {
		if used := f.Memory.Delays.Used(); used > share+8<<10 {
			t.Errorf("the index takes %d bytes", used)
		}
		f.setClock(day + (step+1)*100*time.Second/steps)
		f.expectDue(day+step*100*time.Second/steps, true)
	}
	f.awaitNoMemory()
}

func TestTimersAreRefilledBeforeTheyRunOut(t *testing.T) {
	const waiting, step = 2000, 2 * time.Second
	f := start(t, 12<<10)
	f.subscribe(2, pulsar.Shared)
	f.publish(waiting, scattered)
	f.awaitDelayed(waiting)
	for since := day; since < day+100*time.Second; since += step {
		f.topic().Tick(topic.TickInterval, false)
		f.topic().Maintain(false)
		f.setClock(since + step)
		f.expectDue(since, true)
	}
	for _, s := range f.topic().Stats().Subscriptions {
		if s.EntriesRead > waiting*3/2 {
			t.Errorf("subscription %s has read %d entries", s.Name, s.EntriesRead)
		}
	}
}

func TestSeeksAcksAndRedeliveries(t *testing.T) {
	f := start(t, 0)
	f.subscribe(2, pulsar.Shared)
	f.publish(30, func(i int) time.Duration { return time.Duration(1+i%3) * time.Hour })
	f.awaitDelayed(30)
	f.setClock(time.Hour)
	f.expectDue(0, true)

	// A seek brings back what is due, and only that.
	f.awaitEach("has its acks", func(s topic.SubscriptionStats) bool { return s.Backlog == 20 })
	for _, c := range f.consumers {
		f.must(f.topic().Seek(brokertest.Context(t), c.Subscription(), topic.Position{ID: topic.Earliest}))
	}
	f.expectDue(0, true)
	f.awaitDelayed(20)

	// What a consumer leaves unacknowledged comes again.
	f.setClock(2 * time.Hour)
	f.expectDue(time.Hour, false)
	f.closeConsumers()
	f.subscribe(2, pulsar.Shared)
	f.expectDue(time.Hour, true)

	// One subscription acknowledges a message that it has never read. The other still gets it.
	id := f.topic().ID(2)
	f.consumers[0].Close()
	acker := brokertest.Consumer(t, f.client, pulsar.ConsumerOptions{
		Topic: string(topicName), SubscriptionName: "0", Type: pulsar.Shared, AckWithResponse: true,
	})
	f.must(acker.AckID(pulsar.NewMessageID(id.Ledger, id.Entry, -1, 0)))
	f.setClock(3 * time.Hour)
	f.consumers = f.consumers[1:]
	f.expectDue(2*time.Hour, true)
	f.consumers, f.times[2] = []pulsar.Consumer{acker}, time.Time{}
	f.expectDue(2*time.Hour, true)
	f.awaitNoMemory()
}

func TestRemovedMessagesLeaveTheIndexAndNeverCome(t *testing.T) {
	f := start(t, 0)
	f.subscribe(2, pulsar.Shared)
	remove := func(from, to int64) {
		f.must(f.topic().Update(brokertest.Context(t), func(l *topic.Locked) error {
			l.Remove(from, to)
			return nil
		}))
		clear(f.times[from:to])
	}
	f.publish(30, after(time.Hour))
	f.awaitDelayed(30)
	remove(0, 3)
	remove(10, 20)
	remove(28, 30)
	f.setClock(time.Hour)
	f.expectDue(0, true)

	f.publish(30, after(day))
	f.awaitDelayed(30)
	remove(30, 60)
	f.awaitNoMemory()
}

func TestDelayedChunksArriveWholeAfterACrash(t *testing.T) {
	const messages = 20
	f := start(t, 1)
	f.subscribe(2, pulsar.Shared)
	producer := brokertest.Producer(t, f.client, pulsar.ProducerOptions{
		Topic: string(topicName), DisableBatching: true, EnableChunking: true, ChunkMaxMessageSize: 100,
	})
	payload := func(i int) string { return strings.Repeat(brokertest.Payload(i), 100) }
	for i := range messages {
		_, err := producer.Send(t.Context(), &pulsar.ProducerMessage{
			Payload: []byte(payload(i)), DeliverAt: f.start.Add(time.Duration(messages-i) * time.Hour),
		})
		f.must(err)
	}
	_, chunks := f.topic().View().Bounds()
	f.crash()
	f.subscribe(2, pulsar.Shared)
	f.awaitDelayed(int(chunks))
	for i := messages - 1; i >= 0; i-- {
		f.setClock(time.Duration(messages-i) * time.Hour)
		for _, c := range f.consumers {
			m, err := c.Receive(brokertest.Context(t))
			f.must(err)
			if string(m.Payload()) != payload(i) {
				t.Fatalf("got %.20q..., want message %d", m.Payload(), i)
			}
		}
	}
}
