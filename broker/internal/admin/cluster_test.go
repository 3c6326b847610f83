package admin_test

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"

	"github.com/weir/weir/broker/internal/balance"
	"github.com/weir/weir/broker/internal/brokertest"
)

// startCluster returns nodes that move no bundle by themselves.
func startCluster(t *testing.T, size int) (rigs []*fixture) {
	t.Parallel()
	for _, node := range brokertest.StartCluster(t, size, func(n *brokertest.Node) {
		n.Hooks.Balance = func(c *balance.Config) { c.Tuning.NoShedding = true }
	}) {
		rigs = append(rigs, attach(t, node))
	}
	return rigs
}

// move gives a topic's bundle to a node.
func (r *fixture) move(name, node string) {
	r.t.Helper()
	r.call("PUT",
		defaultNamespace+"/"+must(r.admin.Topics().GetBundleRange(named(name)))+"/unload?destinationBroker="+node, "")
}

func (r *fixture) problems() string {
	var report struct{ Problems []string }
	r.get("/weir/v1/cluster", &report)
	return strings.Join(report.Problems, "\n")
}

func TestAnyNodeAnswersForATopic(t *testing.T) {
	nodes := startCluster(t, 3)
	a, b, owner := nodes[0], nodes[1], nodes[2]
	a.move("t", "n3")
	a.subscribe("t", "s")
	b.publish("t", 0, 5)
	equal(t, "lookup", must(a.admin.Topics().Lookup(named("t"))).BrokerURL, owner.PulsarURL())
	b.ok(b.admin.Subscriptions().SkipMessages(named("t"), "s", 2))
	equal(t, "peek", string(must(a.admin.Subscriptions().PeekMessages(named("t"), "s", 1))[0].Payload), "message 2")
	a.refuses("DELETE", topics+"t/subscription/other", "", 404, "no subscription")
	equal(t, "topics loaded elsewhere", len(a.Topics.Loaded())+len(b.Topics.Loaded()), 0)
	ledger := a.internalStats("t").Ledgers[0]
	equal(t, "default replication", []int{len(ledger.Stores), ledger.WriteQuorum, ledger.AckQuorum}, "[3 3 2]")

	for ttl := 1000; ttl < 1030; ttl++ {
		a.ok(nodes[ttl%3].admin.Namespaces().SetNamespaceMessageTTL("public/default", ttl))
		equal(t, "a read after a write",
			must(nodes[(ttl+1)%3].admin.Namespaces().GetNamespaceMessageTTL("public/default")), ttl)
	}

	a.ok(a.admin.Topics().Create(named("parts"), 12))
	b.subscribe("parts", "s")
	a.publish("parts", 0, 24)
	equal(t, "the backlog of all partitions",
		must(b.admin.Topics().GetPartitionedStats(named("parts"), false)).Subscriptions["s"].MsgBacklog, 24)
	consumer := owner.consumer("t", "s")
	a.refuses("DELETE", topics+"t", "", 409, "1 producers and consumers")
	consumer.Close()
	a.call("DELETE", topics+"t", "")
	b.refuses("GET", topics+"t/stats", "", 404, "does not exist")

	equal(t, "brokers", len(must(a.admin.Brokers().GetActiveBrokers(must(a.admin.Clusters().List())[0]))), 3)
	equal(t, "the cluster's URL", must(b.admin.Clusters().Get("standalone")).BrokerServiceURL, b.PulsarURL())
	leader := must(a.admin.Brokers().GetLeaderBroker()).ServiceURL
	if !slices.ContainsFunc(nodes, func(r *fixture) bool { return r.HTTPURL() == leader }) {
		t.Fatalf("the leader is at %q", leader)
	}
	a.ok(a.admin.Brokers().HealthCheckWithTopicVersion(utils.TopicVersionV2))
}

func TestRequestsAreHeldWhileATopicMoves(t *testing.T) {
	brokertest.Slow(t, "waits for a failover")
	nodes := startCluster(t, 3)
	first := nodes[0]
	first.subscribe("t", "s")
	first.publish("t", 0, 5)
	var askers sync.WaitGroup
	moved := make(chan struct{})
	for _, r := range nodes {
		askers.Go(func() {
			for {
				if status, _, body := r.send("GET", topics+"t/stats", ""); status != 200 ||
					!strings.Contains(body, `"msgBacklog":5`) {
					t.Errorf("stats from node %s: %d %s", r.Config.NodeID, status, body)
					return
				}
				select {
				case <-moved:
					return
				default:
				}
			}
		})
	}
	for i := range 9 {
		node := fmt.Sprint("n", i%3+1)
		nodes[i%2].move("t", node)
		equal(t, "the owner", nodes[i%2].ownerOf("t"), node)
	}
	close(moved)
	askers.Wait()

	nodes[2].Kill()
	equal(t, "the backlog after the owner's death", first.backlog("t", "s"), 5)
	first.eventually("health names what is wrong", func() bool {
		problems := first.problems()
		return strings.Contains(problems, "node n3 is down") && strings.Contains(problems, "under-replicated")
	})
	first.refuses("GET", "/weir/v1/cluster/health", "", 503, "node n3 is down")
	equal(t, "the ledger's state", first.internalStats("t").Ledgers[0].UnderReplicated, true)

	nodes[1].Kill()
	first.eventually("the last node is not ready", func() bool {
		status, _, _ := first.send("GET", "/readyz", "")
		return status == 503
	})
	first.eventually("health says that there is no leader", func() bool {
		return strings.Contains(first.problems(), "no leader")
	})
	first.refuses("POST", defaultNamespace+"/deduplication?timeout=1", "true", 503, "")
	equal(t, "liveness", first.call("GET", "/healthz", ""), "ok")
	equal(t, "metrics", strings.Contains(first.call("GET", "/metrics", ""), "\nweir_ready 0\n"), true)
}

func TestReplicationPolicy(t *testing.T) {
	brokertest.Slow(t, "waits for a node to restart")
	nodes := startCluster(t, 3)
	r := nodes[0]
	r.move("t", "n2")
	r.ok(r.admin.Namespaces().SetPersistence("public/default", utils.NewPersistencePolicies(3, 2, 2, 0)))
	nodes[1].Restart()
	r.eventually("the cluster is healthy", func() bool { return r.problems() == "" && nodes[1].problems() == "" })
	shape := func() string {
		ledgers := r.internalStats("t").Ledgers
		last := ledgers[len(ledgers)-1]
		return fmt.Sprintf("%d/%d/%d", len(last.Stores), last.WriteQuorum, last.AckQuorum)
	}
	producer := r.producer("t")
	brokertest.Publish(t, producer, 0, 1)
	equal(t, "the namespace's", shape(), "3/2/2")
	r.ok(r.admin.Topics().SetPersistence(named("t"), utils.PersistenceData{
		BookkeeperEnsemble: 3, BookkeeperWriteQuorum: 3, BookkeeperAckQuorum: 3,
	}))
	r.eventually("an open ledger gives way to the topic's policy", func() bool {
		brokertest.Publish(t, producer, 1, 2)
		return shape() == "3/3/3"
	})
}

func TestBundles(t *testing.T) {
	brokertest.Slow(t, "starts a cluster")
	r := start(t)
	r.publish("t", 0, 1)
	r.ok(r.admin.Namespaces().SplitNamespaceBundle("public/default", "0x00000000_0x40000000", false))
	r.call("PUT", defaultNamespace+"/0x40000000_0x80000000/split?splitAlgorithmName=specified_positions_divide",
		"[1073741825]")
	r.call("PUT", defaultNamespace+"/0x80000000_0xc0000000/split?splitAlgorithmName=range_equally_divide&unload=true",
		"")
	equal(t, "bundles", r.call("GET", defaultNamespace+"/bundles", ""),
		`{"boundaries":["0x00000000","0x20000000","0x40000000","0x40000001","0x80000000",`+
			`"0xa0000000","0xc0000000","0xffffffff"],"numBundles":7}`)
	r.ok(r.admin.Namespaces().Unload("public/default"))
	equal(t, "topics still loaded", len(r.Topics.Loaded()), 0)
	brokertest.Expect(t, r.consumer("t", "s"), 0, 1)
	equal(t, "bundles with a topic",
		strings.Count(r.call("GET", "/weir/v1/namespaces/public/default/bundles", ""), `"topics":1`), 1)
	equal(t, "events", strings.Count(r.call("GET", "/weir/v1/cluster", ""), `"kind":"split"`), 3)
}

func TestDrainAndRemove(t *testing.T) {
	brokertest.Slow(t, "waits for nodes to leave")
	nodes := startCluster(t, 4)
	r := nodes[0]
	r.move("t", "n4")
	r.subscribe("t", "s")
	r.publish("t", 0, 5)
	r.call("POST", "/weir/v1/nodes/n4/drain?timeout=50", "")
	if owner := r.ownerOf("t"); owner == "n4" {
		t.Fatal("a drained node still owns a topic")
	}
	// If it led Raft, it first says that there is no leader.
	r.eventually("the node says why it isn't ready", func() bool {
		status, _, answer := nodes[3].send("GET", "/readyz", "")
		equal(t, "status", status, 503)
		return strings.Contains(answer, "draining")
	})
	nodes[3].call("DELETE", "/weir/v1/nodes/n4?timeout=50", "") // a node answers for its own removal
	r.eventually("the rest are healthy", func() bool { return r.problems() == "" })
	equal(t, "copies on the removed node", strings.Count(r.call("GET", topics+"t/internalStats", ""), `"node":""`), 0)
	brokertest.Expect(t, r.consumer("t", "s"), 0, 5)
}

func TestAcceptLoss(t *testing.T) {
	brokertest.Slow(t, "waits for a node to count as down")
	nodes := startCluster(t, 3)
	r := nodes[0]
	r.ok(r.admin.Namespaces().SetPersistence("public/default", utils.NewPersistencePolicies(1, 1, 1, 0)))
	const acceptLoss = "/weir/v1/topics/persistent/public/default/t/accept-loss"
	r.move("t", "n3")
	r.subscribe("t", "s")
	r.publish("t", 0, 5)
	equal(t, "losses of a sound topic", r.call("POST", acceptLoss, ""), "[]")
	r.publish("t", 5, 7)
	holder := r.internalStats("t").Ledgers[1].Stores[0].Node
	lost := nodes[slices.IndexFunc(nodes, func(n *fixture) bool { return n.Config.NodeID == holder })]
	if lost == r {
		r = nodes[1]
	}
	lost.Wipe()
	lost.Launch()
	r.eventually("health names the topic", func() bool { return strings.Contains(r.problems(), "accept-loss") })
	lost.AwaitReady()
	if losses := r.call("POST", acceptLoss, ""); !strings.Contains(losses, `"log":"messages"`) {
		t.Fatalf("the losses are %s", losses)
	}
	r.publish("t", 7, 8)
	if end := r.internalStats("t").EndSequence; end < 8 {
		t.Fatalf("the topic ends at %d, so an id was used twice", end)
	}
	r.eventually("the cluster is healthy", func() bool { return r.problems() == "" })
}
