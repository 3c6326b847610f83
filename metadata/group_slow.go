package metadata

import (
	"slices"
	"time"

	"github.com/hashicorp/raft"
	"go.uber.org/zap"
)

const (
	diskWatchInterval = 100 * time.Millisecond
	// A leader gives way only to voters that store entries this many times as fast as it does. So
	// leadership stays put when all disks are slow.
	quickerBy = 4
	// The election timeout doubles for each failed election after the first, up to this many times.
	maxElectionDoublings = 5
)

// watchDisks keeps slow disks from holding the group up.
func (g *Group) watchDisks() {
	r := g.net.Raft()
	// ledTerm is the last term in which this node knew of a leader. yieldedTerm is the last in which it handed
	// over.
	ledTerm, yieldedTerm := r.CurrentTerm(), uint64(0)
	for sleep(g.ctx, diskWatchInterval) {
		term := r.CurrentTerm()
		if _, leader := r.LeaderWithID(); leader != "" {
			ledTerm = term
		}
		if err := g.paceElections(term - ledTerm); err != nil {
			g.stop(err)
		}
		// The request names no term, so a second one could unseat the leader that the first one made.
		if term != yieldedTerm && g.IsLeader() && g.yieldIfSlow() {
			yieldedTerm = term
		}
	}
}

// paceElections lengthens the election timeout while elections keep failing. A vote takes three writes to the disk,
// so on slow disks no election would finish within the usual timeout. A new term begins only after a majority has
// agreed to hold an election, so a node that is merely cut off keeps its timeout.
func (g *Group) paceElections(leaderlessTerms uint64) error {
	doublings := min(max(leaderlessTerms, 1)-1, maxElectionDoublings)
	return g.reconfigure(func(config *raft.ReloadableConfig) {
		config.ElectionTimeout = config.HeartbeatTimeout << doublings
	})
}

// yieldIfSlow asks another voter to lead if this leader's disk is slow, and reports whether it did.
// Raft writes an entry on the leader before it sends it, so that one disk delays every commit.
func (g *Group) yieldIfSlow() bool {
	own, slow := g.store.Slow()
	if !slow {
		return false
	}
	last, _ := g.store.LastIndex() // the log is in memory
	quick := slices.DeleteFunc(g.responsiveVoters(), func(id raft.ServerID) bool {
		took, current := g.net.AppendTime(id, last)
		return !current || took*quickerBy > own
	})
	// Unless the quick voters are a majority, commits would wait for a slow disk under any leader.
	if len(quick) <= len(voters(g.servers()))/2 {
		return false
	}
	successor := g.pickSuccessor(quick)
	if g.net.AskToLead(successor) != nil {
		return false
	}
	g.log.Warn("this node's disk is slow, so it hands over the metadata's leadership",
		zap.Duration("write", own), zap.String("to", nameOf(successor)))
	return true
}
