package metadata

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"
)

// applyPatience is how long a read waits for entries that voters hold to be applied. They may never be committed, or
// be of a kind that is not applied, so after that it also commits an entry of its own.
const applyPatience = 100 * time.Millisecond

// readRounds runs one round of questions at a time. The calls that arrive meanwhile share the next.
type readRounds struct {
	mu      sync.Mutex
	next    *readRound
	running bool
	// asking has a channel for each voter, which is full while a question to it is open. So a voter that hangs is
	// sent no more of them.
	asking sync.Map
	// aloneAt is where the log ended when this node was last found to be alone. No other can join without an entry.
	aloneAt atomic.Uint64
}

type readRound struct {
	done chan struct{}
	err  error
}

// Alone reports whether this node is the cluster's only member, and has caught up. No other node can then know more.
func (g *Group) Alone() bool {
	if !g.isRegistered() {
		return false
	}
	end := g.net.Raft().LastIndex()
	if g.reads.aloneAt.Load() == end {
		return true
	}
	if servers := g.servers(); len(servers) != 1 || servers[0].ID != g.id {
		return false
	}
	g.reads.aloneAt.Store(end)
	return true
}

// CatchUp returns once the state holds everything that any node had applied before the call. Like Sync it rests on no
// clock and no lease, but as a rule it writes nothing and needs no leader: it takes one round trip, which concurrent
// calls share. At cluster version 1 it is Sync.
func (g *Group) CatchUp(ctx context.Context) error {
	switch {
	case g.Alone():
		return nil
	case !g.isRegistered() || g.State().Version() < 2:
		return g.Sync(ctx)
	}
	for {
		round := g.joinRound()
		select {
		case <-round.done:
		case <-ctx.Done():
			return fmt.Errorf("no answer from a majority of the cluster: %w", ctx.Err())
		}
		if round.err == nil || g.ctx.Err() != nil {
			return round.err
		}
	}
}

// joinRound returns a round that has yet to begin.
func (g *Group) joinRound() *readRound {
	r := &g.reads
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.next == nil {
		r.next = &readRound{done: make(chan struct{})}
	}
	if !r.running {
		r.running = true
		go g.runRounds()
	}
	return r.next
}

func (g *Group) runRounds() {
	for r := &g.reads; ; {
		r.mu.Lock()
		round := r.next
		r.next, r.running = nil, round != nil
		r.mu.Unlock()
		if round == nil {
			return
		}
		ctx, cancel := context.WithTimeout(g.ctx, callTimeout)
		if !g.reachVoters(ctx) {
			round.err = g.Sync(ctx)
		}
		cancel()
		close(round.done)
	}
}

// reachVoters asks the voters where their logs end, and reports whether this node has applied as much as a majority
// of them hold. Each committed entry is in the log of one of that majority, so this node has then applied it.
//
// This holds only if the voters that were asked are those that the applied log names. The next entry can have been
// committed only by them, or by a set that differs in one node. Any majority of either set includes a node that
// answered.
func (g *Group) reachVoters(ctx context.Context) bool {
	ids := voters(g.servers())
	own := g.net.Raft().LastIndex()
	type answer struct {
		end uint64
		err error
	}
	answers := make(chan answer, len(ids))
	for _, id := range ids {
		if id == g.id {
			answers <- answer{end: own}
			continue
		}
		go func() {
			end, err := g.askLogEnd(ctx, id)
			answers <- answer{end, err}
		}()
	}

	var ends []uint64 // in ascending order
	var impatient <-chan time.Time
	synced := make(chan error, 1)
	for majority, failures := len(ids)/2+1, 0; failures <= len(ids)-majority; {
		changed := g.Changed()
		if len(ends) >= majority {
			if g.machine.applied.Load() >= max(own, ends[majority-1]) {
				return slices.Equal(ids, voters(g.servers()))
			}
			if impatient == nil {
				impatient = time.After(applyPatience)
			}
		}
		select {
		case a := <-answers:
			if a.err != nil {
				failures++
			} else {
				ends = append(ends, a.end)
				slices.Sort(ends)
			}
		case <-changed:
		case <-impatient: // The entries may only be slow, so the wait for them goes on.
			go func() { synced <- g.Sync(ctx) }()
		case err := <-synced:
			return err == nil
		case <-ctx.Done():
			return false
		}
	}
	return false
}

func (g *Group) askLogEnd(ctx context.Context, id raft.ServerID) (end uint64, err error) {
	known, found := g.reads.asking.Load(id)
	if !found {
		known, _ = g.reads.asking.LoadOrStore(id, make(chan struct{}, 1))
	}
	turn := known.(chan struct{})
	select {
	case turn <- struct{}{}:
		defer func() { <-turn }()
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	err = g.ask(g.ctx, nameOf(id), request{LogEnd: id}, &end) // The question stays open after its round.
	return end, err
}

// logEnd answers askLogEnd. A wiped node has a new id, and doesn't answer for the log that it has lost.
func (g *Group) logEnd(id raft.ServerID) (uint64, error) {
	r := g.net.Raft()
	if r == nil || id != g.id {
		return 0, errors.New("the node asked does not have that log")
	}
	return r.LastIndex(), nil
}
