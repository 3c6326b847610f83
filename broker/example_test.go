package broker_test

import (
	"context"
	"fmt"
	"os"

	"github.com/apache/pulsar-client-go/pulsar"
	pulsarlog "github.com/apache/pulsar-client-go/pulsar/log"

	"github.com/weir/weir/broker"
)

// A node on free ports, as a Go test would start one, and a stock Pulsar client.
func Example() {
	ctx := context.Background()
	dir := must(os.MkdirTemp("", "weir"))
	defer os.RemoveAll(dir)

	node := must(broker.Start(ctx, broker.Config{DataDir: dir}))
	defer node.Close()

	client := must(pulsar.NewClient(pulsar.ClientOptions{URL: node.PulsarURL(), Logger: pulsarlog.DefaultNopLogger()}))
	defer client.Close()
	consumer := must(client.Subscribe(pulsar.ConsumerOptions{Topic: "greetings", SubscriptionName: "reader"}))
	producer := must(client.CreateProducer(pulsar.ProducerOptions{Topic: "greetings"}))

	must(producer.Send(ctx, &pulsar.ProducerMessage{Payload: []byte("hello")})) // returns once it is on disk
	fmt.Println(string(must(consumer.Receive(ctx)).Payload()))
	// Output: hello
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
