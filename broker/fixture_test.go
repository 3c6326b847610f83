package broker_test

import (
	"archive/zip"
	"bytes"
	"flag"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/broker"
	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/broker/internal/vfs"
	"github.com/weir/weir/metadata"
)

// Once a format is released its fixture is never made again: a new format gets a new one.
var writeFixture = flag.Bool("write-fixture", false, "make testdata/format-1 anew with this build")

const (
	fixtureArchive = "testdata/format-1/data.zip"
	fixtureOrders  = 300
	fixtureEvents  = 10
)

// Nothing in the fixture may expire.
var fixturePolicies = metadata.Policies{
	Retention: &metadata.Retention{Age: -1, Bytes: -1},
	SizeQuota: &metadata.BacklogQuota{Limit: 1 << 30, Action: metadata.HoldProducers},
}

func fixtureAcked(i int) bool { return i < 100 || i%3 == 0 }

func fixtureProducer(t *testing.T, client pulsar.Client) pulsar.Producer {
	return brokertest.Producer(t, client, pulsar.ProducerOptions{
		Topic: "orders", Name: "till", Schema: pulsar.NewStringSchema(nil), BatchingMaxMessages: 7,
		CompressionType: pulsar.LZ4,
	})
}

func fixtureConsumer(t *testing.T, client pulsar.Client, topic, subscription string) pulsar.Consumer {
	return brokertest.Consumer(t, client, pulsar.ConsumerOptions{
		Topic: topic, SubscriptionName: subscription, Type: pulsar.Shared,
		EnableBatchIndexAcknowledgment: true, AckWithResponse: true,
	})
}

func fixtureJetStream(t *testing.T, n *brokertest.Node) jetstream.JetStream {
	conn := must(nats.Connect(n.NATSURL(), nats.Timeout(brokertest.Timeout), nats.NoReconnect()))
	t.Cleanup(conn.Close)
	return must(jetstream.New(conn))
}

// makeFixture leaves what a crash would: sealed and open ledgers, in segments and in the journal.
func makeFixture(t *testing.T) {
	n := brokertest.Start(t, brokertest.AtVersion1, func(n *brokertest.Node) {
		n.Hooks.Store = func(c *store.Config) { c.JournalFileBytes = 256 << 10 }
	})
	ctx := brokertest.Context(t)
	for _, command := range []metadata.Command{
		metadata.UpdatePolicies{Target: metadata.DefaultNamespace, Set: fixturePolicies},
		metadata.SetPartitions{Name: inDefault + "parts", Partitions: 2},
		metadata.CreateTopic{Name: inDefault + "orders"},
		metadata.UpdatePolicies{Target: inDefault + "orders", Set: metadata.Policies{Deduplication: new(true)}},
	} {
		succeeds(t, "propose", n.Group.Propose(ctx, command))
	}
	client := brokertest.PulsarClient(t, n.PulsarURL())
	brokertest.Publish(t, fixtureProducer(t, client), 0, fixtureOrders/2)
	client.Close()
	succeeds(t, "close", n.Close())
	must(metadata.RecoverReplica(filepath.Join(n.Config.DataDir, "metadata"))) // makes a Raft snapshot, and a gap
	n.Restart()

	client = brokertest.PulsarClient(t, n.PulsarURL())
	brokertest.Publish(t, fixtureProducer(t, client), fixtureOrders/2, fixtureOrders)
	billing := fixtureConsumer(t, client, "orders", "billing")
	for i, message := range brokertest.Expect(t, billing, 0, fixtureOrders) {
		if fixtureAcked(i) {
			succeeds(t, "ack", billing.Ack(message))
		}
	}
	for i := range 2 {
		partition := brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: metadata.PartitionName("parts", i)})
		brokertest.Publish(t, partition, 5*i, 5*i+5)
	}
	client.Close()
	js := fixtureJetStream(t, n)
	stream := must(js.CreateStream(ctx, jetstream.StreamConfig{Name: "events", Subjects: []string{"events.>"}}))
	for i := range fixtureEvents {
		must(js.PublishMsg(ctx, &nats.Msg{
			Subject: "events.eu", Header: nats.Header{"Kind": {"test"}}, Data: []byte(brokertest.Payload(i)),
		}))
	}
	worker := must(stream.CreateConsumer(ctx, jetstream.ConsumerConfig{Durable: "worker", FilterSubject: "events.eu"}))
	for range 4 {
		succeeds(t, "ack", must(worker.Next()).DoubleAck(ctx))
	}
	n.Kill()
	saveFixture(t, n, fixtureArchive)
}

func saveFixture(t *testing.T, n *brokertest.Node, path string) {
	var packed bytes.Buffer
	archive := zip.NewWriter(&packed)
	succeeds(t, "pack", archive.AddFS(os.DirFS(n.Config.DataDir)))
	succeeds(t, "pack", archive.Close())
	succeeds(t, "save", os.MkdirAll(filepath.Dir(path), 0o755))
	succeeds(t, "save", os.WriteFile(path, packed.Bytes(), 0o644))
}

func TestFormat1OpensWhole(t *testing.T) {
	if *writeFixture {
		makeFixture(t)
	}
	t.Run("as it is", func(t *testing.T) { checkFixture(t, startFromFixture(t, fixtureArchive)) })
	t.Run("after an upgrade and a crash", func(t *testing.T) {
		n := startFromFixture(t, fixtureArchive)
		if from, to, err := n.Upgrade(brokertest.Context(t)); from != 1 || to != 2 || err != nil {
			t.Fatalf("the upgrade went from %d to %d with %v", from, to, err)
		}
		n.Restart()
		checkFixture(t, n)
	})
}

func startFromFixture(t *testing.T, path string) *brokertest.Node {
	n := unpackFixture(t, path)
	n.Restart()
	return n
}

// unpackFixture returns a node that is not started yet.
func unpackFixture(t *testing.T, path string) *brokertest.Node {
	n := brokertest.New(t, "n1")
	archive := must(zip.OpenReader(path))
	defer archive.Close()
	succeeds(t, "unpack", os.CopyFS(n.Config.DataDir, archive))
	if found := must(broker.Inspect(n.Config)); len(found.Damage) > 0 || found.Topics == 0 {
		t.Fatalf("the inspection found %+v", found)
	}
	if held := must(store.Inspect(vfs.OS{}, n.Config.DataDir, "")); held.Segments == 0 || held.JournalRecords == 0 {
		t.Fatalf("the fixture has %d segments and %d records in its journal; it needs both",
			held.Segments, held.JournalRecords)
	}
	return n
}

func checkFixture(t *testing.T, n *brokertest.Node) {
	ctx, state := brokertest.Context(t), n.Group.State()
	if count := state.TopicCount(); count != 4 {
		t.Errorf("there are %d topics", count)
	}
	want := fixturePolicies
	want.Deduplication = new(true)
	if got := state.PoliciesOf(inDefault + "orders"); !reflect.DeepEqual(got, want) {
		t.Errorf("the policies are %+v", got)
	}
	if len(state.Schemas(inDefault+"orders")) != 1 {
		t.Error("the schema is gone")
	}

	client := brokertest.PulsarClient(t, n.PulsarURL())
	producer := fixtureProducer(t, client)
	must(producer.Send(ctx, &pulsar.ProducerMessage{
		Payload: []byte("a resend, which is dropped"), SequenceID: new(int64(2 * fixtureOrders / 3)),
	}))
	brokertest.Publish(t, producer, fixtureOrders, fixtureOrders+1)
	brokertest.Expect(t, fixtureConsumer(t, client, "orders", "audit"), 0, fixtureOrders+1)
	billing := fixtureConsumer(t, client, "orders", "billing")
	for i := range fixtureOrders {
		if !fixtureAcked(i) {
			brokertest.Expect(t, billing, i, i+1)
		}
	}
	brokertest.Expect(t, billing, fixtureOrders, fixtureOrders+1)
	if counted := must(n.Topics.Open(ctx, inDefault+"orders", false)).Stats().Messages; counted != fixtureOrders+1 {
		t.Errorf("the topic counts %d messages", counted)
	}
	partitions := must(client.TopicPartitions("parts"))
	if len(partitions) != 2 {
		t.Errorf("the partitions are %v", partitions)
	}
	for i, partition := range partitions {
		brokertest.Expect(t, fixtureConsumer(t, client, partition, "audit"), 5*i, 5*i+5)
	}

	worker := must(fixtureJetStream(t, n).Consumer(ctx, "events", "worker"))
	for i := 4; i < fixtureEvents; i++ {
		m := must(worker.Next(jetstream.FetchMaxWait(time.Minute)))
		got := []string{m.Subject(), m.Headers().Get("Kind"), string(m.Data())}
		if !slices.Equal(got, []string{"events.eu", "test", brokertest.Payload(i)}) {
			t.Fatalf("event %d is %q", i, got)
		}
	}
}
