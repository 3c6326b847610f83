package topic_test

import (
	"bytes"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/metadata"
)

// This file has what the tests of holds, maintenance and clocks share.

const year = 365 * 24 * time.Hour

// testNode is a node whose clock a test can set, and whose disk it can damage.
type testNode struct {
	*brokertest.Node
	t    *testing.T
	skew *atomic.Int64
}

// newNodes returns nodes that are not started yet.
func newNodes(t *testing.T, size int, options ...brokertest.Option) ([]testNode, brokertest.Cluster) {
	t.Parallel()
	cluster := brokertest.NewCluster(t, size, options...)
	var nodes []testNode
	for _, n := range cluster {
		s := testNode{n, t, new(atomic.Int64)}
		n.Hooks.WallClock = func() time.Time { return time.Now().Add(time.Duration(s.skew.Load())) }
		nodes = append(nodes, s)
	}
	return nodes, cluster
}

func startNode(t *testing.T, options ...brokertest.Option) testNode {
	nodes, cluster := newNodes(t, 1, options...)
	cluster.Start()
	return nodes[0]
}

// got returns the value, or panics with the error. The panic's trace shows the call that failed.
func got[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func (s testNode) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

func (s testNode) setClock(skew time.Duration) { s.skew.Store(int64(skew)) }

func fullName(name string) naming.Topic { return got(naming.ParseTopic(name)) }

func (s testNode) open(name string) *topic.Topic {
	return got(s.Topics.Open(brokertest.Context(s.t), fullName(name), true))
}

func (s testNode) record(name string) *metadata.Topic {
	return s.Group.State().Topic(string(fullName(name)))
}

func (s testNode) setPolicies(name string, p metadata.Policies) {
	s.must(s.Group.Propose(brokertest.Context(s.t), metadata.UpdatePolicies{Target: string(fullName(name)), Set: p}))
}

func (s testNode) subscribe(name, subscription string, properties map[string]string) {
	s.must(s.open(name).CreateSubscription(brokertest.Context(s.t), subscription, topic.Position{ID: topic.Earliest},
		properties))
}

// publish stores the messages numbered [from, to), each in an entry of its own.
func (s testNode) publish(name string, from, to int) {
	client := brokertest.PulsarClient(s.t, s.PulsarURL())
	defer client.Close()
	brokertest.Publish(s.t,
		brokertest.Producer(s.t, client, pulsar.ProducerOptions{Topic: name, DisableBatching: true}), from, to)
}

func (s testNode) jetStream() jetstream.JetStream {
	conn := got(nats.Connect(s.NATSURL(), nats.Timeout(brokertest.Timeout), nats.NoReconnect()))
	s.t.Cleanup(conn.Close)
	return got(jetstream.New(conn))
}

// seal ends the topic's open ledgers.
func (s testNode) seal(name string) { s.open(name).Unload(brokertest.Context(s.t)) }

func (s testNode) backlog(name, subscription string) int64 {
	for _, stats := range s.open(name).Stats().Subscriptions {
		if stats.Name == subscription {
			return stats.Backlog
		}
	}
	s.t.Fatalf("topic %s has no subscription %q", name, subscription)
	return 0
}

// maintain does a whole round of the topic's maintenance now, and returns the messages that are left.
func (s testNode) maintain(name string, lowDisk bool) int64 {
	s.open(name).Tick(topic.TickInterval, lowDisk)
	s.open(name).Maintain(lowDisk)
	return s.open(name).Stats().Messages
}

func (s testNode) logged(text string) bool { return s.Logs.FilterMessageSnippet(text).Len() > 0 }

// damage stops the node, flips a bit in each stored copy of some texts, and starts it again.
func (s testNode) damage(texts ...string) {
	s.t.Helper()
	s.must(s.Close())
	for _, text := range texts {
		flips := 0
		s.must(filepath.WalkDir(s.Config.DataDir, func(path string, file os.DirEntry, err error) error {
			if err == nil && file.Name() == "metadata" {
				return filepath.SkipDir
			} else if err != nil || file.IsDir() {
				return err
			}
			data := got(os.ReadFile(path))
			if !bytes.Contains(data, []byte(text)) {
				return nil
			}
			flips++
			flipped := append([]byte{text[0] ^ 1}, text[1:]...)
			return os.WriteFile(path, bytes.ReplaceAll(data, []byte(text), flipped), 0o600)
		}))
		if flips == 0 {
			s.t.Fatalf("no file holds %q", text)
		}
	}
	s.Restart()
}

func (s testNode) acceptStateLoss(name string) {
	s.t.Helper()
	losses := got(s.Topics.AcceptLoss(brokertest.Context(s.t), fullName(name), metadata.StateLog))
	if len(losses) == 0 {
		s.t.Fatal("nothing of the state log is lost")
	}
}

// moveTo makes a node the owner of a topic.
func (s testNode) moveTo(name string) {
	s.t.Helper()
	ctx := brokertest.Context(s.t)
	if got(s.Topics.Lookup(ctx, fullName(name))).Local {
		return
	}
	bundle, _ := s.Group.State().BundleOf(string(fullName(name)))
	s.must(s.Balancer.Unload(ctx, metadata.DefaultNamespace, bundle.Lower, s.Config.NodeID))
	waitForOwner([]testNode{s}, name)
}

// waitForOwner returns the one of some nodes that comes to own a topic.
func waitForOwner(nodes []testNode, name string) (owner testNode) {
	brokertest.Eventually(nodes[0].t, "the topic has a new owner", func() bool {
		for _, owner = range nodes {
			if bundle, _ := owner.Group.State().BundleOf(string(fullName(name))); bundle.Owner == owner.Config.NodeID {
				return true
			}
		}
		return false
	})
	return owner
}
