package store

import (
	"errors"
	"math"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
	"go.uber.org/zap"
)

// Collect deletes for ever the ledgers whose ids are below counter and not in live. An older view
// than one it has seen brings nothing back.
//
// It also narrows a doubt about any ledger to the live ones, so the view must be of metadata that
// caught up after the store was opened. done runs once all this is durable and the segments with
// nothing left are removed; compaction follows.
func (s *Store) Collect(counter uint64, live *roaring64.Bitmap, done func(error)) {
	live = live.Clone()
	live.RemoveRange(counter, math.MaxUint64)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.stopped(); err != nil {
		s.cfg.Sched.Go(func() { done(err) })
		return
	}
	m := s.m
	// Each view speaks only for the ids below its counter.
	unspoken := m.live.Clone()
	if counter > m.counter {
		unspoken = live.Clone()
	}
	unspoken.RemoveRange(0, min(counter, m.counter))
	live.And(m.live)
	live.Or(unspoken)
	live.RunOptimize()
	s.unsaved = s.unsaved || m.doubtAll || counter > m.counter || !live.Equals(m.live)
	m.counter, m.live = max(counter, m.counter), live

	if m.doubtAll {
		m.doubtAll = false
		m.doubted.Or(live)
	}
	m.fenced.AndNot(m.deletedAmong(m.fenced))
	m.doubted.AndNot(m.deletedAmong(m.doubted))
	dead := m.deletedAmong(s.held)
	s.held.AndNot(dead)
	s.unswept.Or(dead)
	for _, ledger := range dead.ToArray() {
		delete(s.ledgers, ledger)
		s.active.drop(ledger)
	}
	s.afterSave(done)
}

// Doubts reports the ledgers that damage may have touched, and the latest cause. While all is set
// they can't be told from the rest, until the next Collect.
func (s *Store) Doubts() (all bool, ledgers []uint64, cause string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.m.doubtAll && s.m.doubted.IsEmpty() {
		return false, nil, ""
	}
	return s.m.doubtAll, s.m.doubted.ToArray(), s.m.cause
}

// Settle ends the doubt about a ledger whose copy here is whole again, or no longer matters. Damage may
// have taken a fence, so the ledger is fenced from now on. done runs once that is durable.
func (s *Store) Settle(ledger uint64, done func(error)) {
	s.Do(Request{Op: OpFence, Store: s.identity, Ledger: ledger, Repair: true}, func(r Response) {
		s.mu.Lock()
		err := r.Err
		if err == nil {
			err = s.stopped()
		}
		if err == nil && s.m.doubtAll {
			err = errors.New("the store is in doubt about any ledger until it has seen the cluster's metadata")
		}
		if err == nil {
			s.unsaved = s.m.doubted.CheckedRemove(ledger) || s.unsaved
			s.afterSave(done)
		}
		s.mu.Unlock()
		if err != nil {
			done(err)
		}
	})
}

// doubt takes note of damage.
func (s *Store) doubt(d Damage) {
	ledgers := roaring64.BitmapOf(d.Ledgers...)
	ledgers.AndNot(s.m.deletedAmong(ledgers))
	if ledgers.IsEmpty() && !d.AnyLedger {
		return
	}
	s.cfg.Log.Error("The store is damaged, and in doubt until it is repaired", zap.String("cause", d.Cause),
		zap.Bool("anyLedger", d.AnyLedger), zap.Uint64("ledgers", ledgers.GetCardinality()))
	s.m.doubted.Or(ledgers)
	s.m.doubtAll, s.m.cause, s.unsaved = s.m.doubtAll || d.AnyLedger, d.Cause, true
}
