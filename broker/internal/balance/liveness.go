package balance

import (
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/weir/weir/broker/internal/peer"
)

// Liveness is timed in ticks that this node has processed, not by the clock. That way a node that was paused or
// starved of CPU doesn't declare the others down for the time that it missed.
const (
	tick = 250 * time.Millisecond
	// brokenTicks is how long a peer has to accept a connection again after it refused or reset one.
	brokenTicks = 3
)

// link is what this node has learned of a peer from its own heartbeats.
type link struct {
	report  report // the latest; zero until one is heard
	history uint64 // the version of its events that was last merged
	polling bool
	hearsUs bool  // the peer has reported that it hears this node
	err     error // why the connection broke, until the peer answers again

	// These count ticks.
	silent int // since the peer last answered
	broken int // since its connection broke
	unfit  int // for which it has reported that it isn't serving, can't hear this node, or doesn't follow it as leader
}

// view decides which peers are down and whether this node is cut off. It has no clock and does no I/O.
type view struct {
	self    string
	silence int // the ticks without an answer after which a peer is down
	links   map[string]*link

	isolated bool
	// leaderless counts the ticks for which this node has been cut off from a leader that others follow.
	leaderless int
}

func (v *view) heard(l *link) {
	l.err, l.silent, l.broken = nil, 0, 0
	l.hearsUs = l.hearsUs || l.report.Boot != 0 && !slices.Contains(l.report.Unheard, v.self)
}

func (v *view) missed(l *link, err error) {
	if !errors.Is(err, peer.ErrTimeout) && !errors.Is(err, peer.ErrBusy) {
		l.err = err
	}
}

// advance counts one tick and decides whether this node is cut off. following is Raft's leader as this node knows
// it, or "".
//
// A node is cut off if at least half of the voters are down, or if it has been out of touch for a while with a
// leader that its peers still follow. The second rule covers a partition between just this node and the leader: the
// leader will reassign this node's bundles, and without the rule their clients would stay here.
func (v *view) advance(voters []string, following string) {
	cutFromLeader := false
	for name, l := range v.links {
		l.silent++
		if l.err != nil {
			l.broken++
		}
		deaf := slices.Contains(l.report.Unheard, v.self)
		l.unfit++
		if l.report.Serving && !deaf && (following != v.self || l.report.Leader == v.self) {
			l.unfit = 0
		}
		// A leader that has died doesn't count, because its followers report that they can't hear it either.
		if leader := l.report.Leader; !v.late(l) && leader != "" && leader != v.self {
			cutFromLeader = cutFromLeader || leader == name && deaf ||
				(following == "" || v.down(leader)) && !slices.Contains(l.report.Unheard, leader)
		}
	}
	v.leaderless++
	if !cutFromLeader {
		v.leaderless = 0
	}
	down := 0
	for _, name := range voters {
		if v.down(name) {
			down++
		}
	}
	v.isolated = down > 0 && 2*down >= len(voters) || v.leaderless >= v.silence/2
}

// late reports whether a peer's answer is overdue. That is enough to hold lookups, but not to move its bundles.
func (v *view) late(l *link) bool { return l.err != nil || l.silent > v.silence/2 }

// down reports whether a peer has stopped answering. A peer that has never answered may still be starting, so it
// gets the whole timeout even if it refuses connections.
func (v *view) down(name string) bool {
	l := v.links[name]
	return l != nil && (l.silent > v.silence || l.broken >= brokenTicks && l.report.Version != 0)
}

// failed reports whether the leader should take a peer's bundles. Only the leader's view counts,
// so two nodes that can't reach each other never take bundles back and forth.
func (v *view) failed(name string) bool {
	return v.down(name) || v.links[name] != nil && v.links[name].unfit > v.silence
}

func (v *view) unheard() (names []string) {
	for name := range v.links {
		if v.down(name) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// serves reports whether a peer answers, runs the boot that metadata has recorded, and is in touch with the leader
// in both directions.
func (v *view) serves(name string, boot uint64, leader string) bool {
	l := v.links[name]
	if l == nil || v.late(l) || !l.report.Serving || l.report.Boot != boot {
		return false
	}
	if toLeader := v.links[leader]; toLeader != nil && v.late(toLeader) {
		return true // losing touch with a dead leader says nothing about the peer
	}
	return !slices.Contains(l.report.Unheard, leader) && !v.lostTo(leader, name)
}

func (v *view) lostTo(leader, name string) bool {
	l := v.links[leader]
	return l != nil && slices.Contains(l.report.Unheard, name)
}

// leaderStillHears reports whether the leader hears a peer long after this node stopped hearing it. In that case
// only the path between this node and the peer is broken, and the peer will keep its bundles.
func (v *view) leaderStillHears(name, leader string) bool {
	l, toLeader := v.links[name], v.links[leader]
	return l != nil && toLeader != nil && l.silent > 2*v.silence && !v.late(toLeader) && !v.lostTo(leader, name)
}

// othersMayServe reports whether any peer could be running on the other side of a partition. A peer that refuses
// connections is known not to be running.
func (v *view) othersMayServe() bool {
	for _, l := range v.links {
		if !errors.Is(l.err, syscall.ECONNREFUSED) {
			return true
		}
	}
	return false
}
