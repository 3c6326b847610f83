package admin_test

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/broker/internal/vfs"
)

type explanation struct {
	Topic, Subscription, Reason, Explanation, OldestTime string
	Backlog, OldestSequence                              int64
}

func explainPath(name string) string {
	return "/weir/v1/topics/persistent/public/default/" + name + "/explain"
}

// explains waits until subscription s of topic t is behind for the reason, in those words.
func (r *fixture) explains(reason, words string) explanation {
	r.t.Helper()
	var got []explanation
	defer func() { r.t.Logf("explained: %+v", got) }()
	r.eventually(fmt.Sprintf("the reason is %q, with %q", reason, words), func() bool {
		got = nil
		r.get(explainPath("t")+"?subscription=s", &got)
		return len(got) == 1 && got[0].Reason == reason && strings.Contains(got[0].Explanation, words)
	})
	return got[0]
}

func (r *fixture) consume(name string, kind pulsar.SubscriptionType, queue int) pulsar.Consumer {
	return brokertest.Consumer(r.t, r.client, pulsar.ConsumerOptions{
		Topic: "t", SubscriptionName: "s", Name: name, Type: kind, ReceiverQueueSize: queue,
	})
}

func TestExplainNoConsumer(t *testing.T) {
	r := start(t)
	r.subscribe("t", "s")
	r.explains("", "not behind")
	r.publish("t", 0, 2)
	between := time.Now().Truncate(time.Millisecond)
	r.publish("t", 2, 5)
	r.call("POST", topics+"t/subscription/s/skip/2", "")
	got := r.explains("no consumer", "It is 3 messages behind because no consumer is connected.")
	if at := must(time.Parse(time.RFC3339, got.OldestTime)); got.Backlog != 3 || got.OldestSequence != 2 ||
		at.Before(between) {
		t.Errorf("got %+v, want message 2, from %s or later", got, between)
	}
	brokertest.Expect(t, r.consume("c", pulsar.Exclusive, 100), 2, 5)
	r.explains("", "have yet to acknowledge")
	r.refuses("GET", explainPath("t")+"?subscription=none", "", 404, `no subscription "none"`)
	r.refuses("GET", explainPath("none"), "", 404, "does not exist")
}

func TestExplainNoPermits(t *testing.T) {
	r := start(t)
	r.publish("t", 0, 20)
	r.consume("a", pulsar.Failover, 1)
	r.consume("standby", pulsar.Failover, 100)
	if got := r.explains("no permits", `consumer "a" at 127.0.0.1:`); strings.Contains(got.Explanation, "more") {
		t.Errorf("the standby is blamed too: %s", got.Explanation)
	}
}

func TestExplainUnacknowledgedCap(t *testing.T) {
	r := start(t)
	brokertest.Publish(t,
		brokertest.Producer(t, r.client, pulsar.ProducerOptions{Topic: "t", MaxPendingMessages: 60_000}), 0, 55_000)
	r.consume("hoarder", pulsar.Shared, 60_000)
	r.explains("unacknowledged cap", `consumer "hoarder"`)
}

func TestExplainKeyHeld(t *testing.T) {
	r := start(t)
	producer := r.producer("t")
	publishKeys := func() {
		for i := range 40 {
			must(producer.Send(brokertest.Context(t), &pulsar.ProducerMessage{
				Key: fmt.Sprint("key ", i), Payload: []byte(brokertest.Payload(i)),
			}))
		}
	}
	first := r.consume("first", pulsar.KeyShared, 1000)
	publishKeys()
	brokertest.Expect(t, first, 0, 40)
	r.consume("second", pulsar.KeyShared, 1000)
	publishKeys()
	r.explains("key held by another consumer", "former consumer")
}

func TestExplainDelayedMessages(t *testing.T) {
	r := start(t)
	r.consume("c", pulsar.Shared, 100)
	must(r.producer("t").Send(brokertest.Context(t), &pulsar.ProducerMessage{DeliverAfter: time.Hour}))
	r.explains("delayed messages", "1 message behind because delayed messages")
}

func TestExplainRateLimit(t *testing.T) {
	r := start(t)
	r.call("POST", defaultNamespace+"/subscriptionDispatchRate",
		`{"dispatchThrottlingRateInMsg":1,"ratePeriodInSecond":3600}`)
	r.publish("t", 0, 10)
	r.consume("c", pulsar.Exclusive, 100)
	r.explains("rate limit", "rate limit")
}

func TestExplainJetStreamConsumer(t *testing.T) {
	r, ctx := start(t), brokertest.Context(t)
	client := must(nats.Connect(r.NATSURL()))
	defer client.Close()
	js := must(jetstream.New(client))
	stream := must(js.CreateStream(ctx, jetstream.StreamConfig{Name: "t"}))
	consumer := must(stream.CreateConsumer(ctx,
		jetstream.ConsumerConfig{Durable: "s", MaxAckPending: 2, AckWait: time.Hour}))
	for range 5 {
		must(js.Publish(ctx, "t", nil))
	}
	r.explains("no consumer", "no JetStream client is pulling")
	must(consumer.Fetch(5, jetstream.FetchMaxWait(brokertest.Timeout)))
	r.explains("unacknowledged cap", "max_ack_pending, with 2 messages")
}

// slowDisk is the real disk, whose reads wait while the lock is held.
type slowDisk struct {
	vfs.OS
	stuck sync.RWMutex
}

type slowFile struct {
	vfs.File
	disk *slowDisk
}

func (d *slowDisk) Open(path string) (vfs.File, error) {
	file, err := d.OS.Open(path)
	return slowFile{file, d}, err
}

func (f slowFile) ReadAt(p []byte, offset int64) (int, error) {
	f.disk.stuck.RLock()
	defer f.disk.stuck.RUnlock()
	return f.File.ReadAt(p, offset)
}

func TestExplainSlowStorage(t *testing.T) {
	brokertest.Slow(t, "waits for a slow read")
	disk := &slowDisk{}
	r := start(t, func(n *brokertest.Node) {
		n.Hooks.Store = func(c *store.Config) { c.FS, c.WriteCacheBytes = disk, 256<<10 }
	})
	producer := r.producer("t")
	for range 16 { // enough to push the first out of the write cache
		must(producer.Send(brokertest.Context(t), &pulsar.ProducerMessage{Payload: make([]byte, 64<<10)}))
	}
	disk.stuck.Lock()
	recoverDisk := sync.OnceFunc(disk.stuck.Unlock)
	defer recoverDisk()
	r.consume("c", pulsar.Exclusive, 100)
	equal(t, "the time of a message that can't be read", r.explains("slow storage", "a read has taken").OldestTime, "")
	recoverDisk()
	r.explains("", "have yet to acknowledge")
}

func TestExplainCoversPartitionsOnOtherNodes(t *testing.T) {
	t.Parallel()
	r := attach(t, brokertest.StartCluster(t, 3)[0])
	r.call("PUT", topics+"t/partitions", "8")
	r.subscribe("t", "s")
	r.publish("t-partition-5", 0, 4)
	var got []explanation
	r.get(explainPath("t")+"?subscription=s", &got)
	equal(t, "partitions", len(got), 8)
	for i, e := range got {
		equal(t, "topic", e.Topic, fmt.Sprint("persistent://public/default/t-partition-", i))
		equal(t, e.Topic+" is behind", e.Reason == "no consumer", i == 5)
	}
}
