package metadata

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
)

// These tests use the group's internals. The tests over real connections are in the peer package.

// localNetwork connects groups within the process.
type localNetwork struct{ handlers sync.Map }

type localTransport struct {
	network *localNetwork
	name    string
}

func (localTransport) Bind(string, func(string) string) {}

func (e localTransport) Serve(handler func([]byte) ([]byte, error)) {
	e.network.handlers.Store(e.name, handler)
}

func (e localTransport) Call(_ context.Context, node string, request []byte) ([]byte, error) {
	if handler, ok := e.network.handlers.Load(node); ok {
		return handler.(func([]byte) ([]byte, error))(request)
	}
	return nil, errors.New("no such node")
}

func (b *localNetwork) config(t *testing.T, name string, peers ...string) GroupConfig {
	c := GroupConfig{Dir: t.TempDir(), Self: Node{Name: name, Store: "store-" + name},
		Peers: map[string]string{}, Transport: localTransport{b, name}}
	for _, peer := range peers {
		c.Peers[peer] = peer
	}
	return c
}

func soloConfig(t *testing.T) GroupConfig { return new(localNetwork).config(t, "solo") }

func noError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func errorSays(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want an error with %q", err, text)
	}
}

func openTestGroup(t *testing.T, c GroupConfig) *Group {
	t.Helper()
	g, err := OpenGroup(c)
	noError(t, err)
	t.Cleanup(func() { g.Close() })
	return g
}

func waitUntil(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("never: %s", what)
		}
	}
}

func readyGroup(t *testing.T, g *Group) *Group {
	t.Helper()
	waitUntil(t, "ready", func() bool { return g.Ready() == nil })
	return g
}

func groupTopic(name any) string { return fmt.Sprintf("persistent://public/default/%v", name) }

func TestGroupSendsALongSnapshotAndRestartsFromIt(t *testing.T) {
	t.Parallel()
	c := startTrio(t, 1)
	configs, groups := c.configs, c.groups
	noError(t, groups[2].Close())
	for i := range 5 {
		create := CreateTopic{Name: groupTopic(i), Properties: map[string]string{"p": "v"}}
		noError(t, groups[0].Propose(t.Context(), create))
	}
	// The snapshot needs several chunks. The data goes in a node's record, where no limit on topics applies.
	big := Node{Name: "big", Store: "big", HTTPAddr: strings.Repeat("x", 5<<19)}
	noError(t, groups[0].Propose(t.Context(), RegisterNode{Node: big}))
	for _, g := range groups[:2] {
		noError(t, g.Sync(t.Context()))
		noError(t, g.net.Raft().Snapshot().Error())
	}
	for range 2 {
		g := readyGroup(t, openTestGroup(t, configs[2]))
		held, _ := g.store.Snapshots().List()
		if len(held) != 1 || g.State().Node("big") == nil ||
			!reflect.DeepEqual(g.State().Topic(groupTopic(4)), groups[0].State().Topic(groupTopic(4))) {
			t.Fatalf("the returning node holds %d snapshots and another state", len(held))
		}
		noError(t, g.Close())
	}
	replica, err := ReadReplica(configs[2].Dir)
	noError(t, err)
	if replica.Node != "c" || replica.ClusterID != groups[0].ClusterID() || len(replica.Members) != 3 ||
		replica.State.Topic(groupTopic(4)) == nil {
		t.Fatalf("read %+v", replica)
	}
}

func TestSnapshotWaitsForALogInProportionToTheState(t *testing.T) {
	t.Parallel()
	g := readyGroup(t, openTestGroup(t, soloConfig(t)))
	r := g.net.Raft()
	grow := func(name string, size int) {
		properties := map[string]string{"p": strings.Repeat("x", size)}
		noError(t, g.Propose(t.Context(), CreateTopic{Name: groupTopic(name), Properties: properties}))
	}
	grow("large", 400_000)
	noError(t, r.Snapshot().Error())
	grow("small", 50_000)
	waitUntil(t, "snapshots wait", func() bool { return r.ReloadableConfig().SnapshotThreshold > snapshotEntries })
	grow("enough", 60_000)
	waitUntil(t, "snapshots go on", func() bool { return r.ReloadableConfig().SnapshotThreshold == snapshotEntries })
}

func TestJoinerGetsALogOfLongEntries(t *testing.T) {
	t.Parallel()
	var network localNetwork
	first := readyGroup(t, openTestGroup(t, network.config(t, "a")))
	for i := range 5 {
		node := Node{Name: fmt.Sprint(i), Store: "s", HTTPAddr: strings.Repeat("x", 400<<10)}
		noError(t, first.Propose(t.Context(), RegisterNode{Node: node}))
	}
	if nodes := readyGroup(t, openTestGroup(t, network.config(t, "b", "a"))).State().Nodes(); len(nodes) != 7 {
		t.Fatalf("the joiner knows %d nodes", len(nodes))
	}
}

func batchEntry(t *testing.T, index, session, number uint64, commands ...Command) *raft.Log {
	b := batch{session: session, number: number}
	for _, c := range commands {
		data, err := encodeCommand(c)
		noError(t, err)
		b.commands = append(b.commands, data)
	}
	return &raft.Log{Index: index, Data: b.encode()}
}

func TestRepeatedBatchIsAppliedOnceEvenAfterASnapshot(t *testing.T) {
	node, m := Node{Name: "n", Store: "s"}, newMachine(1, func(err error) { noError(t, err) })
	first := []Command{RegisterNode{Node: node}, SetNodeState{Name: "absent"}}
	m.Apply(batchEntry(t, 1, 7, 1, first...))
	m.Apply(batchEntry(t, 2, 8, 1, RemoveNode{Name: "n", Store: "s"}))
	var snapshot bytes.Buffer
	noError(t, m.snapshot().encode(&snapshot))
	m = newMachine(1, m.report)
	noError(t, m.Restore(io.NopCloser(&snapshot)))
	m.Apply(batchEntry(t, 3, 7, 1, first...))
	rejections := m.outcome(7).Rejections
	if m.state.Node("n") != nil || len(rejections) != 1 || rejections[1].Reason != NotFound {
		t.Fatalf("the repeat took effect, or lost its outcome %v", rejections)
	}
	for i := range uint64(2 * maxSessions) {
		m.Apply(batchEntry(t, 4+i, 100+i, 1))
	}
	if len(m.outcomes) != maxSessions || m.outcome(100+maxSessions).Number != 1 {
		t.Fatalf("%d outcomes are kept, or not the latest", len(m.outcomes))
	}
}

func TestUnreadableEntryStopsTheMachine(t *testing.T) {
	var failure error
	m := newMachine(1, func(err error) { failure = err })
	bad := batchEntry(t, 1, 7, 1, CreateTopic{Name: groupTopic("a")})
	bad.Data[len(bad.Data)-3]++
	m.ApplyBatch([]*raft.Log{bad, batchEntry(t, 2, 7, 2, CreateTopic{Name: groupTopic("b")})})
	errorSays(t, failure, "entry 1")
	if _, err := m.Snapshot(); err == nil || m.state.Topic(groupTopic("b")) != nil {
		t.Fatal("the machine went on past the entry")
	}
}

type futureCommand struct{ RemoveNode }

func (futureCommand) since() (int, string) { return latestVersion + 1, "time travel" }

func TestGroupRefusesWhatItCannotReplicate(t *testing.T) {
	t.Parallel()
	g := readyGroup(t, openTestGroup(t, soloConfig(t)))
	errorSays(t, g.Propose(t.Context(), futureCommand{}), "needs cluster version")
	errorSays(t, g.Propose(t.Context(), CreateTopic{Name: strings.Repeat("x", maxCommandBytes)}), "over the limit")
	noError(t, g.Close())
	errorSays(t, g.Propose(t.Context(), CreateTopic{Name: groupTopic("a")}), "closed")
}

func TestDirectoryMustMatchTheStore(t *testing.T) {
	t.Parallel()
	c := soloConfig(t)
	g := readyGroup(t, openTestGroup(t, c))
	c.ClusterID = g.ClusterID()
	_, err := OpenGroup(c)
	errorSays(t, err, "in use")
	noError(t, g.Close())
	for want, change := range map[string]func(*GroupConfig){
		"holds no metadata": func(c *GroupConfig) { c.Dir = t.TempDir() },
		"belongs to store":  func(c *GroupConfig) { c.Self.Store, c.ClusterID = "wiped", "" },
		"belongs to node":   func(c *GroupConfig) { c.Self.Name = "renamed" },
		"records cluster":   func(c *GroupConfig) { c.ClusterID = "another" },
	} {
		changed := c
		change(&changed)
		_, err := OpenGroup(changed)
		errorSays(t, err, want)
	}
	noError(t, readyGroup(t, openTestGroup(t, c)).Close())

	noError(t, os.Truncate(filepath.Join(c.Dir, "raft.db"), 0))
	_, err = OpenGroup(c)
	errorSays(t, err, "is damaged")
	_, err = ReadReplica(c.Dir)
	errorSays(t, err, "is damaged")
}

func TestFirstStartMayEndBeforeTheStoreKnowsItsCluster(t *testing.T) {
	t.Parallel()
	c, ids, failed := soloConfig(t), make(chan string, 2), make(chan error, 1)
	c.OnFailure = func(err error) { failed <- err }
	c.RecordClusterID = func(id string) error { ids <- id; return errors.New("power cut") }
	g := openTestGroup(t, c)
	errorSays(t, <-failed, "power cut")
	noError(t, g.Close())
	if replica, err := ReadReplica(c.Dir); err != nil || replica.Index != 0 {
		t.Fatalf("Raft began before the store knew: %+v, %v", replica, err)
	}
	c.RecordClusterID = func(id string) error { ids <- id; return nil }
	readyGroup(t, openTestGroup(t, c))
	if first, second := <-ids, <-ids; first != second {
		t.Fatalf("cluster %q became %q", first, second)
	}
}

func TestRaftLoggerFormatsAndDropsRepeats(t *testing.T) {
	core, logs := observer.New(zap.InfoLevel)
	logger := newRaftLogger(t.Context(), zap.New(core)).With("id", 7)
	logger.Info("chatter")
	for range 3 {
		logger.Error("failed", "servers", hclog.Fmt("%d of %d", 1, 3))
	}
	all := logs.All()
	if len(all) != 1 || !reflect.DeepEqual(all[0].ContextMap(), map[string]any{"id": "7", "servers": "1 of 3"}) {
		t.Fatalf("logged %v", all)
	}
}

func FuzzDecodeBatch(f *testing.F) {
	command, _ := encodeCommand(RaiseVersion{Version: 1})
	f.Add(batch{session: 1, number: 2, commands: [][]byte{command, command}}.encode())
	f.Fuzz(func(t *testing.T, data []byte) {
		if b, _, err := decodeBatch(data); err == nil && !bytes.HasPrefix(data, b.encode()) {
			t.Fatalf("%x gave %+v", data, b)
		}
	})
}
