package peer_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/brokertest/cable"
	"github.com/weir/weir/metadata"
)

func (n *node) waitUnready(reason string) {
	n.t.Helper()
	eventually(n.t, func() error {
		if err := n.Ready(); err == nil || !strings.Contains(err.Error(), reason) {
			return fmt.Errorf("%s gives %w, want %q", n.name, err, reason)
		}
		return nil
	})
}

func TestOneNodeKeepsItsStateAndRaisesItsEpochsAtEachStart(t *testing.T) {
	t.Parallel()
	n := newNode(t, "solo").start()
	waitReady(n)
	n.create("a")
	bundle, _ := n.State().BundleOf(topic("a"))
	assignment := metadata.Assignment{Namespace: metadata.DefaultNamespace, Bundle: bundle, To: "solo"}
	must(t, n.Propose(testContext(t), metadata.AssignBundles{Assignments: []metadata.Assignment{assignment}}))
	before, _ := n.State().BundleOf(topic("a"))
	n.stop()
	waitReady(n.start())
	n.expect("a")
	if after, _ := n.State().BundleOf(topic("a")); after.Owner != "solo" || after.Epoch <= before.Epoch {
		t.Fatalf("bundle went from %#v to %#v", before, after)
	}
	must(t, n.HandOver(testContext(t)))
	if err := n.Remove(testContext(t), "solo"); !metadata.Rejected(err, metadata.Conflict) {
		t.Fatalf("removing the only node: %v", err)
	}
}

func TestFoundersWaitForAllInAnyOrder(t *testing.T) {
	t.Parallel()
	for _, order := range [][]int{{0, 1, 2}, {2, 1, 0}, {2, 0, 1}} {
		nodes := blankNodes(t, 3)
		first, second, last := nodes[order[0]].start(), nodes[order[1]].start(), nodes[order[2]]
		first.waitUnready(last.name)
		second.waitUnready(last.name)
		last.start()
		for _, n := range nodes {
			waitReady(n)
			size := len(n.State().Nodes())
			if size != 3 || *n.cluster.Load() == "" || n.ClusterID() != nodes[0].ClusterID() {
				t.Fatalf("%s is ready in cluster %q of %d nodes", n.name, n.ClusterID(), size)
			}
		}
		waitMembers(3, nodes...)
	}
}

func TestOverlappingPeerListsFoundNothing(t *testing.T) {
	t.Parallel()
	nodes := blankNodes(t, 3)
	nodes[0].list(nodes[2]).start()
	nodes[1].list(nodes[2]).start()
	nodes[2].start()
	for _, n := range nodes {
		n.waitUnready("founders must agree")
	}
}

func TestConcurrentProposalsGetTheirOwnOutcomes(t *testing.T) {
	t.Parallel()
	nodes := startCluster(t, 3)
	ctx := testContext(t)
	var proposers sync.WaitGroup
	for i := range 900 {
		proposers.Go(func() {
			n, name := nodes[i%3], topic(i)
			if i%2 == 1 {
				name = fmt.Sprintf("persistent://public/missing%d/t", i)
			}
			err := n.Propose(ctx, metadata.CreateTopic{Name: name})
			missing := fmt.Sprintf("missing%d\"", i)
			if i%2 == 1 && (!metadata.Rejected(err, metadata.NotFound) || !strings.Contains(err.Error(), missing)) {
				t.Errorf("%s: %v", name, err)
			}
			other := nodes[(i+1)%3]
			if i%2 == 0 && (err != nil || other.Sync(ctx) != nil || other.State().Topic(name) == nil) {
				t.Errorf("%s is not on %s after Sync: %v", name, other.name, err)
			}
		})
	}
	proposers.Wait()
}

func TestProposalsOutliveTheLeader(t *testing.T) {
	if testing.Short() {
		t.Skip("waits for Raft's timeouts")
	}
	t.Parallel()
	nodes := startCluster(t, 3)
	for round := range 2 {
		leader, rest := splitLeader(nodes)
		leader.stop()
		rest[0].create(round)
		waitReady(leader.start())
		leader.expect(round)
	}
}

func TestCutOffLeaderCannotSyncAndRejoins(t *testing.T) {
	if testing.Short() {
		t.Skip("waits for Raft's timeouts")
	}
	t.Parallel()
	nodes := blankNodes(t, 3)
	links := map[[2]*node]*cable.Cable{}
	for _, from := range nodes {
		for _, to := range nodes {
			link := cable.New(t)
			link.Plug(to.proxy.Addr())
			from.peers[to.name], links[[2]*node{from, to}] = link.Addr(), link
		}
		from.start()
	}
	waitReady(nodes...)
	leader, rest := splitLeader(nodes)
	for ends, link := range links {
		if slices.Contains(ends[:], leader) {
			link.Cut()
		}
	}
	ctx, cancel := context.WithCancel(t.Context())
	synced := make(chan error)
	go func() { synced <- leader.Sync(ctx) }()
	rest[0].create("beyond")
	leader.waitUnready("no leader")
	cancel()
	if err := <-synced; !errors.Is(err, context.Canceled) {
		t.Fatalf("Sync on a cut-off leader: %v", err)
	}
	for _, link := range links {
		link.Mend()
	}
	must(t, leader.Sync(testContext(t)))
	leader.expect("beyond")
}

func TestWipedNodeReplacesItsFormerSelf(t *testing.T) {
	t.Parallel()
	nodes := startCluster(t, 3)
	wiped := nodes[0] // the one that would found a cluster
	wiped.create("kept")
	wiped.stop()
	former := newNode(t, wiped.name).list(nodes[1:]...)
	former.dir, former.store = wiped.dir, wiped.store
	wiped.wipe()
	waitReady(wiped.start())
	wiped.expect("kept")
	if !slices.Contains(wiped.Members(), metadata.Member{Name: wiped.name, Store: wiped.store, Voter: true}) {
		t.Fatalf("ready without a vote: %v", wiped.Members())
	}
	waitMembers(3, nodes...)
	wiped.stop()
	if err := former.start().failure(); !errors.Is(err, metadata.ErrRemoved) {
		t.Fatalf("the former disk came back: %v", err)
	}
}

func TestNameOfARunningMemberIsRefused(t *testing.T) {
	t.Parallel()
	nodes := startCluster(t, 2)
	leader, rest := splitLeader(nodes)
	newNode(t, rest[0].name).list(leader).start().waitUnready("named")
	newNode(t, leader.name).list(rest[0]).start().waitUnready("named")
	waitMembers(2, nodes...)
}

func TestOneNodeGrowsAndMembersFindEachOtherUnlisted(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes seconds")
	}
	t.Parallel()
	first := newNode(t, "z")
	first.roaming = true
	waitReady(first.start())
	first.create("old")
	first.stop()
	first.start()
	second := newNode(t, "b").list(first).start()
	third := newNode(t, "a").list(first).start()
	waitReady(first, second, third)
	waitMembers(3, first, second, third)
	third.expect("old")

	// The two that are left list only the node that is gone.
	first.stop()
	second.stop()
	third.stop()
	waitReady(second.start(), third.start())
	second.create("new")
	// It returns on a port that nobody knows, and lists nobody.
	waitReady(first.start())
	first.expect("new")
}

func TestFiveVoteAndASpareIsPromoted(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes seconds")
	}
	t.Parallel()
	nodes := startCluster(t, 5)
	spare := newNode(t, "spare").list(nodes[4]).start()
	waitReady(spare)
	waitMembers(5, append(nodes, spare)...)
	nodes[0].stop()
	must(t, spare.Remove(testContext(t), nodes[0].name))
	waitMembers(5, append(nodes[1:], spare)...)
}

func TestRemovedNodeSaysSo(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes seconds")
	}
	t.Parallel()
	leader, rest := splitLeader(startCluster(t, 3))
	must(t, leader.Remove(testContext(t), leader.name))
	for range 2 {
		if err := leader.failure(); !errors.Is(err, metadata.ErrRemoved) {
			t.Fatal(err)
		}
		leader.stop()
		leader.start()
	}
	waitMembers(2, rest...)
	must(t, rest[0].Remove(testContext(t), leader.name))
	must(t, rest[0].Remove(testContext(t), rest[1].name))
	waitMembers(1, rest[0])
	rest[0].create("alone")
}

func TestRemoveKeepsAMajority(t *testing.T) {
	if testing.Short() {
		t.Skip("waits for Raft's timeouts")
	}
	t.Parallel()
	leader, rest := splitLeader(startCluster(t, 3))
	rest[0].stop()
	if err := leader.Remove(testContext(t), rest[1].name); !metadata.Rejected(err, metadata.Conflict) {
		t.Fatalf("removing one of the last two running voters: %v", err)
	}
	leader.create("still works")
}

func TestHandOverPassesOverADeadVoter(t *testing.T) {
	if testing.Short() {
		t.Skip("waits for Raft's timeouts")
	}
	t.Parallel()
	leader, rest := splitLeader(startCluster(t, 3))
	rest[0].stop()
	leader.create("a")
	eventually(t, func() error {
		if err := leader.HandOver(testContext(t)); err != nil || rest[1].IsLeader() {
			return err
		}
		return errors.New("the running follower does not lead")
	})
	leader.create("b")
}

// refuseUpgrade checks that an upgrade through the node is refused for that reason.
func (n *node) refuseUpgrade(reason string) {
	n.t.Helper()
	_, to, err := n.Upgrade(testContext(n.t))
	if !metadata.Rejected(err, metadata.Conflict) || !strings.Contains(err.Error(), reason) ||
		to != 1 || n.State().Version() != 1 {
		n.t.Fatalf("the upgrade gave version %d and %v, want a refusal with %q", to, err, reason)
	}
}

func TestANewClusterStartsAtTheHighestVersionOfAllItsFounders(t *testing.T) {
	t.Parallel()
	for _, want := range []int{1, 2} {
		nodes := blankNodes(t, 3)
		nodes[2].maxVersion = want
		for _, n := range nodes {
			n.start()
		}
		waitReady(nodes...)
		if got := nodes[0].State().Version(); got != want {
			t.Errorf("a founder understands version %d, and the cluster starts at %d", want, got)
		}
	}
}

func TestOnlyAnUpgradeThatEveryNodeAnswersRaisesTheVersion(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes seconds")
	}
	t.Parallel()
	nodes := blankNodes(t, 3)
	for _, n := range nodes {
		n.maxVersion = 1
		n.start()
	}
	waitReady(nodes...)
	for i, n := range nodes {
		n.create(i)
		if i > 0 {
			nodes[0].refuseUpgrade("node " + n.name + " understands versions up to 1")
		}
		must(t, n.HandOver(testContext(t)))
		n.stop()
		n.maxVersion = 2
		waitReady(n.start())
	}
	// The state says that n3 understands version 2, but it may have been stopped to be rolled back.
	nodes[2].stop()
	nodes[0].refuseUpgrade("node n3 doesn't answer")
	waitReady(nodes[2].start())
	err := nodes[0].Propose(testContext(t), metadata.RaiseVersion{Version: 2})
	if !metadata.Rejected(err, metadata.Invalid) {
		t.Fatalf("a proposal to raise the version gave %v", err)
	}
	for _, wantFrom := range []int{1, 2} {
		if from, to, err := nodes[wantFrom].Upgrade(testContext(t)); from != wantFrom || to != 2 || err != nil {
			t.Fatalf("the upgrade went from %d to %d with %v, want from %d to 2", from, to, err, wantFrom)
		}
	}
	must(t, nodes[0].Sync(testContext(t)))
	old := newNode(t, "old")
	old.maxVersion = 1
	old.list(nodes[0]).start().waitUnready("upgrade it")
	nodes[0].stop()
	nodes[0].maxVersion = 1
	if err := nodes[0].start().failure(); !strings.Contains(err.Error(), "upgrade it") {
		t.Fatal(err)
	}
}

func TestRecoveryFromALostMajority(t *testing.T) {
	t.Parallel()
	nodes := startCluster(t, 3)
	survivor, second, lost := nodes[0], nodes[1], nodes[2]
	survivor.create("known")
	survivor.stop()
	lost.create("unknown")
	used := lost.State().Topic(topic("unknown")).Incarnation
	second.stop()
	lost.stop()

	before, err := metadata.RecoverReplica(survivor.dir)
	must(t, err)
	if len(before.Members) != 3 || len(before.State.Nodes()) != 3 {
		t.Fatalf("reported %+v", before)
	}
	waitReady(survivor.start())
	waitMembers(1, survivor)
	survivor.expect("known")
	survivor.create("fresh")
	if id := survivor.State().Topic(topic("fresh")).Incarnation; id <= used {
		t.Fatalf("incarnation %d follows %d", id, used)
	}

	lost.start().waitUnready("another cluster")
	must(t, metadata.ResetReplica(second.dir))
	waitReady(second.start())
	waitMembers(2, survivor, second)
	second.expect("fresh")
	if second.State().Topic(topic("unknown")) != nil {
		t.Fatal("the reset node kept its own history")
	}
}

func BenchmarkFirstStart(b *testing.B) {
	for b.Loop() {
		n := newNode(b, "solo").start()
		<-n.Registered()
		n.stop()
	}
}

func BenchmarkProposeOnFollower(b *testing.B) {
	_, rest := splitLeader(startCluster(b, 3))
	for i := 0; b.Loop(); i++ {
		rest[0].create(i)
	}
}

func BenchmarkCreate10000Topics(b *testing.B) {
	_, rest := splitLeader(startCluster(b, 3))
	for round := 0; b.Loop(); round++ {
		var proposers sync.WaitGroup
		for i := range 10_000 {
			proposers.Go(func() {
				err := rest[0].Propose(b.Context(), metadata.CreateTopic{Name: topic(round*10_000 + i)})
				if err != nil {
					b.Error(err)
				}
			})
		}
		proposers.Wait()
	}
}

// BenchmarkFailover reports the time from the leader's end to the next commit, and from its
// return to its readiness.
func BenchmarkFailover(b *testing.B) {
	nodes := startCluster(b, 3)
	var outages, returns []time.Duration
	for i := 0; b.Loop(); i++ {
		leader, rest := splitLeader(nodes)
		began := time.Now()
		leader.stop()
		rest[0].create(i)
		outages, began = append(outages, time.Since(began)), time.Now()
		waitReady(leader.start())
		returns = append(returns, time.Since(began))
	}
	slices.Sort(outages)
	b.ReportMetric(outages[len(outages)/2].Seconds(), "median-outage-s")
	b.ReportMetric(slices.Max(outages).Seconds(), "worst-outage-s")
	b.ReportMetric(slices.Max(returns).Seconds(), "worst-return-s")
}
