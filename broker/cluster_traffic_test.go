package broker_test

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/broker/internal/balance"
	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/metadata"
)

// traffic keeps stock producers and consumers busy while a test does things to the cluster, and
// then checks that nothing acknowledged was lost, moved or reordered.
type traffic struct {
	t       *testing.T
	client  pulsar.Client
	streams []*trafficStream
	stop    context.CancelFunc
	senders sync.WaitGroup
	// exactlyOnce makes a message that is stored twice a failure.
	exactlyOnce bool
}

type trafficStream struct {
	topic       string
	sent, acked atomic.Int64
	consumed    atomic.Int64 // all messages below this number have reached the consumer

	mu      sync.Mutex
	ids     map[int]pulsar.MessageID // of receipts, by message number
	longest time.Duration
}

// trafficWindow is how many messages each producer has in flight, so that a fault catches some.
const trafficWindow = 4

// startTraffic uses one topic in each bundle of the default namespace.
func startTraffic(t *testing.T, url string, n *brokertest.Node) *traffic {
	t.Helper()
	return startTrafficOn(t, url, topicPerBundle(n), 100)
}

func topicPerBundle(n *brokertest.Node) (topics []string) {
	for _, bundle := range defaultBundles(n) {
		for i := 0; ; i++ {
			if topic := fmt.Sprint("persistent://public/default/traffic-", i); bundle.Contains(metadata.Hash(topic)) {
				topics = append(topics, topic)
				break
			}
		}
	}
	return topics
}

func startTrafficOn(t *testing.T, url string, topics []string, payloadBytes int) *traffic {
	t.Helper()
	tr := &traffic{t: t, client: brokertest.PulsarClient(t, url)}
	var receivers sync.WaitGroup
	receiving, stopReceiving := context.WithCancel(t.Context())
	sending, stopSending := context.WithCancel(t.Context())
	tr.stop = stopSending
	t.Cleanup(func() { stopReceiving(); receivers.Wait(); tr.senders.Wait() })
	for _, topic := range topics {
		s := &trafficStream{topic: topic, ids: map[int]pulsar.MessageID{}}
		tr.streams = append(tr.streams, s)
		consumer := brokertest.Consumer(t, tr.client, pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "live"})
		// Batches of one: without batching, the client's sends race with its own reconnection.
		producer := brokertest.Producer(t, tr.client,
			pulsar.ProducerOptions{Topic: topic, BatchingMaxMessages: 1, SendTimeout: -1})
		receivers.Go(func() { s.consume(receiving, t, consumer) })
		tr.senders.Go(func() { s.produce(sending, producer, make([]byte, payloadBytes)) })
	}
	tr.progress()
	return tr
}

func (s *trafficStream) produce(ctx context.Context, producer pulsar.Producer, payload []byte) {
	window := make(chan struct{}, trafficWindow)
	pace := time.NewTicker(25 * time.Millisecond)
	defer pace.Stop()
	for number := 0; ; number++ {
		<-pace.C
		select {
		case window <- struct{}{}:
		case <-ctx.Done():
			return
		}
		s.sent.Add(1)
		start := time.Now()
		producer.SendAsync(context.Background(), &pulsar.ProducerMessage{Key: strconv.Itoa(number), Payload: payload},
			func(id pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
				if err == nil { // a failure leaves acked short of sent, which finish reports
					s.mu.Lock()
					s.ids[number], s.longest = id, max(s.longest, time.Since(start))
					s.mu.Unlock()
					s.acked.Add(1)
				}
				<-window
			})
	}
}

func (s *trafficStream) consume(ctx context.Context, t *testing.T, consumer pulsar.Consumer) {
	for {
		message, err := consumer.Receive(ctx)
		if err != nil {
			return
		}
		number, _ := strconv.ParseInt(message.Key(), 10, 64)
		if next := s.consumed.Load(); number > next {
			t.Errorf("the consumer of %s got message %d before message %d", s.topic, number, next)
			return
		}
		s.consumed.CompareAndSwap(number, number+1)
		_ = consumer.Ack(message) // an ack that is lost only means a redelivery
	}
}

// progress waits until every topic has taken and delivered messages that were sent after the call.
func (tr *traffic) progress() {
	tr.t.Helper()
	for _, s := range tr.streams {
		target := s.sent.Load() + trafficWindow
		brokertest.Eventually(tr.t, s.topic+" takes writes", func() bool { return s.acked.Load() >= target })
		brokertest.Eventually(tr.t, s.topic+" delivers", func() bool {
			return s.consumed.Load() >= target || tr.t.Failed()
		})
	}
}

// finish stops the producers once all is acknowledged and delivered, and checks the topics.
func (tr *traffic) finish() {
	tr.t.Helper()
	tr.progress()
	tr.stop()
	tr.senders.Wait()
	var longest time.Duration
	for _, s := range tr.streams {
		brokertest.Eventually(tr.t, "all messages of "+s.topic+" are acknowledged and delivered", func() bool {
			return s.acked.Load() == s.sent.Load() && s.consumed.Load() == s.sent.Load()
		})
		longest = max(longest, s.longest)
	}
	tr.t.Logf("the longest wait for a receipt was %v", longest.Round(time.Millisecond))
	tr.verify(tr.client)
}

// verify reads each topic from its start. Without deduplication a resend may be stored again.
func (tr *traffic) verify(client pulsar.Client) {
	t := tr.t
	t.Helper()
	ctx := brokertest.Context(t)
	for _, s := range tr.streams {
		reader, err := client.CreateReader(pulsar.ReaderOptions{
			Topic: s.topic, StartMessageID: pulsar.EarliestMessageID(),
		})
		if err != nil {
			t.Fatalf("read %s: %v", s.topic, err)
		}
		stored := map[int64]int{} // message numbers by entry
		for next := 0; next < len(s.ids) || reader.HasNext(); {
			message, err := reader.Next(ctx)
			if err != nil {
				t.Fatalf("read message %d of %d from %s: %v", next, len(s.ids), s.topic, err)
			}
			number, _ := strconv.Atoi(message.Key())
			if number > next || number < next && tr.exactlyOnce {
				t.Fatalf("%s holds message %d where %d belongs", s.topic, number, next)
			}
			stored[message.ID().EntryID()], next = number, max(next, number+1)
		}
		reader.Close()
		for number, id := range s.ids {
			// The receipt of a duplicate names no entry.
			if got, ok := stored[id.EntryID()]; (!ok || got != number) && (id.EntryID() >= 0 || !tr.exactlyOnce) {
				t.Fatalf("message %d of %s was acknowledged as %v, which holds %d (found: %v)",
					number, s.topic, id, got, ok)
			}
		}
	}
}

// tuned changes the balancer's settings. It hides the CPU load, because all nodes of a test share one process. It
// also makes the silence timeout long, so that a busy machine doesn't look like a dead node: a node then counts
// as failed only when its connections are reset.
func tuned(change func(*balance.Config)) brokertest.Option {
	return func(n *brokertest.Node) {
		n.Hooks.Balance = func(c *balance.Config) {
			c.Tuning.CPU, c.Tuning.Silence = func() float64 { return 0 }, 2*brokertest.Timeout
			change(c)
		}
	}
}

// steady keeps bundles where the test puts them.
var steady = tuned(func(c *balance.Config) { c.Tuning.NoShedding = true })

// detectsSilence is like steady, but a silent node counts as failed, as it does by default.
var detectsSilence = tuned(func(c *balance.Config) { c.Tuning.NoShedding, c.Tuning.Silence = true, 0 })

func replicated(ensemble, writeQuorum, ackQuorum int) brokertest.Option {
	return func(n *brokertest.Node) {
		n.Config.Replication = metadata.Replication{Ensemble: ensemble, WriteQuorum: writeQuorum, AckQuorum: ackQuorum}
	}
}

func succeeds(t *testing.T, what string, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%s: %v", what, err)
	}
}

func defaultBundles(n *brokertest.Node) []metadata.Bundle {
	return n.Group.State().Namespace(metadata.DefaultNamespace).Bundles
}

func bundlesOwnedBy(owner, asked *brokertest.Node) int {
	return len(slices.DeleteFunc(slices.Clone(defaultBundles(asked)), func(b metadata.Bundle) bool {
		return b.Owner != owner.Config.NodeID
	}))
}

// giveBundle moves the default namespace's bundle of that index to a node.
func giveBundle(t *testing.T, n *brokertest.Node, index int) {
	t.Helper()
	var err error
	brokertest.Eventually(t, "a bundle has moved to "+n.Config.NodeID, func() bool {
		// A move is refused while another is under way, or until the owner has seen the node return.
		err = n.Balancer.Unload(brokertest.Context(t), metadata.DefaultNamespace,
			defaultBundles(n)[index].Lower, n.Config.NodeID)
		return !metadata.Rejected(err, metadata.Conflict)
	})
	succeeds(t, "unload", err)
}

func raftLeader(t *testing.T, cluster brokertest.Cluster) *brokertest.Node {
	t.Helper()
	var i int
	brokertest.Eventually(t, "there is a leader", func() bool {
		i = slices.IndexFunc(cluster, func(n *brokertest.Node) bool { return n.Group.IsLeader() })
		return i >= 0
	})
	return cluster[i]
}

func otherNodes(cluster brokertest.Cluster, n *brokertest.Node) brokertest.Cluster {
	return slices.DeleteFunc(slices.Clone(cluster), func(other *brokertest.Node) bool { return other == n })
}

func allLedgers(n *brokertest.Node) (ledgers []metadata.Ledger) {
	for _, topic := range n.Group.State().Topics("") {
		ledgers = slices.Concat(ledgers, topic.Messages.Ledgers, topic.State.Ledgers)
	}
	return ledgers
}

// waitForCopies waits until every ledger has that many checked copies, on members' stores only.
func waitForCopies(t *testing.T, n *brokertest.Node, copies int) {
	t.Helper()
	succeeds(t, "sync", n.Group.Sync(brokertest.Context(t)))
	brokertest.Eventually(t, fmt.Sprintf("every ledger has %d copies", copies), func() bool {
		gone := func(store string) bool {
			return !slices.ContainsFunc(n.Group.State().Nodes(), func(node *metadata.Node) bool {
				return node.Store == store
			})
		}
		return !slices.ContainsFunc(allLedgers(n), func(l metadata.Ledger) bool {
			return l.WriteQuorum != copies || l.Suspect || l.Unchecked > 0 || slices.ContainsFunc(l.Stores, gone)
		})
	})
}
