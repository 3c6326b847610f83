package metadata

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"

	"github.com/weir/weir/metadata/internal/raftnet"
)

var lossySeeds = flag.Int("lossy.seeds", 2, "how many seeds TestGroupConvergesOverALossyNetwork runs")

var errMessageLost = errors.New("the test lost this message")

// interceptor handles each message between two groups. It may call deliver any number of times.
type interceptor func(from, to string, m *raftnet.Message, deliver func() ([]byte, error)) ([]byte, error)

// trio is three groups that keep few entries behind a snapshot, on a network whose messages a test can intercept.
type trio struct {
	t         *testing.T
	configs   [3]GroupConfig
	groups    [3]*Group
	intercept atomic.Pointer[interceptor]
	// beforeWrite holds, for each group, what runs before a write to its log.
	beforeWrite [3]atomic.Pointer[func()]
	topics      int
}

type interceptedTransport struct {
	localTransport
	trio *trio
}

func (e interceptedTransport) Call(ctx context.Context, node string, data []byte) ([]byte, error) {
	deliver := func() ([]byte, error) {
		type answer struct {
			data []byte
			err  error
		}
		answered := make(chan answer, 1)
		go func() {
			data, err := e.localTransport.Call(ctx, node, data)
			answered <- answer{data, err}
		}()
		select {
		case a := <-answered:
			return a.data, a.err
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	intercept, r := e.trio.intercept.Load(), request{Raft: new(raftnet.Message)}
	if intercept == nil || json.Unmarshal(data, &r) != nil {
		return deliver()
	}
	return (*intercept)(e.name, node, r.Raft, deliver)
}

func startTrio(t *testing.T, trailingLogs uint64) *trio {
	c, network := &trio{t: t}, new(localNetwork)
	for i, name := range []string{"a", "b", "c"} {
		config := network.config(t, name, "a", "b", "c")
		config.Transport = interceptedTransport{localTransport{network, name}, c}
		config.tune = func(c *raft.Config) { c.TrailingLogs = trailingLogs }
		config.BeforeWrite = func() {
			if hook := c.beforeWrite[i].Load(); hook != nil {
				(*hook)()
			}
		}
		c.configs[i], c.groups[i] = config, openTestGroup(t, config)
	}
	for _, g := range c.groups {
		readyGroup(t, g)
	}
	return c
}

func (c *trio) setInterceptor(m interceptor) { c.intercept.Store(&m) }

func (c *trio) name(i int) string { return c.configs[i].Self.Name }

// roles returns the index of the leader, and then those of the followers.
func (c *trio) roles() (leader, second, third int) {
	waitUntil(c.t, "there is a leader", func() bool {
		leader = slices.IndexFunc(c.groups[:], (*Group).IsLeader)
		return leader >= 0
	})
	return leader, (leader + 1) % 3, (leader + 2) % 3
}

func (c *trio) cutOff(i int) {
	c.setInterceptor(func(from, to string, _ *raftnet.Message, deliver func() ([]byte, error)) ([]byte, error) {
		if from == c.name(i) || to == c.name(i) {
			return nil, errMessageLost
		}
		return deliver()
	})
}

func (c *trio) restart(i int) {
	noError(c.t, c.groups[i].Close())
	c.groups[i] = openTestGroup(c.t, c.configs[i])
}

// commit creates topics through one group, each in an entry of its own.
func (c *trio) commit(through, count int) {
	c.t.Helper()
	ctx, cancel := context.WithTimeout(c.t.Context(), time.Minute)
	defer cancel()
	for range count {
		c.topics++
		noError(c.t, c.groups[through].Propose(ctx, CreateTopic{Name: groupTopic(c.topics)}))
	}
}

func (c *trio) snapshot(places ...int) {
	for _, i := range places {
		c.commit(i, 1)
		noError(c.t, c.groups[i].net.Raft().Snapshot().Error())
	}
}

// writeUncommitted cuts a leader off and makes it write entries that will never be committed.
func (c *trio) writeUncommitted(leader, count int) {
	c.cutOff(leader)
	g := c.groups[leader]
	for i := range uint64(count) {
		g.net.Raft().Apply(batchEntry(c.t, 0, 1, i+1, CreateTopic{Name: groupTopic(fmt.Sprint("stale-", i))}).Data, 0)
	}
	waitUntil(c.t, "the leader steps down", func() bool { return !g.IsLeader() })
}

// converge waits until every group has all topics that were committed, and no other.
func (c *trio) converge() {
	c.t.Helper()
	for i, g := range c.groups {
		waitUntil(c.t, c.name(i)+" catches up", func() bool { return g.State().Topic(groupTopic(c.topics)) != nil })
		got := g.State().Topics("")
		if len(got) != c.topics || !reflect.DeepEqual(got, c.groups[0].State().Topics("")) {
			c.t.Fatalf("%s has %d topics of %d, or they differ from a's", c.name(i), len(got), c.topics)
		}
	}
}

func TestFollowerCatchesUpWhenTheAnswerAfterASnapshotIsLost(t *testing.T) {
	t.Parallel()
	c := startTrio(t, 1)
	leader, second, behind := c.roles()
	c.cutOff(behind)
	c.commit(leader, 5)
	c.snapshot(leader, second)
	c.commit(leader, 2)
	var installed, lost atomic.Bool
	c.setInterceptor(func(_, to string, m *raftnet.Message, deliver func() ([]byte, error)) ([]byte, error) {
		answer, err := deliver()
		switch {
		case to != c.name(behind):
		case m.Chunk != nil && m.Chunk.Request != nil:
			installed.Store(true)
		case installed.Load() && m.Append != nil && len(m.Append.Entries) > 0 && !lost.Swap(true):
			return nil, errMessageLost
		}
		return answer, err
	})
	waitUntil(t, "the answer is lost", lost.Load)
	noError(t, c.groups[second].Close())
	c.commit(leader, 1)
}

// The former leader's entries reach past the snapshot that replaces them.
func TestFollowerCatchesUpPastEntriesThatWereNeverCommitted(t *testing.T) {
	if testing.Short() {
		t.Skip("waits for several elections")
	}
	t.Parallel()
	for _, restart := range []bool{false, true} {
		t.Run(fmt.Sprint("restart ", restart), func(t *testing.T) {
			t.Parallel()
			c := startTrio(t, 1)
			former, second, third := c.roles()
			c.writeUncommitted(former, 20)
			c.commit(second, 4)
			c.snapshot(second, third)
			c.sendOnlySnapshot(former)
			if restart {
				c.restart(former)
			}
			c.intercept.Store(nil)
			c.commit(second, 1)
			c.converge()
		})
	}
}

// sendOnlySnapshot lets no entries reach a group that is cut off, and returns once it has a snapshot.
// The leader is still repeating an append from before its own snapshot, which would mend the log.
func (c *trio) sendOnlySnapshot(i int) {
	store := c.groups[i].store
	c.setInterceptor(func(_, to string, m *raftnet.Message, deliver func() ([]byte, error)) ([]byte, error) {
		switch {
		case to != c.name(i) || m.Append == nil || m.Append.PrevLogEntry == 0:
			return deliver()
		case store.SnapshotSize() == 0:
			return json.Marshal(raft.AppendEntriesResponse{NoRetryBackoff: true})
		}
		return nil, errMessageLost
	})
	waitUntil(c.t, "the snapshot arrives", func() bool { return store.SnapshotSize() > 0 })
}

// Raft keeps the entries behind a snapshot that it installs, and as a leader would pass them on as committed.
func TestInstalledSnapshotLeavesNoUncommittedEntryBehindIt(t *testing.T) {
	t.Parallel()
	c := startTrio(t, 10)
	former, second, third := c.roles()
	c.writeUncommitted(former, 3)
	c.commit(second, 20)
	c.snapshot(second, third)
	c.sendOnlySnapshot(former)
	c.intercept.Store(nil)
	c.commit(second, 1)
	c.converge()
	store := c.groups[former].store
	last, _ := store.LastIndex()
	for index := range last {
		var log raft.Log
		if store.GetLog(index, &log) == nil && strings.Contains(string(log.Data), "stale-") {
			t.Fatalf("entry %d was never committed, and is still in the log", index)
		}
	}
}

func TestLongSnapshotGetsThroughWhenEachChunkLosesAnAnswer(t *testing.T) {
	t.Parallel()
	c := startTrio(t, 1)
	leader, second, behind := c.roles()
	c.cutOff(behind)
	big := Node{Name: "big", Store: "big", HTTPAddr: strings.Repeat("x", 3<<19)}
	noError(t, c.groups[leader].Propose(t.Context(), RegisterNode{Node: big}))
	c.commit(leader, 3)
	c.snapshot(leader, second)
	var chunks atomic.Int64
	c.setInterceptor(func(_, _ string, m *raftnet.Message, deliver func() ([]byte, error)) ([]byte, error) {
		answer, err := deliver()
		if m.Chunk != nil && chunks.Add(1)%2 == 1 {
			return nil, errMessageLost
		}
		return answer, err
	})
	c.converge()
}

func TestUnknownRaftMessagesAreRefusedByName(t *testing.T) {
	t.Parallel()
	g := readyGroup(t, openTestGroup(t, soloConfig(t)))
	for body, want := range map[string]string{
		`"Gossip":{}`:          `unknown field "Gossip"`,
		`"Append":{"Lease":1}`: `unknown field "Lease"`,
		`"Append":{"Entries":[{"Index":9,"Type":77}]}`: "entry 9 has the unknown type 77",
		`"Append":{"Entries":[null]}`:                  "empty entry",
		`"Vote":{},"PreVote":{}`:                       "this one holds 2",
	} {
		_, err := g.serve(fmt.Appendf(nil, `{"Lineage":%q,"Raft":{"To":%q,%s}}`, g.identity.Load().Lineage, g.id, body))
		errorSays(t, err, want)
	}
	noError(t, g.Propose(t.Context(), CreateTopic{Name: groupTopic("a")}))
}

// The seed picks the faults. Goroutines run freely, so a failure may take several runs to repeat.
func TestGroupConvergesOverALossyNetwork(t *testing.T) {
	if testing.Short() {
		t.Skip("waits for several elections")
	}
	t.Parallel()
	for seed := range uint64(*lossySeeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			script := rand.New(rand.NewPCG(seed, 0))
			c := startTrio(t, script.Uint64N(4))
			lossy := lossyNetwork(seed)
			for range 6 {
				leader, second, third := c.roles()
				away, others := third, []int{leader, second}
				if script.IntN(4) == 0 {
					away, others = leader, []int{second, third}
					c.writeUncommitted(leader, script.IntN(15))
				}
				c.cutOff(away)
				c.commit(others[0], 1+script.IntN(6))
				c.snapshot(others...)
				c.commit(others[1], script.IntN(3))
				c.setInterceptor(lossy)
				c.commit(others[0], 2)
				if script.IntN(3) == 0 {
					c.restart(away)
				}
				c.commit(away, 1)
				if script.IntN(2) == 0 {
					c.snapshot(away)
				}
				c.converge()
			}
		})
	}
}

// lossyNetwork loses requests and answers of every kind, and delivers some requests again later.
func lossyNetwork(seed uint64) interceptor {
	var mu sync.Mutex
	random := rand.New(rand.NewPCG(seed, 1))
	return func(_, _ string, m *raftnet.Message, deliver func() ([]byte, error)) ([]byte, error) {
		mu.Lock()
		fate, delay := random.IntN(10), time.Duration(random.IntN(200))*time.Millisecond
		mu.Unlock()
		if fate == 0 {
			return nil, errMessageLost
		}
		answer, err := deliver()
		if fate <= 2 {
			return nil, errMessageLost
		}
		if fate == 3 && m.To != "" {
			time.AfterFunc(delay, func() { _, _ = deliver() })
		}
		return answer, err
	}
}
