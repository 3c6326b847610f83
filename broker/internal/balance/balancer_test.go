package balance

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest"

	"github.com/weir/weir/broker/internal/brokertest/cable"
	"github.com/weir/weir/broker/internal/peer"
	"github.com/weir/weir/metadata"
)

const (
	namespace = metadata.DefaultNamespace
	deadline  = time.Minute
)

// member is a balancer over real Raft and real connections, with a host that only records calls.
type member struct {
	*Balancer
	name string
	kill func()

	loads     atomic.Pointer[[]TopicLoad]
	isolated  atomic.Int32
	onRelease atomic.Pointer[func()]
	finished  chan metadata.Node
}

func (m *member) Loads() []TopicLoad { return *m.loads.Load() }
func (m *member) Isolated()          { m.isolated.Add(1) }

func (m *member) Release(context.Context, string, metadata.Bundle) func(metadata.Node) {
	if f := m.onRelease.Load(); f != nil {
		(*f)()
	}
	return func(next metadata.Node) { m.finished <- next }
}

type testCluster struct {
	t       *testing.T
	ctx     context.Context
	members []*member
	cables  map[[2]string]*cable.Cable // by caller and callee
}

// startCluster starts nodes with a very long heartbeat timeout, so that none fails on an overloaded machine.
func startCluster(t *testing.T, size int, limits Limits) *testCluster {
	return startClusterWith(t, size, limits, 2*deadline)
}

func startClusterWith(t *testing.T, size int, limits Limits, silence time.Duration) *testCluster {
	t.Parallel()
	ctx, cancel := context.WithTimeout(t.Context(), deadline)
	t.Cleanup(cancel)
	c := &testCluster{t: t, ctx: ctx, cables: map[[2]string]*cable.Cable{}}
	listeners := map[string]net.Listener{}
	for i := range size {
		listeners[fmt.Sprint("n", i)] = must(net.Listen("tcp", "127.0.0.1:0"))
	}
	for name, listener := range listeners {
		peers := map[string]string{}
		for other := range listeners {
			link := cable.New(t)
			link.Plug(listeners[other].Addr().String())
			c.cables[[2]string{name, other}], peers[other] = link, link.Addr()
		}
		log := zaptest.NewLogger(t, zaptest.Level(zap.InfoLevel)).Named(name)
		transport := must(peer.New(peer.Config{Listener: listener, Node: name, Peers: peers}))
		group := must(metadata.OpenGroup(metadata.GroupConfig{Dir: t.TempDir(), Peers: peers,
			Transport:       transport.Metadata(),
			Self:            metadata.Node{Name: name, Store: "store-" + name, PeerAddr: listener.Addr().String()},
			RecordClusterID: func(string) error { return nil }}))
		m := &member{name: name, finished: make(chan metadata.Node, 2*metadata.MaxBundles)}
		m.loads.Store(new([]TopicLoad))
		m.Balancer = New(Config{Self: name, Group: group, Peers: transport, Host: m, Log: log, Limits: limits,
			StoreHealth: func() StoreHealth { return StoreHealth{LowDisk: name == "n0"} },
			Memory:      func() float64 { return 0 },
			Tuning:      Tuning{Round: 50 * time.Millisecond, Silence: silence, CPU: func() float64 { return 0 }}})
		m.Start()
		m.kill = sync.OnceFunc(func() { m.Close(); group.Close(); transport.Close() })
		t.Cleanup(m.kill)
		c.members = append(c.members, m)
	}
	c.waitUntilAllServe()
	return c
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func (c *testCluster) check(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatal(err)
	}
}

func (c *testCluster) eventually(what string, holds func() bool) {
	c.t.Helper()
	for !holds() {
		select {
		case <-time.After(5 * time.Millisecond):
		case <-c.ctx.Done():
			c.t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func (c *testCluster) waitUntilAllServe() {
	c.t.Helper()
	for _, m := range c.members {
		c.eventually(m.name+" sees all nodes serve", func() bool {
			nodes := m.Status().Nodes
			return m.Ready() == nil && len(nodes) == len(c.members) &&
				!slices.ContainsFunc(nodes, func(n NodeStatus) bool { return !n.Serving })
		})
	}
}

// roles returns the leader and then the others.
func (c *testCluster) roles() (leader, first, second *member) {
	c.eventually("there is a leader", func() bool {
		i := slices.IndexFunc(c.members, func(m *member) bool { return m.group.IsLeader() })
		if i >= 0 {
			leader, first, second = c.members[i], c.members[(i+1)%3], c.members[(i+2)%3]
		}
		return i >= 0
	})
	return leader, first, second
}

func (c *testCluster) owner(asked *member, topic string) Ownership {
	c.t.Helper()
	o, err := asked.Owner(c.ctx, topic)
	c.check(err)
	return o
}

func topicName(i int) string { return fmt.Sprintf("persistent://%s/t%d", namespace, i) }

// give moves a topic's bundle to a node.
func (c *testCluster) give(to *member, topic string) metadata.Bundle {
	c.t.Helper()
	bundle, _ := to.state.BundleOf(topic)
	c.check(to.Unload(c.ctx, namespace, bundle.Lower, to.name))
	bundle, _ = to.state.BundleOf(topic)
	return bundle
}

func TestLookupsAtOnceAgreeAndSpread(t *testing.T) {
	c := startCluster(t, 3, Limits{})
	c.check(c.members[0].group.Propose(c.ctx, metadata.CreateNamespace{Name: "public/wide", Bundles: 30}))
	var lookups sync.WaitGroup
	for i := range 300 {
		lookups.Go(func() {
			topic, answers := fmt.Sprint("persistent://public/wide/t", i), map[string]bool{}
			for j := range 3 {
				o, err := c.members[(i+j)%3].Owner(c.ctx, topic)
				answers[o.Node.Name] = true
				if err != nil || o.Local != (o.Node.Name == c.members[(i+j)%3].name) {
					t.Errorf("got %+v, %v", o, err)
				}
			}
			if len(answers) != 1 {
				t.Errorf("%s has the owners %v", topic, answers)
			}
		})
	}
	lookups.Wait()
	for _, node := range c.members[0].Status().Nodes {
		if node.Bundles == 0 {
			t.Errorf("%s got none of 30 bundles", node.Name)
		}
	}
	_, err := c.members[0].Owner(c.ctx, "persistent://public/missing/t")
	if !metadata.Rejected(err, metadata.NotFound) {
		t.Errorf("a lookup in a missing namespace gave %v", err)
	}
	for _, m := range c.members {
		c.eventually("n0's low disk is known", func() bool { return m.Peer("n0").LowDisk && !m.Peer("n1").LowDisk })
	}
}

func TestLookupIsHeldUntilADeadLeadersBundleHasAnotherOwner(t *testing.T) {
	c := startCluster(t, 3, Limits{})
	leader, first, second := c.roles()
	before := c.give(leader, topicName(0))
	c.check(first.group.Sync(c.ctx))
	leader.kill()
	c.eventually("the reset is noticed", func() bool { return !first.Peer(leader.name).Alive })
	if o := c.owner(first, topicName(0)); o.Node.Name == leader.name || o.Epoch <= before.Epoch {
		t.Errorf("got %+v after the death of %s", o, leader.name)
	}
	c.eventually("both list the move", func() bool {
		return len(first.Events()) > 0 && slices.Equal(first.Events(), second.Events())
	})
}

func TestPartitions(t *testing.T) {
	if testing.Short() {
		t.Skip("waits for heartbeats to time out")
	}
	for name, paths := range map[string]func(leader, victim, third string) [][2]string{
		"whole":          func(l, v, x string) [][2]string { return [][2]string{{l, v}, {v, l}, {x, v}, {v, x}} },
		"bridge":         func(l, v, _ string) [][2]string { return [][2]string{{l, v}, {v, l}} },
		"leader to node": func(l, v, _ string) [][2]string { return [][2]string{{l, v}} },
		"node to leader": func(l, v, _ string) [][2]string { return [][2]string{{v, l}} },
	} {
		t.Run(name, func(t *testing.T) {
			c := startClusterWith(t, 3, Limits{}, 2*time.Second)
			leader, victim, third := c.roles()
			c.give(victim, topicName(0))
			for _, path := range paths(leader.name, victim.name, third.name) {
				c.cables[path].Cut()
			}
			// On a starved machine leadership may pass to the third node, and then the other end is cut off.
			var moved Ownership
			c.eventually("one end is cut off and the bundle is served by the rest", func() bool {
				moved = c.owner(third, topicName(0))
				return victim.isolated.Load() > 0 && moved.Node.Name != victim.name || third.group.IsLeader()
			})
			if _, err := victim.Owner(c.ctx, topicName(0)); !errors.Is(err, ErrIsolated) && !third.group.IsLeader() {
				t.Errorf("a lookup on the node that is cut off gave %v", err)
			}
			for link := range maps.Values(c.cables) {
				link.Mend()
			}
			c.waitUntilAllServe()
			if o := c.owner(victim, topicName(0)); o.Epoch != moved.Epoch {
				t.Errorf("the bundle went on from %+v to %+v", moved, o)
			}
		})
	}
}

func TestMoveHoldsLookupsAndNamesTheNewOwner(t *testing.T) {
	c := startCluster(t, 3, Limits{})
	asked, from, to := c.roles()
	bundle := c.give(from, topicName(0))
	from.onRelease.Store(new(func() {
		ctx, cancel := context.WithTimeout(c.ctx, 20*time.Millisecond)
		defer cancel()
		if o, err := from.Owner(ctx, topicName(0)); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("a lookup during the release gave %+v, %v", o, err)
		}
		if err := asked.Split(c.ctx, namespace, bundle.Lower, 0); err != nil {
			t.Error(err)
		}
	}))
	c.check(asked.Unload(c.ctx, namespace, bundle.Lower, to.name))
	// No name is given if the new owner was too slow to confirm.
	if next := <-from.finished; next.Name != to.name && next.Name != "" {
		t.Errorf("clients were sent to %q", next.Name)
	}
	if got := asked.owned(to.name); len(got) != 2 {
		t.Errorf("want both halves moved, got %+v", got)
	}
	if err := asked.Unload(c.ctx, namespace, bundle.Lower+1, ""); !metadata.Rejected(err, metadata.NotFound) {
		t.Errorf("unloading what is no bundle gave %v", err)
	}
}

func TestFailedMoveLeavesTheBundleWithItsOwner(t *testing.T) {
	c := startCluster(t, 3, Limits{})
	asked, from, to := c.roles()
	bundle := c.give(from, topicName(0))
	from.onRelease.Store(new(func() {
		if err := to.Drain(c.ctx, to.name); err != nil {
			t.Error(err)
		}
	}))
	if err := asked.Unload(c.ctx, namespace, bundle.Lower, to.name); !metadata.Rejected(err, metadata.Conflict) {
		t.Errorf("a move to a node that began to drain gave %v", err)
	}
	if next, o := <-from.finished, c.owner(from, topicName(0)); next.Name != "" || !o.Local {
		t.Errorf("clients were sent to %q, and the owner is %+v", next.Name, o)
	}
}

func TestDrainMovesBundlesAndLeadership(t *testing.T) {
	c := startCluster(t, 3, Limits{})
	leader, first, second := c.roles()
	for _, bundle := range leader.Status().Bundles {
		c.check(leader.Unload(c.ctx, namespace, bundle.Lower, leader.name))
	}
	c.check(first.Drain(c.ctx, leader.name))
	if status := first.Status(); status.Leader == leader.name || len(first.owned(leader.name)) > 0 {
		t.Errorf("after the drain: %+v", status)
	}
	c.check(first.Shutdown(c.ctx))
	if got := first.owned(second.name); len(got) != 4 {
		t.Errorf("want all 4 bundles on the node that is not draining, got %+v", got)
	}
	if err := second.Drain(c.ctx, second.name); !metadata.Rejected(err, metadata.Conflict) {
		t.Errorf("draining the last node gave %v", err)
	}
}

func TestShutdownOfTheOnlyNodeReleasesEverything(t *testing.T) {
	c := startCluster(t, 1, Limits{})
	only := c.members[0]
	c.owner(only, topicName(0))
	c.check(only.Shutdown(c.ctx))
	ctx, cancel := context.WithTimeout(c.ctx, 20*time.Millisecond)
	defer cancel()
	if o, err := only.Owner(ctx, topicName(0)); err == nil || len(only.finished) != 1 {
		t.Errorf("after %d releases a lookup gave %+v", len(only.finished), o)
	}
}

func TestRemoveRefusesWhatIsUnsafe(t *testing.T) {
	c := startCluster(t, 3, Limits{})
	asked, first, second := c.roles()
	refuses := func(node, reason string) {
		t.Helper()
		if err := asked.Remove(c.ctx, node); err == nil || !strings.Contains(err.Error(), reason) {
			t.Errorf("removing %s gave %v, want %q", node, err, reason)
		}
	}
	refuses("stranger", "not a member")
	three := metadata.Policies{Replication: &metadata.Replication{Ensemble: 3, WriteQuorum: 3, AckQuorum: 3}}
	c.check(asked.group.Propose(c.ctx, metadata.UpdatePolicies{Target: namespace, Set: three}))
	refuses(first.name, "needs 3 stores")
	c.check(asked.group.Propose(c.ctx, metadata.UpdatePolicies{Target: namespace, Unset: three}))

	c.give(second, topicName(0))
	second.kill()
	c.eventually("the death is noticed", func() bool { return len(asked.owned(second.name)) == 0 })
	refuses(first.name, "no majority")
	c.check(asked.Remove(c.ctx, second.name))
	if nodes := asked.Status().Nodes; len(nodes) != 2 {
		t.Errorf("got the nodes %+v", nodes)
	}
}

func TestOneNodeSplitsOnTopicsThatAreNotLoaded(t *testing.T) {
	c := startCluster(t, 1, Limits{Topics: 10})
	only := c.members[0]
	overLimit := func(b BundleStatus) bool { return b.Topics > 10 }
	c.check(only.group.Propose(c.ctx, metadata.SetPartitions{Name: topicName(0), Partitions: 300}))
	c.eventually("no bundle is over the limit", func() bool {
		return !slices.ContainsFunc(only.Status().Bundles, overLimit)
	})
	for _, bundle := range only.Status().Bundles {
		if bundle.Topics < 5 {
			t.Errorf("an uneven cut left %+v", bundle)
		}
	}
	c.check(only.group.Propose(c.ctx, metadata.SetPartitions{Name: topicName(0), Partitions: 3000}))
	c.eventually("the namespace has all the bundles it may", func() bool {
		return len(only.Status().Bundles) == metadata.MaxBundles
	})
}

func TestOwnerSplitsOnSessions(t *testing.T) {
	c := startCluster(t, 1, Limits{Sessions: 10})
	only := c.members[0]
	var loads []TopicLoad
	epochs := map[string]uint64{}
	for i := range 40 {
		loads = append(loads, TopicLoad{Name: topicName(i), Sessions: 4})
		epochs[topicName(i)] = c.owner(only, topicName(i)).Epoch
	}
	only.loads.Store(&loads)
	c.eventually("no bundle is over the limit", func() bool {
		status := only.Status()
		return status.Nodes[0].Sessions == 160 &&
			!slices.ContainsFunc(status.Bundles, func(b BundleStatus) bool { return b.Sessions > 10 })
	})
	for topic, epoch := range epochs {
		if o := c.owner(only, topic); o.Epoch != epoch || len(only.finished) > 0 {
			t.Fatalf("a split disturbed %s: epoch %d, then %d", topic, epoch, o.Epoch)
		}
	}
}
