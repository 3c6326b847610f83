package experiments

import (
	"bytes"
	"flag"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest/observer"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/registry"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/metadata"
)

var maxSubscribed = flag.Int("subscribed", 100_000,
	"how many of the unloaded topics have a subscription at most; a start visits each of those")

// cloneTopics leaves a stopped node with topics that each have a retention policy and one message. The first of them
// also have a subscription that has yet to acknowledge it.
//
// A client makes one topic, and the others are copies: their entries go straight to the store, and their commands
// straight to the replica of metadata, from where a snapshot takes them to the disk.
func cloneTopics(t *testing.T, count, subscribed int) *brokertest.Node {
	core, logs := observer.New(zapcore.DebugLevel)
	n := brokertest.Start(t, func(n *brokertest.Node) {
		n.Config.Logger = zap.New(core)
		n.Hooks.Ledger = func(c *ledger.Config) { c.SweepEvery = time.Hour }
		n.Hooks.Registry = func(c *registry.Config) { c.CaughtUp = make(chan struct{}) }
	})
	ctx, state, first := t.Context(), n.Group.State(), topicName(defaultNamespace, 0)
	must(t, useTopic(mustDial(t, n.Config.PulsarAddr), first, batch(1, 128)))
	loaded, err := n.Topics.Open(ctx, naming.Topic(first), false)
	must(t, err)
	loaded.Unload(ctx)
	for _, bundle := range state.Namespace(defaultNamespace).Bundles {
		assignment := metadata.Assignment{Namespace: defaultNamespace, Bundle: bundle, To: n.Config.NodeID}
		must(t, n.Group.Propose(ctx, metadata.AssignBundles{Assignments: []metadata.Assignment{assignment}}))
	}
	kinds, original := []metadata.LogKind{metadata.MessageLog, metadata.StateLog}, state.Topic(first)
	entries := map[metadata.LogKind][]entry.Entry{}
	for _, kind := range kinds {
		read, answer := store.Request{Op: store.OpRead, Store: n.Store.Identity()}, make(chan store.Response)
		read.Ledger = original.Log(kind).Ledgers[0].ID
		n.Store.Do(read, func(r store.Response) { go func() { answer <- r }() })
		for _, record := range (<-answer).Entries {
			entries[kind] = append(entries[kind], bytes.Clone(record.Entry))
		}
	}

	var adds sync.WaitGroup
	window, week := make(chan struct{}, 20_000), &metadata.Retention{Age: 7 * 24 * time.Hour, Bytes: -1}
	copyLog := func(name string, kind metadata.LogKind) {
		l := original.Log(kind).Ledgers[0]
		bundle, _ := state.BundleOf(name)
		ref := metadata.LogRef{Topic: name, Incarnation: state.Topic(name).Incarnation, Kind: kind}
		must(t, state.Apply(metadata.RollLog{Log: ref, Epoch: bundle.Epoch, Token: 1 << 62, Open: &metadata.Opening{
			Stores: l.Stores, WriteQuorum: 1, AckQuorum: 1, FirstTime: l.FirstTime,
		}}))
		id := state.Topic(name).Log(kind).Open().ID
		must(t, state.Apply(metadata.RollLog{Log: ref, Epoch: bundle.Epoch, Version: 1, Token: 1<<62 + id,
			Seal: &metadata.Seal{
				Ledger: id, Entries: l.Entries, Bytes: l.Bytes, EndSequence: l.EndSequence, LastTime: l.LastTime,
			}}))
		for index, e := range entries[kind] {
			window <- struct{}{}
			adds.Add(1)
			add := store.Request{Op: store.OpAdd, Store: l.Stores[0], Ledger: id, Index: int64(index), Entry: e}
			n.Store.Do(add, func(r store.Response) {
				if r.Status != store.OK {
					t.Errorf("an add has status %v: %v", r.Status, r.Err)
				}
				<-window
				adds.Done()
			})
		}
	}
	for i := range count {
		name := topicName(defaultNamespace, i)
		must(t, state.Apply(metadata.CreateTopic{Name: name}))
		must(t, state.Apply(metadata.UpdatePolicies{Target: name, Set: metadata.Policies{Retention: week}}))
		if i > 0 {
			copyLog(name, metadata.MessageLog)
		}
		if i > 0 && i < subscribed {
			copyLog(name, metadata.StateLog)
		}
	}
	adds.Wait()

	logs.TakeAll()
	for logs.FilterMessageSnippet("snapshot complete").Len() == 0 { // That takes enough entries in Raft's log.
		must(t, n.Group.Propose(ctx, metadata.CreateNamespace{Name: defaultNamespace}))
	}
	must(t, n.Close())
	return n
}

// TestUnloaded starts a node on many topics that nobody uses.
func TestUnloaded(t *testing.T) {
	r := begin(t, "Topics", "With a subscription", "Set up in", "Raft's file", "Ready after `kill -9`", "First publish",
		"All backlogs known after", "CPU until then", "Live a topic", "Resident", "Peak resident", "Idle CPU",
		"Idle CPU without topics")
	weir := weirBinary(t)
	bySize(t, []int{100_000, 1_000_000}, func(t *testing.T, size int) {
		topics, started := shrunk(size), time.Now()
		subscribed := min(topics, *maxSubscribed)
		config := cloneTopics(t, topics, subscribed).Config
		setUp := time.Since(started)
		raftFiles, err := filepath.Glob(filepath.Join(config.DataDir, "*", "*.db"))
		must(t, err)
		raftFile, err := os.Stat(raftFiles[0])
		must(t, err)

		blank := startProcesses(t, weir, 1, "--memory-limit", "128MiB")[0]
		empty := blank.memory()
		emptyIdle := idleCPU(shrunk(5*time.Second), blank)[0]
		blank.kill()
		node := &process{
			t: t, name: config.NodeID, logPath: filepath.Join(t.TempDir(), "log"), pulsar: config.PulsarAddr,
			http: config.HTTPAddr, command: []string{
				weir, "serve", "--data-dir", config.DataDir, "--node-id", config.NodeID, "--memory-limit", "128MiB",
				"--peers", config.NodeID + "=" + config.PeerAddr, "--pulsar-addr", config.PulsarAddr,
				"--nats-addr", config.NATSAddr, "--http-addr", config.HTTPAddr,
			},
		}
		node.start()
		t.Cleanup(node.kill)
		node.waitUntilReady()

		ready := node.restart()
		started = time.Now()
		producer := mustProduce(t, node.pulsar, topicName(defaultNamespace, topics-1))
		must(t, producer.fill(1, batch(1, 128)))
		published := time.Since(started)
		must(t, producer.leave())
		profiled, cpu := node.profile("visits", 10*time.Second), node.cpu()
		for node.metric("weir_topics_backlog_unknown") > 0 || node.metric("weir_topics") > 1 {
			time.Sleep(time.Second)
		}
		known, cpu := time.Since(started), node.cpu()-cpu
		profiled()
		if backlog := int(node.metric("weir_backlog_messages")); backlog < subscribed || backlog > subscribed+1 {
			t.Fatalf("the backlogs of %d subscriptions sum to %d", subscribed, backlog)
		}

		full := node.memory() // That collects garbage, so the idle window holds no collection that is left over.
		idle := idleCPU(shrunk(10*time.Second), node)[0]
		r.row("%d | %d | %.0f s | %.0f MiB | %.1f s | %.0f ms | %.0f s | %.0f s | %.0f B | %.0f MiB | %.0f MiB | "+
			"%.1f ms/s | %.1f ms/s",
			topics, subscribed, setUp.Seconds(), float64(raftFile.Size())/miB, ready.Seconds(), millis(published),
			known.Seconds(), cpu.Seconds(), (full.live-empty.live)/float64(topics), full.resident/miB, full.peak/miB,
			idle, emptyIdle)
	})
}
