package balance

import (
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/weir/weir/broker/internal/peer"
)

// Liveness is timed in ticks that this node has itself been awake for, and not by the clock. So a
// node that was paused or starved of CPU doesn't blame the others for what it missed.
const (
	tick = 250 * time.Millisecond
	// brokenTicks is how long a peer has to accept a connection again after it refused or reset one.
	brokenTicks = 3
)

// link is what this node knows first-hand of another.
type link struct {
	report  report // the latest; zero until one is heard
	history uint64 // the version of its events that was last merged
	polling bool
	greeted bool  // it has said that it hears this node
	err     error // why the connection broke, until the peer answers again

	// Ticks since it last answered, since its connection broke, and for which it has answered
	// that it is not serving, can't hear this node, or doesn't follow its lead.
	silent, broken, unfit int
}

// view is this node's judgement of the others and of its own standing. It has no clock and does
// no I/O.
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
	l.greeted = l.greeted || l.report.Boot != 0 && !slices.Contains(l.report.Unheard, v.self)
}

func (v *view) missed(l *link, err error) {
	if !errors.Is(err, peer.ErrTimeout) && !errors.Is(err, peer.ErrBusy) {
		l.err = err
	}
}

// advance counts one tick, and judges whether this node is cut off. Following is Raft's leader as
// this node knows it, or "".
func (v *view) advance(voters []string, following string) {
	cutFromLeader := false
	for name, l := range v.links {
		l.silent++
		if l.err != nil {
			l.broken++
		}
		deaf := slices.Contains(l.report.Unheard, v.self)
		if l.unfit++; l.report.Serving && !deaf && (following != v.self || l.report.Leader == v.self) {
			l.unfit = 0
		}
		// A leader that has merely died doesn't count: those that followed it no longer hear it either.
		if leader := l.report.Leader; !v.late(l) && leader != "" && leader != v.self {
			cutFromLeader = cutFromLeader || leader == name && deaf ||
				(following == "" || v.down(leader)) && !slices.Contains(l.report.Unheard, leader)
		}
	}
	if v.leaderless++; !cutFromLeader {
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

// late reports whether there is reason to doubt a peer: enough to hold lookups, but not to act.
func (v *view) late(l *link) bool { return l.err != nil || l.silent > v.silence/2 }

// down reports whether a peer has stopped answering. One that was never heard may be starting,
// so its refusals count for no more than silence.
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

// serves reports whether a peer answers, in the start of it that metadata knows, and is in touch
// with the leader both ways.
func (v *view) serves(name string, boot uint64, leader string) bool {
	l := v.links[name]
	if l == nil || v.late(l) || !l.report.Serving || l.report.Boot != boot {
		return false
	}
	if witness := v.links[leader]; witness != nil && v.late(witness) {
		return true // losing touch with a dead leader says nothing about the peer
	}
	return !slices.Contains(l.report.Unheard, leader) && !v.lostTo(leader, name)
}

func (v *view) lostTo(leader, name string) bool {
	l := v.links[leader]
	return l != nil && slices.Contains(l.report.Unheard, name)
}

// vouched reports whether the leader still hears a peer long after this node ceased to. Then only
// the path between the two is broken, and the peer will keep its bundles.
func (v *view) vouched(name, leader string) bool {
	l, witness := v.links[name], v.links[leader]
	return l != nil && witness != nil && l.silent > 2*v.silence && !v.late(witness) && !v.lostTo(leader, name)
}

// othersMayServe reports whether any peer could be alive beyond a partition. One that refuses
// connections is known not to be.
func (v *view) othersMayServe() bool {
	for _, l := range v.links {
		if !errors.Is(l.err, syscall.ECONNREFUSED) {
			return true
		}
	}
	return false
}
