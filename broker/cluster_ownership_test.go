package broker_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/broker/internal/balance"
	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/brokertest/cable"
	"github.com/weir/weir/metadata"
)

// Clients can reach the owner throughout, so it is the owner that must send them away.
func TestClusterReplacesAnOwnerThatIsCutOff(t *testing.T) {
	brokertest.Slow(t, "it runs traffic through a cluster for seconds")
	t.Parallel()
	cluster := brokertest.NewCluster(t, 3, detectsSilence)
	owner := cluster[0]
	var cables []*cable.Cable
	for _, other := range otherNodes(cluster, owner) {
		for _, ends := range [][2]*brokertest.Node{{owner, other}, {other, owner}} {
			c := cable.New(t)
			c.Plug(ends[1].Config.PeerAddr)
			ends[0].Config.Peers[ends[1].Config.NodeID] = c.Addr()
			cables = append(cables, c)
		}
	}
	cluster.Start()
	giveBundle(t, owner, 0)
	tr := startTraffic(t, cluster.PulsarURL(), owner)

	for _, c := range cables {
		c.Cut()
	}
	tr.progress()
	brokertest.Eventually(t, "the owner has closed its topics", func() bool { return len(owner.Topics.Loaded()) == 0 })
	brokertest.Eventually(t, "it owns nothing and is not ready", func() bool {
		return bundlesOwnedBy(owner, cluster[1]) == 0 && whyNotReady(owner) != nil
	})

	for _, c := range cables {
		c.Mend() // what it wrote while it was cut off arrives now
	}
	owner.AwaitReady()
	giveBundle(t, owner, 0)
	tr.finish()
}

func TestClusterSplitsWithoutDisconnecting(t *testing.T) {
	brokertest.Slow(t, "it runs traffic through a cluster for seconds")
	t.Parallel()
	const limit = 2
	cluster := brokertest.StartCluster(t, 3, tuned(func(c *balance.Config) {
		c.Limits.Topics, c.Tuning.Round, c.Tuning.NoShedding = limit, 50*time.Millisecond, true
	}))
	n, ctx := cluster[0], brokertest.Context(t)
	tr := startTraffic(t, cluster.PulsarURL(), n)
	loaded := func() (topics map[any]bool) {
		topics = map[any]bool{}
		for _, n := range cluster {
			for _, topic := range n.Topics.Loaded() {
				topics[topic] = true
			}
		}
		return topics
	}
	before := loaded()

	succeeds(t, "create topics", n.Group.Propose(ctx, metadata.SetPartitions{Name: inDefault + "many", Partitions: 40}))
	brokertest.Eventually(t, "no bundle is over the limit", func() bool {
		return !slices.ContainsFunc(n.Balancer.Status().Bundles, func(b balance.BundleStatus) bool {
			return b.Topics > limit
		})
	})
	bundles := len(defaultBundles(n))
	succeeds(t, "split by hand", cluster[1].Balancer.Split(ctx, metadata.DefaultNamespace, 0, 0))
	if got := len(defaultBundles(cluster[1])); got != bundles+1 {
		t.Errorf("a split of one of %d bundles left %d", bundles, got)
	}
	brokertest.Eventually(t, "all nodes list the same splits", func() bool {
		events := n.Balancer.Events()
		return len(events) > 1 && slices.Equal(events, cluster[1].Balancer.Events()) &&
			slices.Equal(events, cluster[2].Balancer.Events())
	})

	// A topic closes its clients only by being unloaded, and a redelivery or a resend would show too.
	tr.exactlyOnce = true
	tr.finish()
	after := loaded()
	for topic := range before {
		if !after[topic] {
			t.Error("a topic was unloaded")
		}
	}
}

func TestClusterUnloadsAndDrains(t *testing.T) {
	brokertest.Slow(t, "it runs traffic through a cluster for seconds")
	t.Parallel()
	cluster := brokertest.StartCluster(t, 3, steady)
	ctx, drained := brokertest.Context(t), raftLeader(t, cluster)
	asked := otherNodes(cluster, drained)[0]
	tr := startTraffic(t, cluster.PulsarURL(), asked)

	succeeds(t, "sync", asked.Group.Sync(ctx))
	was := defaultBundles(asked)[0]
	succeeds(t, "unload", asked.Balancer.Unload(ctx, metadata.DefaultNamespace, was.Lower, ""))
	if now := defaultBundles(asked)[0]; now.Owner == was.Owner || now.Epoch <= was.Epoch {
		t.Errorf("an unload took the bundle from %s at epoch %d to %s at %d",
			was.Owner, was.Epoch, now.Owner, now.Epoch)
	}
	giveBundle(t, drained, 1)
	giveBundle(t, drained, 2)
	tr.progress()

	succeeds(t, "drain", asked.Balancer.Drain(ctx, drained.Config.NodeID))
	succeeds(t, "add bundles", asked.Group.Propose(ctx, metadata.CreateNamespace{Name: "public/new", Bundles: 8}))
	for i := range 16 {
		brokertest.Producer(t, tr.client, pulsar.ProducerOptions{Topic: fmt.Sprint("persistent://public/new/t", i)})
	}
	for _, node := range asked.Balancer.Status().Nodes {
		if node.Name == drained.Config.NodeID && (node.Bundles > 0 || node.State != metadata.Draining) {
			t.Errorf("after the drain: %+v", node)
		}
	}
	tr.finish()
	drained.Restart()
	giveBundle(t, drained, 0)
}

func TestClusterRollingRestart(t *testing.T) {
	brokertest.Slow(t, "it runs traffic through a cluster for seconds")
	t.Parallel()
	for _, writeQuorum := range []int{3, 2} {
		t.Run(fmt.Sprintf("3-%d-2", writeQuorum), func(t *testing.T) {
			t.Parallel()
			cluster := brokertest.StartCluster(t, 3, steady, replicated(3, writeQuorum, 2))
			tr := startTraffic(t, cluster.PulsarURL(), cluster[0])
			for _, n := range cluster {
				succeeds(t, "close", n.Close())
				other := otherNodes(cluster, n)[0]
				succeeds(t, "sync", other.Group.Sync(brokertest.Context(t)))
				// On a starved machine the drain may run out of time, and must then say so.
				gaveUp := n.Logs.FilterMessageSnippet("without a full drain").Len() > 0
				if owned := bundlesOwnedBy(n, other); owned > 0 && !gaveUp {
					t.Errorf("%s stopped with %d bundles", n.Config.NodeID, owned)
				}
				n.Restart()
				tr.progress()
			}
			tr.finish()
		})
	}
}

func TestClusterRemovesANode(t *testing.T) {
	brokertest.Slow(t, "it runs traffic through a cluster for seconds")
	t.Parallel()
	t.Run("that holds the only copies", func(t *testing.T) {
		t.Parallel()
		cluster := brokertest.StartCluster(t, 3, steady, replicated(1, 1, 1))
		ctx, leaving := brokertest.Context(t), raftLeader(t, cluster)
		rest := otherNodes(cluster, leaving)
		giveBundle(t, leaving, 0)
		tr := startTraffic(t, rest.PulsarURL(), leaving)

		leaving.Kill()
		brokertest.Eventually(t, "its bundles have moved", func() bool { return bundlesOwnedBy(leaving, rest[0]) == 0 })
		brokertest.Eventually(t, "it counts as down", func() bool {
			return slices.ContainsFunc(rest[0].Balancer.Status().Nodes, func(n balance.NodeStatus) bool {
				return !n.Alive
			})
		})
		err := rest[0].Balancer.Remove(ctx, leaving.Config.NodeID)
		if err == nil || !strings.Contains(err.Error(), "no copy") {
			t.Fatalf("removing it while it is down gave %v", err)
		}

		leaving.Restart()
		succeeds(t, "remove", rest[0].Balancer.Remove(ctx, leaving.Config.NodeID))
		brokertest.Eventually(t, "the node has stopped", func() bool {
			return errors.Is(leaving.Err(), metadata.ErrRemoved)
		})
		tr.finish()
	})
	t.Run("that is dead", func(t *testing.T) {
		t.Parallel()
		cluster := brokertest.StartCluster(t, 3, steady, replicated(3, 2, 2))
		tr := startTraffic(t, cluster.PulsarURL(), cluster[0])
		dead := cluster[2]
		dead.Kill()
		succeeds(t, "remove", cluster[0].Balancer.Remove(brokertest.Context(t), dead.Config.NodeID))
		members := cluster[0].Group.Members()
		if len(members) != 2 || cluster[0].Ledgers.LedgersOn(dead.Store.Identity()) > 0 {
			t.Errorf("got the members %+v and the ledgers %+v", members, allLedgers(cluster[0]))
		}
		tr.finish()
	})
}

func TestClusterGrowsFromOneNodeToThree(t *testing.T) {
	brokertest.Slow(t, "it runs traffic through a cluster for seconds")
	t.Parallel()
	cluster := brokertest.NewCluster(t, 3, steady)
	first := cluster[0]
	first.Config.Peers = nil
	first.Restart()
	tr := startTraffic(t, cluster[:2].PulsarURL(), first)
	for _, n := range cluster[1:] {
		n.Restart()
		tr.progress()
	}
	waitForCopies(t, first, 3)
	first.Wipe()
	tr.finish()
}

func TestClusterShedsFromAHotNode(t *testing.T) {
	brokertest.Slow(t, "it runs traffic through a cluster for seconds")
	t.Parallel()
	const payloadBytes = 8 << 10
	cluster := brokertest.StartCluster(t, 3, tuned(func(c *balance.Config) {
		// At full pace the traffic takes four fifths of one node's network.
		c.NetworkCapacity, c.Tuning.Round = 200*payloadBytes, 200*time.Millisecond
	}))
	hot := cluster[0]
	for i := range defaultBundles(hot) {
		giveBundle(t, hot, i)
	}
	tr := startTrafficOn(t, cluster.PulsarURL(), topicPerBundle(hot), payloadBytes)
	brokertest.Eventually(t, "both other nodes have taken load", func() bool {
		return bundlesOwnedBy(cluster[1], hot) > 0 && bundlesOwnedBy(cluster[2], hot) > 0
	})
	tr.finish()
	decisions := 0
	for _, n := range cluster {
		decisions += n.Logs.FilterMessage("shedding load").FilterFieldKey("decision").Len()
	}
	if decisions < 2 || bundlesOwnedBy(hot, hot) == 0 {
		t.Errorf("%d decisions were logged, and the hot node kept %d bundles", decisions, bundlesOwnedBy(hot, hot))
	}
}

func TestClusterRelaysThroughOneAddress(t *testing.T) {
	brokertest.Slow(t, "it runs traffic through a cluster for seconds")
	t.Parallel()
	cluster := brokertest.StartCluster(t, 3, steady, func(n *brokertest.Node) {
		n.Config.Relay, n.Config.AdvertisePulsar = true, brokertest.FreeAddr(t) // where nothing listens
	})
	for i, n := range cluster {
		giveBundle(t, n, i)
	}
	tr := startTraffic(t, cluster[:1].PulsarURL(), cluster[0])
	giveBundle(t, cluster[2], 0)
	tr.progress()
	cluster[1].Kill()
	tr.finish()
}

func TestClusterSecretKeepsStrangersOut(t *testing.T) {
	brokertest.Slow(t, "it runs traffic through a cluster for seconds")
	t.Parallel()
	cluster := brokertest.StartCluster(t, 3, steady, func(n *brokertest.Node) {
		n.Config.ClusterSecret = "what the three nodes share"
	})
	stranger := brokertest.New(t, "n4", func(n *brokertest.Node) {
		n.Config.ClusterSecret = "what the fourth one guesses"
		n.Config.Peers = map[string]string{"n1": cluster[0].Config.PeerAddr, "n4": n.Config.PeerAddr}
	})
	stranger.Launch()
	brokertest.Eventually(t, "the stranger is told why it is refused", func() bool {
		return strings.Contains(fmt.Sprint(whyNotReady(stranger)), "different cluster secrets")
	})
	startTraffic(t, cluster.PulsarURL(), cluster[0]).finish()
	if members := cluster[0].Group.Members(); len(members) != 3 {
		t.Errorf("got the members %+v", members)
	}
}
