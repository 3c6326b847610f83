package broker_test

import (
	"flag"
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	pulsarlog "github.com/apache/pulsar-client-go/pulsar/log"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/broker/internal/topic/reclaim"
	"github.com/weir/weir/metadata"
)

var writeFormat2 = flag.Bool("write-format-2", false, "make testdata/format-2 anew with this build")

const (
	format2Archive = "testdata/format-2/data.zip"
	// century is the time after which anything in the fixture may expire or come due.
	century = 100 * 365 * 24 * time.Hour
)

// A storedFeature leaves something on a node's disk, and checks that it is still in effect. Each is stored twice under
// different names: before Raft's snapshot and a clean stop, and after them, just before a crash.
type storedFeature struct {
	name         string
	store, check func(f fixture, name string)
}

var storedFeatures = []storedFeature{
	{"settings", storeSettings, checkSettings},
	{"deduplication", storeDeduplication, checkDeduplication},
	{"roles", storeRoles, checkRoles},
	{"schemas", storeSchemas, checkSchemas},
	{"delays", storeDelays, checkDelays},
	{"compaction", storeCompaction, checkCompaction},
	{"transactions", storeTransactions, checkTransactions},
	{"keys", storeKeys, checkKeys},
	{"subjects", storeSubjects, checkSubjects},
	{"objects", storeObjects, checkObjects},
	{"queue", storeQueue, checkQueue},
	{"consumers", storeConsumers, checkConsumers},
	{"copies", storeCopies, checkCopies},
	{"schedules", storeSchedules, checkSchedules},
}

var fixturePhases = []string{"-stopped", "-crashed"}

// fixture is a node with a client of each protocol.
type fixture struct {
	*testing.T
	node   *brokertest.Node
	pulsar pulsar.Client
	js     jetstream.JetStream
}

func connectFixture(t *testing.T, n *brokertest.Node) fixture {
	client := must(pulsar.NewClient(pulsar.ClientOptions{
		URL: n.PulsarURL(), EnableTransaction: true, OperationTimeout: brokertest.Timeout,
		Logger: pulsarlog.DefaultNopLogger(), MetricsRegisterer: prometheus.NewRegistry(),
	}))
	t.Cleanup(client.Close)
	return fixture{t, n, client, fixtureJetStream(t, n)}
}

func (f fixture) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func (f fixture) propose(commands ...metadata.Command) {
	f.Helper()
	for _, command := range commands {
		f.must(f.node.Group.Propose(brokertest.Context(f), command))
	}
}

// equal compares two values as they are printed.
func (f fixture) equal(what string, got, want any) {
	f.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		f.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func (f fixture) awaitRewrite(name string) {
	f.Helper()
	brokertest.Eventually(f, name+" is rewritten", func() bool {
		return f.node.Group.State().Topic(inDefault + name).Messages.Ledgers[0].Rewritten
	})
}

// awaitSnapshot lengthens Raft's log until the node takes a snapshot.
func (f fixture) awaitSnapshot() {
	for i := range 2100 {
		filler := map[string]string{"filler": strconv.Itoa(i)}
		f.propose(metadata.UpdateProperties{Target: metadata.DefaultNamespace, Set: filler})
	}
	brokertest.Eventually(f, "Raft takes a snapshot", func() bool {
		return f.node.Logs.FilterMessageSnippet("snapshot complete").Len() > 0
	})
}

func makeFormat2(t *testing.T) {
	n := brokertest.New(t, "n1", brokertest.NewCertificate(t).Serve, brokertest.WithTLSPorts, func(n *brokertest.Node) {
		core, logs := observer.New(zap.DebugLevel) // Raft's messages have this level.
		n.Config.Logger, n.Logs, n.Config.Zone = zap.New(core), logs, "west"
		n.Hooks.Store = func(c *store.Config) { c.JournalFileBytes = 256 << 10 }
		n.Hooks.Reclaim = func(c *reclaim.Config) { c.Slack, c.Patience = 16<<10, 100*time.Millisecond }
	})
	restoreInto(t, n)
	for i, phase := range fixturePhases {
		advertiseTLS(n, phase)
		n.Restart()
		f := connectFixture(t, n)
		f.propose(metadata.UpdatePolicies{Target: metadata.DefaultNamespace, Set: fixturePolicies})
		for _, feature := range storedFeatures {
			feature.store(f, feature.name+phase)
		}
		f.pulsar.Close()
		if i == 0 {
			f.awaitSnapshot()
			f.must(n.Close())
		}
	}
	n.Kill()
	saveFixture(t, n, format2Archive)
}

func TestFormat2OpensWhole(t *testing.T) {
	brokertest.Slow(t, "it checks every feature")
	if *writeFormat2 {
		makeFormat2(t)
	}
	t.Parallel()
	n := unpackFixture(t, format2Archive)
	t.Run("node", func(t *testing.T) { checkNodeRecord(t, n) })
	n.Restart()
	if version := n.Group.State().Version(); version != 2 {
		t.Fatalf("the fixture is at version %d", version)
	}
	for _, feature := range storedFeatures {
		for _, phase := range fixturePhases {
			t.Run(feature.name+phase, func(t *testing.T) { feature.check(connectFixture(t, n), feature.name+phase) })
		}
	}
	t.Run("restore", func(t *testing.T) { checkRestore(connectFixture(t, n)) })
	t.Run("count of restores", func(t *testing.T) { checkRestoreCount(connectFixture(t, n)) })
}
