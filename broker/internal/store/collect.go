package store

import (
	"math"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
)

// Collect deletes for ever the ledgers whose ids are below counter and not in live. The two arguments are a view
// of metadata. A view that is older than an earlier one brings no ledger back.
//
// If every ledger is in doubt or torn, Collect narrows that to the live ones. So the view must come from metadata
// that caught up after the store was opened. done runs once all this is durable and the segments with no live
// ledger are removed. Compaction follows later.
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
	// A view says nothing about ids at or above its counter. Below both counters a ledger is live only if both
	// views say so. Between the counters the newer view decides.
	newerOnly := m.live.Clone()
	if counter > m.counter {
		newerOnly = live.Clone()
	}
	newerOnly.RemoveRange(0, min(counter, m.counter))
	live.And(m.live)
	live.Or(newerOnly)
	live.RunOptimize()
	s.unsaved = s.unsaved || m.doubtAll || m.tornAll || counter > m.counter || !live.Equals(m.live)
	m.counter, m.live = max(counter, m.counter), live

	if m.doubtAll {
		m.doubtAll = false
		m.doubted.Or(live)
	}
	if m.tornAll {
		m.tornAll = false
		m.torn.Or(live)
	}
	m.torn.AndNot(m.deletedAmong(m.torn))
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

// Uncollect forgets which ledgers were deleted, so that the store takes their entries again. It is
// for a recovery from metadata that may be older than the store, and may still list them. The next
// Collect deletes those that it doesn't list. done runs once the change is durable.
func (s *Store) Uncollect(done func(error)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.stopped(); err != nil {
		s.cfg.Sched.Go(func() { done(err) })
		return
	}
	s.m.counter, s.m.live, s.unsaved = 0, roaring64.New(), true
	s.afterSave(done)
}
