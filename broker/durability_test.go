package broker_test

import (
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/broker/internal/vfs/memfs"
)

const durableTopic = "persistent://public/default/durable"

// onDisk puts the node's store on whatever disk the pointer names at each start.
func onDisk(disk **memfs.FS) brokertest.Option {
	return func(n *brokertest.Node) { n.Hooks.Store = func(c *store.Config) { c.FS = *disk } }
}

func cutPower(n *brokertest.Node, disk **memfs.FS) {
	*disk = (*disk).PowerCut()
	n.Restart()
}

func durableStats(t *testing.T, n *brokertest.Node) topic.Stats {
	t.Helper()
	loaded := must(n.Topics.Open(brokertest.Context(t), durableTopic, false))
	return loaded.Stats()
}

func TestReceiptsSurvivePowerCuts(t *testing.T) {
	disk := memfs.New(1)
	n := brokertest.Start(t, onDisk(&disk))
	const rounds, each = 4, 500
	for round := range rounds {
		client := brokertest.PulsarClient(t, n.PulsarURL())
		producer := brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: durableTopic, BatchingMaxMessages: 7})
		brokertest.Publish(t, producer, round*each, (round+1)*each)
		cutPower(n, &disk)
		client.Close()
	}
	client := brokertest.PulsarClient(t, n.PulsarURL())
	consumer := brokertest.Consumer(t, client, pulsar.ConsumerOptions{Topic: durableTopic, SubscriptionName: "s"})
	brokertest.Expect(t, consumer, 0, rounds*each)
	if end := durableStats(t, n).End; end != rounds*each {
		t.Errorf("the topic ends at %d, want %d", end, rounds*each)
	}
}

func TestAcksWithReceiptsSurviveAPowerCutWithAllTheirHoles(t *testing.T) {
	brokertest.Slow(t, "it sends thousands of messages")
	disk := memfs.New(2)
	n := brokertest.Start(t, onDisk(&disk))
	client := brokertest.PulsarClient(t, n.PulsarURL())
	const count = 60_000
	brokertest.Publish(t, brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: durableTopic}), 0, count)
	options := pulsar.ConsumerOptions{
		Topic: durableTopic, SubscriptionName: "s", AckWithResponse: true, EnableBatchIndexAcknowledgment: true,
	}
	consumer := brokertest.Consumer(t, client, options)
	var even []pulsar.MessageID
	for i, message := range brokertest.Expect(t, consumer, 0, count) {
		if i%2 == 0 {
			even = append(even, message.ID())
		}
	}
	if err := consumer.AckIDList(even); err != nil {
		t.Fatal(err)
	}
	cutPower(n, &disk)
	client.Close()

	consumer = brokertest.Consumer(t, brokertest.PulsarClient(t, n.PulsarURL()), options)
	ctx := brokertest.Context(t)
	for i := 1; i < count; i += 2 {
		if message, err := consumer.Receive(ctx); err != nil || string(message.Payload()) != brokertest.Payload(i) {
			t.Fatalf("got %v, %v; want message %d", message, err, i)
		}
	}
}

func TestStateLogStaysShortAndLosesNothingOverManyRestarts(t *testing.T) {
	brokertest.Slow(t, "it restarts nodes many times")
	n := brokertest.Start(t)
	const restarts = 8
	for i := range restarts {
		loaded, err := n.Topics.Open(brokertest.Context(t), durableTopic, true)
		if err == nil {
			err = loaded.CreateSubscription(brokertest.Context(t), fmt.Sprint("s", i),
				topic.Position{ID: topic.Earliest}, nil)
		}
		if err != nil {
			t.Fatal(err)
		}
		n.Restart()
	}
	durableStats(t, n)
	brokertest.Eventually(t, "the state log is trimmed to its last snapshot", func() bool {
		return len(n.Group.State().Topic(durableTopic).State.Ledgers) < restarts-2
	})
	n.Restart()
	if got := len(durableStats(t, n).Subscriptions); got != restarts {
		t.Errorf("%d subscriptions are left of %d", got, restarts)
	}
}

func TestFailedSyncStopsTheNodeWithoutAReceipt(t *testing.T) {
	disk := memfs.New(3)
	n := brokertest.Start(t, onDisk(&disk))
	client := brokertest.PulsarClient(t, n.PulsarURL())
	producer := brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: durableTopic, SendTimeout: -1})
	brokertest.Publish(t, producer, 0, 1)

	disk.FailNextSync(syscall.EIO)
	var acknowledged atomic.Bool
	producer.SendAsync(t.Context(), &pulsar.ProducerMessage{Payload: []byte("unsynced")},
		func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) { acknowledged.Store(err == nil) })
	brokertest.Eventually(t, "the node has failed", func() bool { return n.Err() != nil })
	n.Kill()
	if !errors.Is(n.Err(), syscall.EIO) {
		t.Errorf("the node failed with %v", n.Err())
	}
	if acknowledged.Load() {
		t.Error("a message was acknowledged though its sync failed")
	}

	cutPower(n, &disk)
	brokertest.Eventually(t, "the client's second try has a receipt", acknowledged.Load)
}

// The producer and the consumer share one connection, so this also shows that a producer that
// waits doesn't hold up the acks that would free the disk.
func TestFullDiskHoldsPublishesUntilAcksFreeIt(t *testing.T) {
	brokertest.Slow(t, "it moves tens of megabytes")
	disk := memfs.New(4)
	disk.SetCapacity(48 << 20)
	n := brokertest.Start(t, onDisk(&disk), func(n *brokertest.Node) { n.Config.MemoryLimit = 16 << 20 })
	client := brokertest.PulsarClient(t, n.PulsarURL())
	producer := brokertest.Producer(t, client,
		pulsar.ProducerOptions{Topic: durableTopic, SendTimeout: -1, MaxPendingMessages: 20})

	const count = 600
	padding := strings.Repeat(".", 100<<10)
	var receipts atomic.Int64
	go func() {
		for i := range count {
			producer.SendAsync(t.Context(), &pulsar.ProducerMessage{Payload: []byte(brokertest.Payload(i) + padding)},
				func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
					if err == nil {
						receipts.Add(1)
					}
				})
		}
	}()
	brokertest.Eventually(t, "the producer is held", func() bool {
		stats := durableStats(t, n)
		return stats.Blocked != nil && len(stats.Producers) == 0
	})
	if receipts.Load() == count {
		t.Fatal("everything fitted on the disk")
	}

	consumer := brokertest.Consumer(t, client, pulsar.ConsumerOptions{Topic: durableTopic, SubscriptionName: "s"})
	ctx := brokertest.Context(t)
	for i := range count {
		message, err := consumer.Receive(ctx)
		if err != nil {
			t.Fatalf("receive message %d: %v", i, err)
		}
		if got := strings.TrimRight(string(message.Payload()), "."); got != brokertest.Payload(i) {
			t.Fatalf("received %q, want message %d", got, i)
		}
		if err := consumer.Ack(message); err != nil {
			t.Fatal(err)
		}
	}
	brokertest.Eventually(t, "every publish has its receipt", func() bool { return receipts.Load() == count })
	if n.Logs.FilterMessageSnippet("disk is low: dropping").Len() == 0 {
		t.Error("messages went early with no line in the log")
	}
}

func TestMemoryIsGivenBackOnceClientsAreGone(t *testing.T) {
	brokertest.Slow(t, "it sends thousands of messages")
	n := brokertest.Start(t, func(n *brokertest.Node) { n.Config.MemoryLimit = 16 << 20 })
	client := brokertest.PulsarClient(t, n.PulsarURL())
	for _, name := range []string{durableTopic, "non-persistent://public/default/volatile"} {
		consumer := brokertest.Consumer(t, client, pulsar.ConsumerOptions{Topic: name, SubscriptionName: "s"})
		producer := brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: name})
		// Larger than the whole share for publishes, and than the one for reads.
		must(producer.Send(brokertest.Context(t), &pulsar.ProducerMessage{Payload: make([]byte, 4<<20)}))
		if message, err := consumer.Receive(brokertest.Context(t)); err != nil || len(message.Payload()) != 4<<20 {
			t.Fatalf("%s gave %v", name, err)
		}
		brokertest.Publish(t, producer, 0, 20_000)
	}
	client.Close()
	brokertest.Eventually(t, "every share is empty", func() bool {
		m := n.Memory
		return m.Publishes.Used()+m.State.Used()+m.Reads.Used()+m.Stalled.Used()+m.Volatile.Used() == 0
	})
}

func TestFirstPublishToANewClusterHasTwoCopies(t *testing.T) {
	cluster := brokertest.NewCluster(t, 3)
	for _, n := range cluster {
		n.Launch()
	}
	var first *brokertest.Node
	select {
	case <-cluster[0].Group.Registered():
		first = cluster[0]
	case <-cluster[1].Group.Registered():
		first = cluster[1]
	case <-cluster[2].Group.Registered():
		first = cluster[2]
	}
	if known := len(first.Group.State().Nodes()); known < 2 {
		t.Errorf("the first node serves while it knows of %d members", known)
	}
	client := brokertest.PulsarClient(t, first.PulsarURL())
	brokertest.Publish(t, brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: durableTopic}), 0, 1)
	if err := first.Group.Sync(brokertest.Context(t)); err != nil {
		t.Fatal(err)
	}
	if ledger := first.Group.State().Topic(durableTopic).Messages.Ledgers[0]; ledger.AckQuorum != 2 {
		t.Errorf("the first ledger is %+v", ledger)
	}
}
