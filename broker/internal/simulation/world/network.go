package world

import (
	"errors"
	"fmt"
	"time"

	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/metadata"
)

// callTimeout is how long a process waits for an answer from a store or from consensus.
const callTimeout = 400 * time.Millisecond

var errTimeout = errors.New("timed out")

// link is one direction of the network between two nodes.
type link struct{ from, to *Node }

// carry delivers a message: mostly soon and in order, but maybe late, twice or never.
func (w *World) carry(over link, deliver func()) {
	if w.cut[over] || w.Chance(w.Loss) {
		return
	}
	if w.Chance(w.Repeat) {
		w.Outside.AfterFunc(w.UpTo(2*callTimeout), deliver)
	}
	if w.Chance(w.Late) {
		w.Outside.AfterFunc(w.UpTo(Pick(w, callTimeout/20, callTimeout/4, 2*callTimeout)), deliver)
		return
	}
	at := w.Sim.Now().Add(w.UpTo(time.Millisecond))
	if at.Before(w.lastArrival[over]) {
		at = w.lastArrival[over]
	}
	w.lastArrival[over] = at
	w.Outside.AfterFunc(at.Sub(w.Sim.Now()), deliver)
}

// once returns a function that passes its first result to done, in the process. If none comes, done gets timedOut.
func once[T any](p *Process, timedOut T, done func(T)) func(T) {
	timer := p.Sched.AfterFunc(callTimeout, func() { done(timedOut) })
	return func(result T) {
		if timer.Stop() {
			p.Sched.AfterFunc(0, func() { done(result) })
		}
	}
}

// Do implements ledger.Stores.
func (p *Process) Do(name string, req store.Request, done func(store.Response)) {
	w, to := p.world, p.world.Node(name)
	answer := once(p, store.Response{Status: store.Failed, Err: errTimeout}, done)
	respond := func(r store.Response) {
		if w.Truth.Version() == 1 && (req.Format > store.Format1 || r.Status == store.Torn) {
			w.Failf("at version 1, %s asks %s in format %d and is told %s", p.Name, name, req.Format, r.Status)
		}
		if w.verbose {
			fmt.Printf("%s   %s>%s op %d ledger %d index %d confirmed %d: %s, %d entries, confirmed %d\n", w.stamp(),
				p.Name, name, req.Op, req.Ledger, req.Index, req.Confirmed, r.Status, len(r.Entries), r.Confirmed)
		}
		w.carry(link{to, p.Node}, func() { answer(r) })
	}
	deliver := func() {
		server := to.Up
		if server == nil {
			answer(store.Response{Status: store.Failed, Err: errors.New("connection refused")})
			return
		}
		server.Sched.AfterFunc(0, func() { server.Store.Do(req, respond) })
	}
	switch {
	case req.Op == w.oftenLost && w.Chance(0.35), req.Op == store.OpFence && to.missesFences:
	case req.Op == store.OpAdd && p.slow, req.Op == store.OpRead && to.slow:
		delay := callTimeout/4 + w.UpTo(callTimeout/4)
		if !to.missesFences {
			delay += w.UpTo(callTimeout / 2)
		}
		w.Outside.AfterFunc(delay, func() { w.carry(link{p.Node, to}, deliver) })
	default:
		w.carry(link{p.Node, to}, deliver)
	}
}

// catchUp applies the commands below an index to the replica.
func (p *Process) catchUp(index int) {
	if p.applied < index && p.changed != nil {
		close(p.changed)
		p.changed = nil
	}
	for ; p.applied < index; p.applied++ {
		_ = p.replica.Apply(p.world.commands[p.applied]) // The truth gave the same answer.
	}
}

// follow keeps the replica trailing the truth.
func (p *Process) follow() {
	if p.HasLeader() {
		p.catchUp(len(p.world.commands))
	}
	p.Sched.AfterFunc(p.world.UpTo(p.world.ReplicaLag), p.follow)
}

// Changed returns a channel that closes at the replica's next change.
func (p *Process) Changed() <-chan struct{} {
	if p.changed == nil {
		p.changed = make(chan struct{})
	}
	return p.changed
}

// State implements ledger.Metadata.
func (p *Process) State() *metadata.State { return p.replica }

// HasLeader implements ledger.Metadata.
func (p *Process) HasLeader() bool { return !p.world.noLeader && !p.offMetadata }

// Sync implements ledger.Metadata.
func (p *Process) Sync(done func(error)) { p.consensus(func() error { return nil }, done) }

// Propose implements ledger.Metadata.
func (p *Process) Propose(c metadata.Command, done func(error)) {
	p.consensus(func() error {
		if _, registers := c.(metadata.RegisterNode); registers && !p.Alive() {
			return errTimeout // Raft's membership keeps a former process from registering.
		}
		return p.world.Commit(c)
	}, done)
}

// consensus has the leader run a step. The request and the answer may each be lost or late, and the request repeated.
func (p *Process) consensus(step func() error, done func(error)) {
	w := p.world
	type result struct {
		index int
		err   error
	}
	answer := once(p, result{err: errTimeout}, func(r result) {
		p.catchUp(r.index)
		done(r.err)
	})
	if !p.HasLeader() {
		return
	}
	delay := func() time.Duration {
		if w.Chance(w.Late) {
			return w.UpTo(Pick(w, callTimeout/4, 2*callTimeout))
		}
		return w.UpTo(4 * time.Millisecond)
	}
	deliver := func() {
		if w.noLeader || w.Chance(w.Loss) {
			return
		}
		err := step()
		r := result{len(w.commands), err}
		if !w.Chance(w.Loss) {
			w.Outside.AfterFunc(delay(), func() { answer(r) })
		}
	}
	w.Outside.AfterFunc(delay(), deliver)
	if w.Chance(2 * w.Repeat) {
		w.Outside.AfterFunc(w.UpTo(Pick(w, 8*time.Millisecond, 2*callTimeout)), deliver)
	}
}

// Committed counts the commands that the truth has applied.
func (w *World) Committed() int { return len(w.commands) }

// Applied counts the commands that the replica has applied.
func (p *Process) Applied() int { return p.applied }
