package metadata

import "slices"

// gatherer makes proposals into batches, and keeps them within the state's bounds. Only the
// proposer's goroutine uses it.
//
// A node's own proposals never pass a bound together. Nodes don't know of each other's, so each of
// the others may overshoot by what it has under way: batchBytes, and one more command.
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
		// What is pending belongs to a batch that was given up. An empty batch shows what became of it.
		return []proposal{{ctx: q.held[0].ctx, done: make(chan error, 1)}}
	}
	return q.batch
}

func (q *gatherer) full() bool { return q.size >= batchBytes || len(q.batch) >= maxQueued }

// consider adds a proposal to the batch, holds it for a later one, or refuses it.
func (q *gatherer) consider(p proposal) {
	g := q.group
	wasSettled := g.settled.Swap(false) // before the look at its context, which its proposer may follow with a Sync
	if !p.wanted() {
		return
	}
	if p.adds && q.pending.bytes >= batchBytes {
		q.held = append(q.held, p)
		return
	}
	switch added, err := g.State().vet(p.pinned, q.pending, g.config.MaxTopics); {
	case err == nil:
		q.batch, q.size, q.pending = append(q.batch, p), q.size+len(p.command), q.pending.plus(added)
	case q.pending != growth{}: // it may be counted twice, or what is pending may be refused
		q.held = append(q.held, p)
	default:
		g.settled.Store(wasSettled)
		p.done <- err
	}
}

// applied says that a batch has been applied here, and so every earlier one that ever will be.
func (q *gatherer) applied() { q.pending = growth{} }
