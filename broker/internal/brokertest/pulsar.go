package brokertest

import (
	"fmt"
	"sync"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	pulsarlog "github.com/apache/pulsar-client-go/pulsar/log"
	"github.com/prometheus/client_golang/prometheus"
)

// PulsarClient returns a stock client that logs nothing and closes with the test.
func PulsarClient(t testing.TB, url string) pulsar.Client {
	t.Helper()
	return newPulsarClient(t, pulsar.ClientOptions{URL: url})
}

func newPulsarClient(t testing.TB, options pulsar.ClientOptions) pulsar.Client {
	t.Helper()
	options.OperationTimeout = Timeout
	options.Logger, options.MetricsRegisterer = pulsarlog.DefaultNopLogger(), prometheus.NewRegistry()
	client, err := pulsar.NewClient(options)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(client.Close)
	return client
}

// Producer returns a producer, or fails the test.
func Producer(t testing.TB, client pulsar.Client, options pulsar.ProducerOptions) pulsar.Producer {
	t.Helper()
	producer, err := client.CreateProducer(options)
	if err != nil {
		t.Fatalf("create a producer on %s: %v", options.Topic, err)
	}
	return producer
}

// Consumer returns a consumer whose subscription, if new, starts at the earliest message.
func Consumer(t testing.TB, client pulsar.Client, options pulsar.ConsumerOptions) pulsar.Consumer {
	t.Helper()
	options.SubscriptionInitialPosition = pulsar.SubscriptionPositionEarliest
	consumer, err := client.Subscribe(options)
	if err != nil {
		t.Fatalf("subscribe to %s: %v", options.Topic, err)
	}
	return consumer
}

// Payload is the text of message number i in Publish and Expect.
func Payload(i int) string { return fmt.Sprint("message ", i) }

// Publish sends the messages numbered [from, to), and waits for all their receipts.
func Publish(t testing.TB, producer pulsar.Producer, from, to int) {
	t.Helper()
	ctx := Context(t)
	var receipts sync.WaitGroup
	for i := from; i < to; i++ {
		receipts.Add(1)
		producer.SendAsync(ctx, &pulsar.ProducerMessage{Payload: []byte(Payload(i))},
			func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
				if err != nil {
					t.Errorf("publish message %d: %v", i, err)
				}
				receipts.Done()
			})
	}
	receipts.Wait()
	if t.Failed() {
		t.FailNow()
	}
}

// Expect receives the messages numbered [from, to) in order, and returns them unacknowledged.
func Expect(t testing.TB, consumer pulsar.Consumer, from, to int) []pulsar.Message {
	t.Helper()
	ctx := Context(t)
	messages := make([]pulsar.Message, 0, to-from)
	for i := from; i < to; i++ {
		message, err := consumer.Receive(ctx)
		if err != nil {
			t.Fatalf("receive message %d: %v", i, err)
		}
		if got := string(message.Payload()); got != Payload(i) {
			t.Fatalf("received %q, want %q", got, Payload(i))
		}
		messages = append(messages, message)
	}
	return messages
}
