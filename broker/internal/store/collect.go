package store

import (
	"math"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
)

// Collect deletes for ever the ledgers whose ids are below counter and not in live. An older view
// than one it has seen brings nothing back.
//
// It also narrows a doubt about any ledger, or a tear in any, to the live ones, so the view must be of
// metadata that caught up after the store was opened. done runs once all this is durable and the
// segments with nothing left are removed; compaction follows.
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
