package broker_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/metadata"
)

func TestClusterFormsAndReturnsInAnyOrder(t *testing.T) {
	brokertest.Slow(t, "it runs traffic through a cluster for seconds")
	t.Parallel()
	cluster := brokertest.NewCluster(t, 3, detectsSilence)
	cluster[2].Launch()
	// A client that comes before the cluster has formed is held, not refused.
	early := make(chan error, 1)
	client := brokertest.PulsarClient(t, cluster[2].PulsarURL())
	go func() {
		producer, err := client.CreateProducer(pulsar.ProducerOptions{Topic: "early"})
		if err == nil {
			_, err = producer.Send(t.Context(), &pulsar.ProducerMessage{Payload: []byte("first")})
			producer.Close()
		}
		early <- err
	}()
	cluster[0].Launch()
	cluster[1].Launch()
	succeeds(t, "publish through the first node to start", <-early)

	tr := startTraffic(t, cluster.PulsarURL(), cluster[2])
	for _, n := range cluster {
		n.Kill()
	}
	cluster[1].Launch()
	cluster[0].Launch()
	tr.progress() // two of three are enough
	cluster[2].Restart()
	tr.finish()
	for _, n := range cluster {
		if n.Group.ClusterID() != cluster[0].Group.ClusterID() {
			t.Errorf("%s is in a cluster of its own", n.Config.NodeID)
		}
	}
}

func TestClusterLosesNothingWithAnyNode(t *testing.T) {
	brokertest.Slow(t, "it runs traffic through a cluster for seconds")
	t.Parallel()
	for _, writeQuorum := range []int{3, 2} {
		t.Run(fmt.Sprintf("3-%d-2", writeQuorum), func(t *testing.T) {
			t.Parallel()
			cluster := brokertest.StartCluster(t, 3, steady, replicated(3, writeQuorum, 2))
			leader := raftLeader(t, cluster)
			tr := startTraffic(t, cluster.PulsarURL(), leader)
			for i, victim := range append(brokertest.Cluster{leader}, otherNodes(cluster, leader)...) {
				giveBundle(t, victim, i)
				tr.progress()
				victim.Kill()
				tr.progress()
				if i == len(cluster)-1 {
					tr.finish() // all of it can be read with a node down
				} else {
					victim.Restart()
				}
			}
		})
	}
}

func TestClusterStripesOverTheStoresThatAreUp(t *testing.T) {
	brokertest.Slow(t, "it runs traffic through a cluster for seconds")
	t.Parallel()
	cluster := brokertest.StartCluster(t, 3, steady, replicated(3, 2, 2))
	tr := startTraffic(t, cluster.PulsarURL(), cluster[0])
	waitForWidth := func(stores int) {
		t.Helper()
		for _, s := range tr.streams {
			brokertest.Eventually(t, fmt.Sprintf("%s writes 2 copies over %d stores", s.topic, stores), func() bool {
				ledgers := cluster[0].Group.State().Topic(s.topic).Messages.Ledgers
				return slices.ContainsFunc(ledgers, func(l metadata.Ledger) bool {
					return !l.Sealed && len(l.Stores) == stores && l.WriteQuorum == 2 && l.AckQuorum == 2
				})
			})
		}
		tr.progress()
	}
	waitForWidth(3)
	cluster[2].Kill()
	waitForWidth(2)
	cluster[2].Restart()
	waitForWidth(3)
	tr.finish()
}

func TestClusterHoldsPublishesWhileStoresAreTooFew(t *testing.T) {
	brokertest.Slow(t, "it waits for timers that take seconds")
	t.Parallel()
	cluster := brokertest.StartCluster(t, 3, steady, replicated(3, 3, 3))
	owner := cluster[0]
	for i := range defaultBundles(owner) {
		giveBundle(t, owner, i)
	}
	client := brokertest.PulsarClient(t, owner.PulsarURL())
	producer := brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: "held", SendTimeout: -1})
	brokertest.Publish(t, producer, 0, 10)

	cluster[2].Kill()
	receipt := make(chan error, 1)
	producer.SendAsync(t.Context(), &pulsar.ProducerMessage{Payload: []byte(brokertest.Payload(10))},
		func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) { receipt <- err })
	brokertest.Eventually(t, "readiness names the cause", func() bool {
		return errors.Is(whyNotReady(owner), ledger.ErrTooFewStores)
	})
	brokertest.Eventually(t, "the node counts as down", func() bool { return !owner.Balancer.Status().Nodes[2].Alive })
	if len(receipt) > 0 {
		t.Fatalf("a publish ended with two of three stores: %v", <-receipt)
	}

	cluster[2].Restart()
	brokertest.Eventually(t, "the publish ends", func() bool { return len(receipt) > 0 })
	succeeds(t, "the publish that waited", <-receipt)
	consumer := brokertest.Consumer(t, client, pulsar.ConsumerOptions{Topic: "held", SubscriptionName: "s"})
	brokertest.Expect(t, consumer, 0, 11)
}

func whyNotReady(n *brokertest.Node) error {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return n.WaitReady(ctx)
}

// Once each disk has been wiped in turn, only copies that repair made are left.
func TestClusterRefillsWipedNodes(t *testing.T) {
	brokertest.Slow(t, "it runs traffic through a cluster for seconds")
	t.Parallel()
	cluster := brokertest.StartCluster(t, 3, steady)
	tr := startTraffic(t, cluster.PulsarURL(), cluster[0])
	for i, n := range cluster {
		former := n.Store.Identity()
		n.Wipe()
		if i == 0 {
			tr.finish()
		}
		n.Restart()
		members := n.Group.Members()
		if !slices.Contains(members, metadata.Member{Name: n.Config.NodeID, Store: n.Store.Identity(), Voter: true}) ||
			n.Store.Identity() == former {
			t.Fatalf("%s is ready with store %s, once %s, among %+v",
				n.Config.NodeID, n.Store.Identity(), former, members)
		}
		waitForCopies(t, n, 3)
	}
	tr.verify(brokertest.PulsarClient(t, cluster.PulsarURL()))
}

func TestClusterStoresAResendOnceAcrossFailover(t *testing.T) {
	brokertest.Slow(t, "it takes seconds")
	t.Parallel()
	cluster := brokertest.StartCluster(t, 3, steady)
	ctx, owner := brokertest.Context(t), cluster[0]
	succeeds(t, "turn deduplication on", owner.Group.Propose(ctx,
		metadata.UpdatePolicies{Target: metadata.DefaultNamespace, Set: metadata.Policies{Deduplication: new(true)}}))
	for i := range defaultBundles(owner) {
		giveBundle(t, owner, i)
	}
	tr := startTraffic(t, cluster.PulsarURL(), owner)
	tr.exactlyOnce = true
	// Whether the kill catches a receipt on its way is chance, so this producer resends for certain.
	send := func(from, to int) {
		t.Helper()
		producer := brokertest.Producer(t, tr.client,
			pulsar.ProducerOptions{Topic: "once", Name: "resender", DisableBatching: true})
		defer producer.Close()
		for i := from; i < to; i++ {
			_, err := producer.Send(ctx,
				&pulsar.ProducerMessage{Payload: []byte(brokertest.Payload(i)), SequenceID: new(int64(i))})
			succeeds(t, "publish", err)
		}
	}
	send(0, 10)
	owner.Kill()
	tr.finish()
	send(5, 15)
	consumer := brokertest.Consumer(t, tr.client, pulsar.ConsumerOptions{Topic: "once", SubscriptionName: "s"})
	brokertest.Expect(t, consumer, 0, 15)
}
