package peer_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest"

	"github.com/weir/weir/broker/internal/brokertest/cable"
	"github.com/weir/weir/broker/internal/peer"
	"github.com/weir/weir/metadata"
)

// The metadata group is tested here over the real transport, which its own package may not import.

const testTimeout = time.Minute

func eventually(t testing.TB, check func() error) {
	t.Helper()
	for deadline := time.Now().Add(testTimeout); ; time.Sleep(2 * time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatal(err)
		}
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func testContext(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), testTimeout)
	t.Cleanup(cancel)
	return ctx
}

// node is a group and its transport, and what a store would keep between starts. Peers reach it through its proxy,
// which keeps one address while the node's own port changes at each start.
type node struct {
	*metadata.Group
	t          testing.TB
	name       string
	dir, store string
	cluster    atomic.Pointer[string]
	peers      map[string]string
	maxVersion int
	proxy      *cable.Cable
	roaming    bool // it advertises its own port, not its proxy
	transport  *peer.Transport
	failed     chan error
}

func newNode(t testing.TB, name string) *node {
	n := &node{t: t, name: name, proxy: cable.New(t)}
	n.wipe()
	t.Cleanup(n.stop)
	return n
}

func (n *node) wipe() {
	n.dir, n.store = n.t.TempDir(), rand.Text()
	n.cluster.Store(new(""))
}

func (n *node) list(others ...*node) *node {
	n.peers = map[string]string{n.name: n.proxy.Addr()}
	for _, other := range others {
		n.peers[other.name] = other.proxy.Addr()
	}
	return n
}

func (n *node) start() *node {
	n.t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(n.t, err)
	log := zap.NewNop()
	if _, ok := n.t.(*testing.T); ok {
		log = zaptest.NewLogger(n.t, zaptest.Level(zap.InfoLevel)).Named(n.name)
	}
	n.transport, err = peer.New(peer.Config{Listener: listener, Node: n.name, Peers: n.peers, Log: log})
	must(n.t, err)
	self := metadata.Node{Name: n.name, Store: n.store, PeerAddr: n.proxy.Addr(), MaxVersion: n.maxVersion}
	if n.roaming {
		self.PeerAddr = listener.Addr().String()
	}
	failed := make(chan error, 1)
	n.failed = failed
	n.Group, err = metadata.OpenGroup(metadata.GroupConfig{
		Dir: n.dir, Self: self, Peers: n.peers, Transport: n.transport.Metadata(), Log: log,
		ClusterID:       *n.cluster.Load(),
		RecordClusterID: func(id string) error { n.cluster.Store(&id); return nil },
		OnFailure:       func(err error) { failed <- err },
	})
	must(n.t, err)
	n.proxy.Plug(listener.Addr().String())
	return n
}

func (n *node) stop() {
	if n.Group != nil {
		n.proxy.Plug("")
		must(n.t, n.Close())
		must(n.t, n.transport.Close())
		n.Group = nil
	}
}

func (n *node) failure() error {
	select {
	case err := <-n.failed:
		return err
	case <-time.After(testTimeout):
		return fmt.Errorf("%s never failed: %w", n.name, n.Ready())
	}
}

func topic(name any) string { return fmt.Sprintf("persistent://public/default/%v", name) }

func (n *node) create(name any) {
	n.t.Helper()
	must(n.t, n.Propose(testContext(n.t), metadata.CreateTopic{Name: topic(name)}))
	n.expect(name)
}

func (n *node) expect(name any) {
	n.t.Helper()
	if n.State().Topic(topic(name)) == nil {
		n.t.Fatalf("%s lacks topic %v", n.name, name)
	}
}

func blankNodes(t testing.TB, count int) []*node {
	nodes := make([]*node, count)
	for i := range nodes {
		nodes[i] = newNode(t, fmt.Sprintf("n%d", i+1))
	}
	for _, n := range nodes {
		n.list(nodes...)
	}
	return nodes
}

func startCluster(t testing.TB, count int) []*node {
	nodes := blankNodes(t, count)
	for _, n := range nodes {
		n.start()
	}
	waitReady(nodes...)
	return nodes
}

func waitReady(nodes ...*node) {
	for _, n := range nodes {
		n.t.Helper()
		eventually(n.t, n.Ready)
	}
}

// splitLeader returns the leader and the other nodes.
func splitLeader(nodes []*node) (leader *node, rest []*node) {
	eventually(nodes[0].t, func() error {
		i := slices.IndexFunc(nodes, func(n *node) bool { return n.IsLeader() })
		if i < 0 {
			return fmt.Errorf("no leader: %w", nodes[0].Ready())
		}
		leader, rest = nodes[i], slices.Delete(slices.Clone(nodes), i, i+1)
		return nil
	})
	return leader, rest
}

// waitMembers waits until each node sees just these nodes, in Raft and in the state.
func waitMembers(votes int, nodes ...*node) {
	for _, n := range nodes {
		n.t.Helper()
		eventually(n.t, func() error {
			members, registered, voting := n.Members(), n.State().Nodes(), 0
			same := len(members) == len(nodes) && len(registered) == len(nodes)
			for _, m := range members {
				known := n.State().Node(m.Name)
				same = same && known != nil && known.Store == m.Store &&
					slices.ContainsFunc(nodes, func(n *node) bool { return n.store == m.Store })
				if m.Voter {
					voting++
				}
			}
			if !same || voting != votes {
				return fmt.Errorf("%s sees members %v and %d registered nodes", n.name, members, len(registered))
			}
			return nil
		})
	}
}
