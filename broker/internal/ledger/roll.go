package ledger

import (
	"errors"
	"fmt"
	"time"

	"github.com/weir/weir/metadata"
)

// rollRetry is the pause before a postponed roll is tried again.
const rollRetry = 50 * time.Millisecond

// rollState is the progress of a log from one ledger to the next.
type rollState struct {
	// wanted says that the open ledger is to be sealed though nothing is wrong with it.
	wanted bool
	// early says that [Log.Seal] asked for the roll. Then the ledger goes on taking appends during the trial commit.
	early bool
	// waiters are called once the open ledger is sealed.
	waiters []func(error)
	// proposed is set from a proposal until metadata has answered it.
	proposed  bool
	postponed bool
	// emptyLedgers counts the ledgers opened since an entry was confirmed.
	emptyLedgers int
	// trial is nil until a roll that could wait falls due.
	trial *commitTrial
}

// advance does whatever the log's state calls for: it sends, rolls or finishes closing.
func (l *Log) advance() {
	for l.err == nil && !l.roll.proposed {
		w := l.open
		if l.rollIsDue() && !l.roll.postponed {
			switch l.rollTiming() {
			case rollSoon:
				if !l.roll.early {
					return
				}
			case rollNow:
				if w != nil && w.dropped == 0 && l.sent > 0 && l.m.cfg.Metadata.HasLeader() {
					return // a sound ledger finishes what it was sent, so that nothing is written twice
				}
				if l.startRoll() {
					return
				}
			case rollLater:
			}
		}
		if w == nil || l.sent == l.pending.Len() || !w.fits(l.pending.At(l.sent)) {
			break
		}
		l.write(w)
	}
	if l.closing && l.err == nil && l.open == nil && l.pending.Len() == 0 && !l.roll.proposed {
		closers := l.closers
		l.closers = nil
		l.die(ErrClosed)
		for _, done := range closers {
			l.callbacks.Push(outcome{done: done})
		}
	}
}

func (l *Log) rollIsDue() bool {
	w := l.open
	if w == nil {
		return l.pending.Len() > 0
	}
	return w.dropped != 0 || l.roll.wanted || w.sentBytes >= l.opts.MaxLedgerBytes ||
		(l.closing && l.pending.Len() == 0) || (l.sent < l.pending.Len() && !w.fits(l.pending.At(l.sent)))
}

// startRoll seals the open ledger, and opens the next if appends are waiting. If that couldn't
// finish now, it is postponed, and the open ledger goes on with the stores that it has.
func (l *Log) startRoll() bool {
	w := l.open
	if w != nil && !l.m.cfg.Metadata.HasLeader() {
		l.postponeRoll(rollRetry)
		return false
	}
	c := metadata.RollLog{Log: l.ref, Epoch: l.epoch, Version: l.version}
	var layout layout
	if l.pending.Len() > 0 {
		var err error
		if layout, err = l.m.tracker.place(l.ref.Topic, l.opts.Reserve, nil); err == nil {
			c.Open = new(layout.opening(l.pending.At(0).entry.Time().UnixNano()))
			c.Open.Copied = l.pending.At(0).copied
			l.ackQuorum.Store(int32(layout.ackQuorum))
		} else if w == nil || len(l.roll.waiters) == 0 {
			// A trim doesn't wait for stores, since it may be what frees their disks.
			l.postponeRoll(rollRetry)
			return false
		}
	}
	if w != nil {
		c.Seal = new(w.seal())
		l.retire()
	}
	c.Token = l.m.token()
	l.roll.proposed = true
	l.propose(c, layout, 0)
	return true
}

func (l *Log) postponeRoll(pause time.Duration) {
	l.roll.postponed = true
	l.m.cfg.Sched.AfterFunc(pause, func() {
		l.mu.Lock()
		defer l.unlockAndDeliver()
		l.roll.postponed = false
		l.advance()
	})
}

// propose repeats one command until metadata answers it.
func (l *Log) propose(c metadata.RollLog, layout layout, failures int) {
	l.m.cfg.Metadata.Propose(c, func(err error) {
		l.mu.Lock()
		defer l.unlockAndDeliver()
		if l.err != nil {
			return
		}
		log, _, _ := l.m.cfg.Metadata.State().Log(l.ref)
		switch _, rejected := errors.AsType[*metadata.Rejection](err); {
		case rejected:
			l.die(fmt.Errorf("%w: %w", ErrFenced, err))
		case err != nil && !c.Applied(log): // a slow Raft may apply an attempt after it has timed out
			l.m.cfg.Sched.AfterFunc(backoff(failures), func() { l.propose(c, layout, failures+1) })
		case !c.Applied(log):
			l.die(fmt.Errorf("%w: %s was taken over or deleted", ErrFenced, l.ref))
		default:
			l.rolled(log, layout)
		}
	})
}

func (l *Log) rolled(log metadata.Log, layout layout) {
	for _, done := range l.roll.waiters {
		l.callbacks.Push(outcome{done: done})
	}
	l.open, l.version = nil, log.Version
	l.roll = rollState{emptyLedgers: l.roll.emptyLedgers}
	if ledger := log.Open(); ledger != nil {
		l.open = l.newWriter(ledger, layout)
		l.m.mu.Lock()
		l.m.writing[ledger.ID] = l
		l.m.mu.Unlock()
		l.m.counters.ledgers.Add(1)
		// Stores that pass trial writes and refuse real ones must not flood metadata with ledgers.
		l.roll.emptyLedgers++
		if l.roll.emptyLedgers > 2 {
			l.postponeRoll(4 * backoff(l.roll.emptyLedgers))
		}
	}
	l.advance()
}

// sealIf seals the open ledger if it passes a test. Done may be nil.
func (l *Log) sealIf(test func(*writer) bool, done func(error)) {
	l.mu.Lock()
	err := l.err
	if err != nil || l.open == nil || !test(l.open) {
		l.mu.Unlock()
		if done != nil {
			done(err)
		}
		return
	}
	defer l.mu.Unlock()
	l.roll.wanted = true
	if done != nil {
		l.roll.waiters = append(l.roll.waiters, done)
	}
	l.advance()
	l.deliverLater()
}

// shouldSeal reports whether the sweep should seal a ledger: it is old or idle, one of its stores
// has gone bad, or a new one would be better placed.
func (l *Log) shouldSeal(w *writer, v view, now time.Time) bool {
	if now.Sub(w.openedAt) >= l.m.cfg.MaxLedgerAge {
		return true
	}
	if l.pending.Len() == 0 && now.Sub(l.appendedAt) >= l.m.cfg.IdleAfter {
		return true
	}
	preferred := 0
	for _, s := range w.stores {
		st := v.find(s.identity)
		if st == nil {
			return true
		}
		if st.grade < lastResort {
			preferred++
		}
	}
	policy := l.m.replication(l.ref.Topic, v.staying)
	l.ackQuorum.Store(int32(policy.AckQuorum))
	available := v.preferred.within(v.perZone(policy.AckQuorum))
	size := max(min(available, policy.Ensemble), policy.AckQuorum)
	return preferred < min(available, size) || v.crowded(w.layout) ||
		len(w.stores) != size || w.writeQuorum != min(policy.WriteQuorum, size) || w.ackQuorum != policy.AckQuorum
}
