package metadata

import "slices"

// gatherer collects proposals into batches, and keeps them within the state's limits. Only the proposer's goroutine
// uses it.
//
// One node's proposals never exceed a limit, even together. Nodes don't see each other's proposals, so every other
// node may overshoot by what it has in flight: batchBytes plus one command.
type gatherer struct {
	group *Group
	// pending is what the batches since the last one that was applied may add to the state.
	pending growth
	// held are the proposals that must wait until pending has been applied.
	held []proposal

	batch []proposal
	size  int
}

// gather returns the next batch, or nil when the group has stopped.
func (q *gatherer) gather() []proposal {
	g, held := q.group, q.held
	q.batch, q.size, q.held = nil, 0, nil
	for len(held) > 0 && !q.full() {
		q.consider(held[0])
		held = held[1:]
	}
	q.held = slices.Concat(q.held, held)
	for len(q.batch)+len(q.held) == 0 || len(g.proposals) > 0 && !q.full() {
		select {
		case p := <-g.proposals:
			q.consider(p)
		case <-g.ctx.Done():
			return nil
		}
	}
	if len(q.batch) == 0 {
		// The pending growth belongs to a batch that was abandoned. Committing an empty batch shows whether it
		// applied.
		return []proposal{{ctx: q.held[0].ctx, done: make(chan error, 1)}}
	}
	return q.batch
}

func (q *gatherer) full() bool { return q.size >= batchBytes || len(q.batch) >= maxQueued }

// consider adds a proposal to the batch, holds it for a later one, or refuses it.
func (q *gatherer) consider(p proposal) {
	g := q.group
	// Clear the flag before checking the context. A caller that gives up after the check may call Sync at once, and
	// that Sync must wait for this proposal.
	wasApplied := g.lastBatchApplied.Swap(false)
	if !p.wanted() {
		return
	}
	if p.adds && q.pending.bytes >= batchBytes {
		q.held = append(q.held, p)
		return
	}
	switch added, err := g.State().checkProposal(p.pinned, q.pending, g.maxTopics()); {
	case err == nil:
		q.batch, q.size, q.pending = append(q.batch, p), q.size+len(p.command), q.pending.plus(added)
	case q.pending != growth{}: // it may fit after all: pending may count it twice, or be refused
		q.held = append(q.held, p)
	default:
		g.lastBatchApplied.Store(wasApplied)
		p.done <- err
	}
}

// applied records that a batch has been applied here. Every earlier batch has then been applied, or never will be.
func (q *gatherer) applied() { q.pending = growth{} }
