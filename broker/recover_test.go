package broker_test

import (
	"path/filepath"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/broker"
	"github.com/weir/weir/broker/internal/balance"
	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/hooks"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/metadata"
)

func recoverAlone(t *testing.T, n *brokertest.Node) []broker.TopicLoss {
	t.Helper()
	losses, err := broker.Recover(brokertest.Context(t), n.Config, broker.OnlySurvivor, func(*broker.Inspection) error {
		return nil
	})
	succeeds(t, "recover", err)
	return losses
}

func TestStreamLimitsDontCountSkippedSequences(t *testing.T) {
	n, ctx := brokertest.Start(t), brokertest.Context(t)
	configs := []jetstream.StreamConfig{
		{Name: "old", MaxMsgs: 12}, {Name: "new", MaxMsgs: 15, Discard: jetstream.DiscardNew},
		{Name: "sized", MaxBytes: 13_500},
	}
	publish := func(js jetstream.JetStream, name string, count int) {
		for range count {
			must(js.Publish(ctx, name, make([]byte, 1000)))
		}
	}
	js := fixtureJetStream(t, n)
	for _, config := range configs {
		must(js.CreateStream(ctx, config))
		publish(js, config.Name, 10)
	}
	n.Kill()
	recoverAlone(t, n)
	n.Restart()
	js = fixtureJetStream(t, n)
	for i, want := range []uint64{12, 15, 12} {
		name := configs[i].Name
		if !must(must(n.Topics.Open(ctx, naming.Topic("persistent://public/default/"+name), false)).ReleaseHold(ctx)) {
			t.Errorf("the recovery didn't hold stream %s", name)
		}
		publish(js, name, 5)
		brokertest.Eventually(t, "stream "+name+" holds what fits", func() bool {
			return must(js.Stream(ctx, name)).CachedInfo().State.Msgs == want
		})
	}
}

// The survivor has all of the open ledger, though its policy needs a second node.
func TestRecoverKeepsALedgerWhosePolicyNeedsMoreNodes(t *testing.T) {
	cluster := brokertest.StartCluster(t, 2)
	n, pair := cluster[0], &metadata.Replication{Ensemble: 2, WriteQuorum: 2, AckQuorum: 2}
	succeeds(t, "set the policy", n.Group.Propose(brokertest.Context(t),
		metadata.UpdatePolicies{Target: metadata.DefaultNamespace, Set: metadata.Policies{Replication: pair}}))
	client := brokertest.PulsarClient(t, n.PulsarURL())
	brokertest.Publish(t, brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: durableTopic}), 0, 100)
	client.Close()
	n.Kill()
	cluster[1].Wipe()
	if losses := recoverAlone(t, n); len(losses) != 1 || losses[0].Messages != 0 {
		t.Fatalf("the report is %+v", losses)
	}
	cluster.Start()
	client = brokertest.PulsarClient(t, n.PulsarURL())
	consumer := brokertest.Consumer(t, client, pulsar.ConsumerOptions{Topic: durableTopic, SubscriptionName: "s"})
	brokertest.Expect(t, consumer, 0, 100)
}

// A recovery isn't told the cluster's limits, and bundles are never merged again.
func TestRecoverSplitsNoBundle(t *testing.T) {
	n := brokertest.Start(t, func(n *brokertest.Node) { n.Config.BundleMaxTopics = metadata.MaxPartitions })
	succeeds(t, "create topics", n.Group.Propose(brokertest.Context(t),
		metadata.SetPartitions{Name: "persistent://public/default/wide", Partitions: 5000}))
	client := brokertest.PulsarClient(t, n.PulsarURL())
	brokertest.Publish(t, brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: durableTopic}), 0, 10)
	client.Close()
	n.Kill()
	before := len(n.Group.State().Namespace(metadata.DefaultNamespace).Bundles)

	ctx := hooks.With(brokertest.Context(t), hooks.Hooks{Balance: func(c *balance.Config) {
		c.Tuning.Round = time.Millisecond
	}})
	_, err := broker.Recover(ctx, n.Config, broker.OnlySurvivor, func(*broker.Inspection) error { return nil })
	succeeds(t, "recover", err)
	replica := must(metadata.ReadReplica(filepath.Join(n.Config.DataDir, "metadata")))
	if after := len(replica.State.Namespace(metadata.DefaultNamespace).Bundles); after != before {
		t.Errorf("%d bundles became %d", before, after)
	}
}
