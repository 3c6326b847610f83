package ledger

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/sched"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/metadata"
)

const (
	// rewriteAttempts is how often a rewrite tries one step. It doesn't wait for long, since others wait for its turn.
	rewriteAttempts = 4
	// rewriteReadEntries is the most entries that a rewrite reads at once.
	rewriteReadEntries = 1024
)

// Rewrite describes a rewrite. Its functions run in the caller's task, with no lock held, in the order of the log.
type Rewrite struct {
	// Ledgers are the ids of adjacent sealed ledgers, in order. Each must pass [CanMerge] with the next.
	Ledgers []uint64
	// Skip returns the first sequence at or above its argument that may survive, so that dead stretches need not be
	// read. Keep may be shown entries in them all the same. If Skip is nil, everything is read.
	Skip func(int64) int64
	// Keep returns the entry, nil to drop it, or a stamped replacement with the same first sequence, count and time.
	// It must not change the entry. If Keep is nil, all that is read is kept.
	Keep func(entry.Entry) entry.Entry
	// Messages counts the messages that have content in an entry which Keep returned. If it is nil, all have.
	Messages func(entry.Entry) int
}

// CanMerge reports whether one rewrite can take a ledger and the next. It can't if a wrong clock made the time fall
// between them, since stores search a ledger by time.
func CanMerge(ledger, next metadata.Ledger) bool { return ledger.LastTime <= next.FirstTime }

// Rewrite copies what survives of a run of adjacent sealed ledgers to one new ledger, at quorum, and swaps it in.
// It needs cluster version 2, and a log runs one at a time. It waits for its turn among the node's rewrites, but not
// for stores that are down or full: it fails, and may be tried again later.
//
// After an error the log has either the old ledgers or the new one. After [ErrChanged] it doesn't have the new one.
func (l *Log) Rewrite(ctx context.Context, r Rewrite) error {
	rw := &rewrite{Rewrite: r, log: l, m: l.m}
	if err := rw.run(ctx); err != nil {
		return fmt.Errorf("rewrite ledgers %v of %s: %w", r.Ledgers[:min(len(r.Ledgers), 8)], l.ref, err)
	}
	return nil
}

// rewrite is one call of [Log.Rewrite]. Readers see nothing of it before its commit, so it may stop at any point.
type rewrite struct {
	Rewrite
	log *Log
	m   *Manager
	// old are the ledgers as they were last seen.
	old []metadata.Ledger
	// gaps are those of the old ledgers that the copy has yet to pass.
	gaps []metadata.Gap
	// token is that of the reservation, or 0 if there is none to cancel.
	token uint64
	// commit is filled in as the copy goes on.
	commit metadata.CommitRewrite
	target rewriteTarget
}

func (rw *rewrite) run(ctx context.Context) error {
	if err := rw.begin(); err != nil {
		return err
	}
	defer rw.end()
	leave, err := rw.m.rewrites.enter(ctx, rw.log.ref.Topic, List(rw.old).BytesFrom(0))
	if err != nil {
		return err
	}
	defer leave()
	for i := range rw.old {
		if err := rw.copyLedger(ctx, i); err != nil {
			return err
		}
	}
	if err := rw.flush(ctx); err != nil {
		return err
	}
	return rw.swap(ctx)
}

// begin checks the request, and marks the log as being rewritten.
func (rw *rewrite) begin() error {
	l := rw.log
	if err := rw.m.cfg.Metadata.State().RequireVersion(2, "rewriting ledgers"); err != nil {
		return err
	}
	if len(rw.Ledgers) == 0 {
		return errors.New("no ledger is named")
	}
	if err := rw.refresh(); err != nil {
		return err
	}
	for i, ledger := range rw.old {
		if i > 0 && !CanMerge(rw.old[i-1], ledger) {
			return fmt.Errorf("the time falls at the start of ledger %d", ledger.ID)
		}
		rw.gaps = append(rw.gaps, ledger.Lost...)
	}
	rw.commit = metadata.CommitRewrite{Log: l.ref, Epoch: l.epoch}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.rewriting {
		return errors.New("the log is already being rewritten")
	}
	l.rewriting = true
	return nil
}

func (rw *rewrite) end() {
	l := rw.log
	l.mu.Lock()
	l.rewriting = false
	l.mu.Unlock()
	if rw.token != 0 {
		rw.m.cancelRewrite(metadata.CancelRewrite{Log: l.ref, Token: rw.token}, 0)
	}
}

// cancelRewrite repeats a command until metadata has answered it, since only then can the stores delete the copy.
func (m *Manager) cancelRewrite(c metadata.CancelRewrite, failures int) {
	m.cfg.Sched.Go(func() {
		m.cfg.Metadata.Propose(c, func(err error) {
			if _, rejected := errors.AsType[*metadata.Rejection](err); err != nil && !rejected && !m.closed.Load() {
				m.cfg.Sched.AfterFunc(backoff(failures), func() { m.cancelRewrite(c, failures+1) })
			}
		})
	})
}

// refresh looks the old ledgers up again. A repair may have moved them, which leaves the copy valid.
// An accepted loss doesn't, since the copy may hold what was given up.
func (rw *rewrite) refresh() error {
	extent, err := rw.log.extent()
	if err != nil {
		return err
	}
	start := slices.IndexFunc(extent.ledgers, func(ledger metadata.Ledger) bool { return ledger.ID == rw.Ledgers[0] })
	if start < 0 || start+len(rw.Ledgers) > len(extent.ledgers) {
		return ErrChanged
	}
	now := extent.ledgers[start : start+len(rw.Ledgers)]
	for i := range now {
		if now[i].ID != rw.Ledgers[i] || !now[i].Sealed {
			return ErrChanged
		}
		if rw.old != nil && now[i].Revision != rw.old[i].Revision && !slices.Equal(now[i].Lost, rw.old[i].Lost) {
			return ErrChanged
		}
	}
	rw.old = now
	return nil
}

// attempt runs a step on the old ledgers as they are now, and repeats it a few times unless its error is final.
func (rw *rewrite) attempt(ctx context.Context, step func() error) error {
	for failures := 0; ; failures++ {
		if err := rw.refresh(); err != nil {
			return err
		}
		err := step()
		if err == nil || errors.Is(err, ErrLost) || errors.Is(err, ErrFenced) || failures+1 == rewriteAttempts {
			return err
		}
		if err := sched.Sleep(ctx, rw.m.cfg.Sched, backoff(failures)); err != nil {
			return err
		}
	}
}

// copyLedger passes the entries of one old ledger through Keep, a block at a time.
func (rw *rewrite) copyLedger(ctx context.Context, i int) error {
	from := position{sequence: rw.old[i].FirstSequence, index: 0}
	for {
		from = rw.skipDead(&rw.old[i], from)
		if from.sequence >= rw.old[i].EndSequence {
			return nil
		}
		var run []store.Stored
		err := rw.attempt(ctx, func() (err error) {
			run, err = sched.Await(ctx, rw.m.cfg.Sched, func(done func([]store.Stored, error)) {
				limits := readLimits{rewriteReadEntries, rw.m.cfg.BlockBytes}
				rw.m.fetchFrom(rw.log.ref, rw.old[i], from, limits, done)
			})
			return err
		})
		if err != nil || len(run) == 0 {
			return err
		}
		var cost int64
		for _, s := range run {
			if keptIndex(&rw.old[i], s.Index) != s.Index {
				break
			}
			if err := rw.copyEntry(ctx, s.Entry); err != nil {
				return err
			}
			from, cost = position{s.Entry.End(), s.Index + 1}, cost+copyCost(s.Entry)
		}
		if err := rw.m.rewrites.pace(ctx, cost/checkDiscount); err != nil {
			return err
		}
	}
}

// skipDead moves a position past the sequences that can't survive or are lost.
func (rw *rewrite) skipDead(ledger *metadata.Ledger, from position) position {
	next := from.sequence
	if rw.Skip != nil {
		next = max(next, rw.Skip(next))
	}
	if next = keptSequence(ledger, next); next != from.sequence {
		return position{next, unknownIndex}
	}
	return from
}

func (rw *rewrite) copyEntry(ctx context.Context, e entry.Entry) error {
	kept := e
	if rw.Keep != nil {
		kept = rw.Keep(e)
	}
	if kept == nil {
		return nil
	}
	if kept.Verify() != nil || kept.First() != e.First() || kept.End() != e.End() || !kept.Time().Equal(e.Time()) {
		return fmt.Errorf("the replacement of entry %d is not stamped with its sequence, count and time", e.First())
	}
	messages := kept.Count()
	if rw.Messages != nil {
		messages = min(max(rw.Messages(kept), 0), messages)
	}
	c := &rw.commit
	rw.passGaps(kept.First())
	c.Entries, c.Bytes, c.Messages = c.Entries+1, c.Bytes+int64(len(kept)), c.Messages+int64(messages)
	// The local store's write cache keeps the entry, and must not keep the whole block with it.
	rw.target.add(slices.Clone(kept))
	if rw.target.full(&rw.m.cfg) {
		return rw.flush(ctx)
	}
	return nil
}

// passGaps records the index at which the new ledger has each of the gaps that start below a sequence.
func (rw *rewrite) passGaps(sequence int64) {
	for len(rw.gaps) > 0 && rw.gaps[0].FromSequence < sequence {
		rw.commit.GapIndexes, rw.gaps = append(rw.commit.GapIndexes, rw.commit.Entries), rw.gaps[1:]
	}
}

// flush writes the entries that wait. The first call reserves the new ledger.
func (rw *rewrite) flush(ctx context.Context) error {
	if rw.commit.Ledger == 0 {
		if err := rw.reserve(ctx); err != nil {
			return err
		}
	}
	return rw.target.write(ctx, rw.m, rw.commit.Ledger)
}

// reserve chooses the stores of the new ledger, and gets an id that they won't collect.
func (rw *rewrite) reserve(ctx context.Context) (err error) {
	l, empty := rw.log, rw.commit.Entries == 0 // An empty ledger needs no room, and may be what frees a full disk.
	if rw.target.layout, err = rw.m.tracker.place(l.ref.Topic, empty, nil); err != nil {
		return err
	}
	rw.token = rw.m.token()
	c := metadata.ReserveRewrite{Log: l.ref, Epoch: l.epoch, First: rw.Ledgers[0], Token: rw.token}
	return rw.attempt(ctx, func() error {
		err := rw.propose(ctx, c)
		id, token, _ := rw.m.cfg.Metadata.State().RewriteOf(l.ref)
		if token != rw.token {
			return cmp.Or(err, errors.New("another rewrite has reserved a ledger"))
		}
		rw.commit.Ledger = id
		return nil
	})
}

// swap commits the new ledger.
func (rw *rewrite) swap(ctx context.Context) error {
	l, c := rw.log, &rw.commit
	first, end := rw.old[0].FirstSequence, rw.old[len(rw.old)-1].EndSequence
	rw.passGaps(end)
	c.Stores, c.WriteQuorum, c.AckQuorum = rw.target.identities(), rw.target.writeQuorum, rw.target.ackQuorum
	err := rw.attempt(ctx, func() error {
		c.Old = make([]metadata.LedgerAt, len(rw.old))
		for i, ledger := range rw.old {
			c.Old[i] = metadata.LedgerAt{ID: ledger.ID, Revision: ledger.Revision}
		}
		return rw.propose(ctx, *c)
	})
	// A proposal that timed out may have been applied, and then its repeat is refused.
	if err != nil && rw.m.ledgerOf(l.ref, c.Ledger) == nil {
		return err
	}
	rw.token = 0
	l.mu.Lock()
	defer l.mu.Unlock()
	l.blocks.drop(first, end)
	return nil
}

func (rw *rewrite) propose(ctx context.Context, c metadata.Command) error {
	return asFenced(rw.m.proposeAndWait(ctx, c))
}
