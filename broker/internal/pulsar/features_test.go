package pulsar_test

import (
	"bytes"
	"reflect"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/pulsar/wire"
)

func TestEncryptedBatchesPassThrough(t *testing.T) {
	s := start(t)
	keys := newKeys(t, 2048)
	encryption := &pulsar.ProducerEncryptionInfo{KeyReader: keys, Keys: []string{"k"}}
	brokertest.Publish(t, s.producer(pulsar.ProducerOptions{Encryption: encryption}), 0, 100)
	consumer := s.consumer(pulsar.ConsumerOptions{Decryption: &pulsar.MessageDecryptionInfo{KeyReader: keys}})
	brokertest.Expect(t, consumer, 0, 100)

	stored, _, err := openTopic(t, s.node, "t").View().Last(brokertest.Context(t))
	must(t, err)
	if bytes.Contains(stored, []byte(brokertest.Payload(99))) {
		t.Error("the payload is stored in the clear")
	}
}

func TestTableViewHoldsTheLastValueOfEachKey(t *testing.T) {
	s := start(t)
	schema := pulsar.NewStringSchema(nil)
	p := s.producer(pulsar.ProducerOptions{Schema: schema})
	for _, pair := range [][2]string{{"a", "old"}, {"b", "kept"}, {"a", "new"}} {
		send(t, p, &pulsar.ProducerMessage{Key: pair[0], Value: pair[1]})
	}
	view, err := s.client.CreateTableView(pulsar.TableViewOptions{
		Topic: "t", Schema: schema, SchemaValueType: reflect.TypeFor[*string](),
	})
	must(t, err)
	defer view.Close()
	if a, _ := view.Get("a").(*string); view.Size() != 2 || a == nil || *a != "new" {
		t.Fatalf("the view starts with %v", view.Entries())
	}
	send(t, p, &pulsar.ProducerMessage{Key: "c", Value: "late"})
	brokertest.Eventually(t, "the view has the later key", func() bool { return view.ContainsKey("c") })
}

func TestDelayedMessageOutlivesACrashAndTheAcksAroundIt(t *testing.T) {
	brokertest.Slow(t, "it waits for timers that take seconds")
	s := start(t)
	options := pulsar.ConsumerOptions{Type: pulsar.Shared, AckWithResponse: true}
	consumer, p := s.consumer(options), s.producer(pulsar.ProducerOptions{})
	due := time.Now().Add(3 * time.Second).Truncate(time.Millisecond)
	send(t, p, &pulsar.ProducerMessage{Payload: []byte("delayed"), DeliverAt: due})
	send(t, p, &pulsar.ProducerMessage{Payload: []byte("prompt")})
	for prompt := false; !prompt; { // On a slow machine the delayed one is due already.
		m := receive(t, consumer)
		if string(m.Payload()) == "prompt" {
			must(t, consumer.Ack(m))
			prompt = true
		}
	}
	p.Close()
	consumer.Close()
	s.node.Restart()

	m := receive(t, s.consumer(options))
	if string(m.Payload()) != "delayed" || time.Now().Before(due) {
		t.Fatalf("got %q, %v before it is due", m.Payload(), time.Until(due))
	}
}

func TestConsumerOfALowerPriorityGetsOnlyWhatTheOtherHasNoPermitsFor(t *testing.T) {
	t.Parallel()
	n := brokertest.Start(t)
	join := func(priority int32, permits uint64) *raw {
		r, s := connect(t, n), subscription("t", 0, wire.CommandSubscribe_Shared)
		s.PriorityLevel = &priority
		r.subscribe(s)
		r.flow(0, permits)
		r.sync()
		return r
	}
	second, first := join(1, 10), join(0, 3)
	fill(t, n, "t", 4, batch(1, 1))
	for want, r := range []*raw{first, first, first, second} {
		if got := r.delivery().id.GetEntryId(); got != int64(want) {
			t.Fatalf("got entry %d, want %d", got, want)
		}
	}
}
