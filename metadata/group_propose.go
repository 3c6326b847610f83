package metadata

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"
)

const (
	maxCommandBytes = 8 << 20
	// maxAssignments is how many assignments fit in one command, however long their names are.
	maxAssignments = 8192
	// A batch takes proposals until it holds batchBytes. Callers block while maxQueued proposals are queued.
	batchBytes = 256 << 10
	maxQueued  = 4096
	// A batch is sent again after resendPause if the leader was not reached, and after
	// resendAccepted if it was, in case the leader dropped it.
	resendPause    = 25 * time.Millisecond
	resendAccepted = time.Second
	// Resending costs every node a write, which would make a slow log even slower. So a resend also waits twice as
	// long as the last commit took, up to maxResendPause.
	maxResendPause = 15 * time.Second
)

var errNotLeader = errors.New("the node asked is not the leader")

type proposal struct {
	ctx     context.Context
	command []byte // nil for Sync
	// pinned is the command with its pins. adds says that it would have grown the state at the time it was
	// proposed.
	pinned Pinned
	adds   bool
	done   chan error
}

// Propose commits a command from any node, and returns once this node has applied it. It keeps
// trying through elections until ctx ends, and the command takes effect at most once.
//
// A *[Rejection] means that the command changed nothing. After any other error it may still take
// effect, but not after a later Propose or Sync on this Group has returned nil.
//
// It refuses a command that would take the state past one of its bounds, and pins the command to
// the incarnations that have its names now; see [Pinned].
func (g *Group) Propose(ctx context.Context, c Command) error {
	given, isPinned := c.(Pinned)
	if !isPinned {
		given.Command = c
	}
	switch c := given.Command.(type) {
	case RaiseVersion:
		return reject(Invalid, "only Upgrade raises a running cluster's version")
	case Pinned:
		return g.Propose(ctx, Pinned{slices.Concat(given.Pins, c.Pins), c.Command})
	case AssignBundles:
		// A failover must not be refused for its size. Each assignment stands alone.
		if len(c.Assignments) > maxAssignments {
			if err := g.Propose(ctx, Pinned{given.Pins, AssignBundles{c.Assignments[:maxAssignments]}}); err != nil {
				return err
			}
			return g.Propose(ctx, Pinned{given.Pins, AssignBundles{c.Assignments[maxAssignments:]}})
		}
	}
	if err := checkGate(given.Command, g.State().Version()); err != nil {
		return err
	}
	p, err := g.prepare(ctx, given)
	if err != nil {
		return err
	}
	if len(p.pinned.Pins) == 0 || g.State().Version() < 2 {
		return g.submitAs(p, p.pinned.Command)
	}
	return g.submitAs(p, p.pinned)
}

// prepare pins and checks a command. The replica may be stale, so if the check fails or a pinned name is missing,
// prepare syncs and tries once more.
func (g *Group) prepare(ctx context.Context, given Pinned) (proposal, error) {
	for synced := false; ; synced = true {
		pins := g.State().pinsFor(given.Command)
		pinned := Pinned{slices.Concat(given.Pins, pins), given.Command}
		added, err := g.State().checkProposal(pinned, growth{}, g.maxTopics())
		if synced || err == nil && !slices.ContainsFunc(pins, func(pin Pin) bool { return !pin.Exists }) {
			return proposal{ctx: ctx, pinned: pinned, adds: added != growth{}}, err
		}
		if err := g.Sync(ctx); err != nil {
			return proposal{}, err
		}
	}
}

// submitAs submits a proposal with c as the command that goes into the log. It makes none of Propose's checks.
func (g *Group) submitAs(p proposal, c Command) (err error) {
	if p.command, err = encodeCommand(c); err != nil {
		return reject(Invalid, "%v", err)
	}
	if len(p.command) > maxCommandBytes {
		return reject(Invalid, "a change of %d bytes to the metadata is over the limit of %d",
			len(p.command), maxCommandBytes)
	}
	return g.enqueueAndWait(p)
}

// Sync returns once the state holds everything that was committed before the call. It commits an entry, which
// concurrent calls share, so it is correct even on a leader that has been replaced without knowing it.
func (g *Group) Sync(ctx context.Context) error {
	// The only member can't have been replaced, so it needs no write. That lets it sync on a full disk.
	if g.lastBatchApplied.Load() && g.IsLeader() && len(g.servers()) == 1 {
		return nil
	}
	return g.commitEmpty(ctx)
}

// commitEmpty commits an entry without a command, and waits until this node has applied it.
func (g *Group) commitEmpty(ctx context.Context) error { return g.enqueueAndWait(proposal{ctx: ctx}) }

// enqueueAndWait queues a proposal and waits for its outcome.
func (g *Group) enqueueAndWait(p proposal) error {
	ctx := p.ctx
	p.done = make(chan error, 1)
	for queue := g.proposals; ; queue = nil {
		select {
		case queue <- p:
		case err := <-p.done:
			return err
		case <-g.ctx.Done():
			return context.Cause(g.ctx)
		case <-ctx.Done():
			if g.Leader() == "" {
				return fmt.Errorf("the cluster's metadata has no leader: %w", ctx.Err())
			}
			return fmt.Errorf("no answer from the cluster's metadata: %w", ctx.Err())
		}
	}
}

// runProposer commits one batch at a time. What is proposed meanwhile makes up the next.
func (g *Group) runProposer() {
	resendAfter := resendAccepted
	queue := gatherer{group: g}
	for number := uint64(1); ; number++ {
		waiting := queue.gather()
		if waiting == nil {
			return
		}
		b := batch{session: g.session, number: number}
		for _, p := range waiting {
			if p.command != nil {
				b.commands = append(b.commands, p.command)
			}
		}
		began := time.Now()
		applied := g.commit(b, waiting, resendAfter)
		resendAfter = min(max(2*time.Since(began), resendAccepted), maxResendPause)
		if !applied {
			continue
		}
		queue.applied()
		g.lastBatchApplied.Store(true)
		rejections, place := g.machine.outcome(g.session).Rejections, 0
		for _, p := range waiting {
			var err error
			if p.command != nil {
				if rejection := rejections[place]; rejection != nil {
					err = rejection
				}
				place++
			}
			p.done <- err
		}
	}
}

func (p proposal) wanted() bool { return p.ctx.Err() == nil }

// commit sends a batch to each leader in turn until it has been applied here. It returns false if all of the
// batch's callers gave up first.
func (g *Group) commit(b batch, waiting []proposal, resendAfter time.Duration) bool {
	var (
		message  = request{Batch: b.encode()}
		sentTo   raft.ServerID
		sentIn   uint64
		answered chan error
		resend   <-chan time.Time
	)
	check := time.NewTicker(idleInterval)
	defer check.Stop()
	for {
		changed := g.Changed()
		if g.machine.outcome(b.session).Number == b.number {
			return true
		}
		if !slices.ContainsFunc(waiting, proposal.wanted) {
			return false
		}
		if leader, term := g.leader(); leader != "" && (leader != sentTo || term != sentIn) {
			answer := make(chan error, 1)
			sentTo, sentIn, answered, resend = leader, term, answer, nil
			g.workers.Go(func() { answer <- g.ask(g.ctx, nameOf(leader), message, nil) })
		}
		select {
		case err := <-answered:
			resend = time.After(resendAfter)
			if err != nil {
				resend = time.After(resendPause)
			}
		case <-resend:
			sentTo = ""
		case <-changed:
		case <-check.C:
		case <-g.ctx.Done():
			return false
		}
	}
}

// accept puts a member's batch into the leader's log. The member learns the outcome by applying the batch, so
// accept doesn't wait for Raft's future, which may never complete.
func (g *Group) accept(from raft.ServerID, batch []byte) error {
	if !g.IsLeader() {
		return errNotLeader
	}
	if _, member := findServer(g.servers(), from); !member {
		return fmt.Errorf("%s is not a member of the cluster", from)
	}
	g.net.Raft().Apply(batch, callTimeout)
	return nil
}
