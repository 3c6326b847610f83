package registry_test

import (
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/metadata"
)

func TestUnusedTopicIsIdleUntilAClientOrAPolicyComes(t *testing.T) {
	brokertest.Slow(t, "it takes seconds")
	t.Parallel()
	const name = "persistent://public/default/idle"
	node := brokertest.Start(t)
	client := brokertest.PulsarClient(t, node.PulsarURL())
	producer := brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: name})
	brokertest.Publish(t, producer, 0, 10)
	producer.Close()
	loaded := node.Topics.Loaded()[0]
	brokertest.Eventually(t, "the topic is idle", loaded.Idle)
	if rate := loaded.Stats().In.MessageRate; rate != 0 {
		t.Errorf("an idle topic shows %v messages a second", rate)
	}

	consumer := brokertest.Consumer(t, client, pulsar.ConsumerOptions{Topic: name, SubscriptionName: "s"})
	if loads := node.Topics.Loads(); len(loads) != 1 || loads[0].Sessions != 1 {
		t.Errorf("the loads are %+v, want one topic with one session", loads)
	}
	consumer.Close()
	brokertest.Eventually(t, "the topic is idle again", loaded.Idle)

	keepNothing := metadata.Policies{Retention: &metadata.Retention{}}
	policy := metadata.UpdatePolicies{Target: metadata.DefaultNamespace, Set: keepNothing}
	if err := node.Group.Propose(brokertest.Context(t), policy); err != nil {
		t.Fatal(err)
	}
	brokertest.Eventually(t, "retention wakes the topic", func() bool { return !loaded.Idle() })
}
