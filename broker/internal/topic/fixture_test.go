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

// site is a node whose clock a test can set, and whose disk it can damage.
type site struct {
	*brokertest.Node
	t    *testing.T
	skew *atomic.Int64
}

// newSites returns nodes that are not started yet.
func newSites(t *testing.T, size int, options ...brokertest.Option) ([]site, brokertest.Cluster) {
	t.Parallel()
	cluster := brokertest.NewCluster(t, size, options...)
	var sites []site
	for _, n := range cluster {
		s := site{n, t, new(atomic.Int64)}
		n.Hooks.WallClock = func() time.Time { return time.Now().Add(time.Duration(s.skew.Load())) }
		sites = append(sites, s)
	}
	return sites, cluster
}

func startSite(t *testing.T, options ...brokertest.Option) site {
	sites, cluster := newSites(t, 1, options...)
	cluster.Start()
	return sites[0]
}

func atBothVersions(t *testing.T, test func(t *testing.T, version ...brokertest.Option)) {
	t.Parallel()
	t.Run("version 1", func(t *testing.T) { test(t, brokertest.AtVersion1) })
	t.Run("version 2", func(t *testing.T) { test(t) })
}

// got fails the test with a panic, whose trace shows the call.
func got[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func (s site) ok(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

func (s site) setClock(skew time.Duration) { s.skew.Store(int64(skew)) }

func fullName(name string) naming.Topic { return got(naming.ParseTopic(name)) }

func (s site) open(name string) *topic.Topic {
	return got(s.Topics.Open(brokertest.Context(s.t), fullName(name), true))
}

func (s site) record(name string) *metadata.Topic {
	return s.Group.State().Topic(string(fullName(name)))
}

func (s site) setPolicies(name string, p metadata.Policies) {
	s.ok(s.Group.Propose(brokertest.Context(s.t), metadata.UpdatePolicies{Target: string(fullName(name)), Set: p}))
}

func (s site) subscribe(name, subscription string, properties map[string]string) {
	s.ok(s.open(name).CreateSubscription(brokertest.Context(s.t), subscription, topic.Position{ID: topic.Earliest},
		properties))
}

// publish stores the messages numbered [from, to), each in an entry of its own.
func (s site) publish(name string, from, to int) {
	client := brokertest.PulsarClient(s.t, s.PulsarURL())
	defer client.Close()
	brokertest.Publish(s.t,
		brokertest.Producer(s.t, client, pulsar.ProducerOptions{Topic: name, DisableBatching: true}), from, to)
}

func (s site) jetStream() jetstream.JetStream {
	conn := got(nats.Connect(s.NATSURL(), nats.Timeout(brokertest.Patience), nats.NoReconnect()))
	s.t.Cleanup(conn.Close)
	return got(jetstream.New(conn))
}

// seal ends the topic's open ledgers.
func (s site) seal(name string) { s.open(name).Unload(brokertest.Context(s.t)) }

func (s site) backlog(name, subscription string) int64 {
	for _, stats := range s.open(name).Stats().Subscriptions {
		if stats.Name == subscription {
			return stats.Backlog
		}
	}
	s.t.Fatalf("topic %s has no subscription %q", name, subscription)
	return 0
}

// maintain does a whole round of the topic's maintenance now, and returns the messages that are left.
func (s site) maintain(name string, lowDisk bool) int64 {
	s.open(name).Tick(topic.TickInterval, lowDisk)
	s.open(name).Maintain(lowDisk)
	return s.open(name).Stats().Messages
}

func (s site) logged(text string) bool { return s.Logs.FilterMessageSnippet(text).Len() > 0 }

// damage stops the node, flips a bit in each stored copy of some texts, and starts it again.
func (s site) damage(texts ...string) {
	s.t.Helper()
	s.ok(s.Close())
	for _, text := range texts {
		flips := 0
		s.ok(filepath.WalkDir(s.Config.DataDir, func(path string, file os.DirEntry, err error) error {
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
			return os.WriteFile(path, bytes.ReplaceAll(data, []byte(text), append([]byte{text[0] ^ 1}, text[1:]...)),
				0o600)
		}))
		if flips == 0 {
			s.t.Fatalf("no file holds %q", text)
		}
	}
	s.Restart()
}

func (s site) acceptStateLoss(name string) {
	s.t.Helper()
	if losses := got(s.Topics.AcceptLoss(brokertest.Context(s.t), fullName(name),
		metadata.StateLog)); len(losses) == 0 {
		s.t.Fatal("nothing of the state log is lost")
	}
}

// moveTo makes a node the owner of a topic.
func (s site) moveTo(name string) {
	s.t.Helper()
	ctx := brokertest.Context(s.t)
	if got(s.Topics.Lookup(ctx, fullName(name))).Local {
		return
	}
	bundle, _ := s.Group.State().BundleOf(string(fullName(name)))
	s.ok(s.Balancer.Unload(ctx, metadata.DefaultNamespace, bundle.Lower, s.Config.NodeID))
	awaitOwner([]site{s}, name)
}

// awaitOwner returns the one of some nodes that comes to own a topic.
func awaitOwner(sites []site, name string) (owner site) {
	brokertest.Eventually(sites[0].t, "the topic has a new owner", func() bool {
		for _, owner = range sites {
			if bundle, _ := owner.Group.State().BundleOf(string(fullName(name))); bundle.Owner == owner.Config.NodeID {
				return true
			}
		}
		return false
	})
	return owner
}
