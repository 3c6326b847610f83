package ledger

import (
	"context"
	"time"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/weir/weir/metadata"
)

// Wipe asks every store to take the bytes of all deleted ledgers off its disk, so that an erased message is really
// gone. It returns once the request is in metadata. Each node's sweep acts on it, also that of a node that is down now.
func (m *Manager) Wipe(ctx context.Context) error {
	return m.proposeAndWait(ctx, metadata.NoteErasure{})
}

// followAndCollect brings the index up to date, and lets the local store delete dead ledgers if there are new ones.
// That takes two sweeps, with a sync of metadata between them. It reports whether the replica has ever caught up.
func (s *sweeper) followAndCollect(now time.Time) (caughtUp bool) {
	m := s.m
	s.mu.Lock()
	// These are read first, so that the index has all that the sync brought.
	synced, caughtUp, collected := s.synced, s.caughtUp, s.collected
	s.synced = false
	s.mu.Unlock()
	// The count of erasures is read first too, so that the index has the deletions that came before them.
	erasures := m.cfg.Metadata.State().Erasures()
	s.index.follow(m)
	spared, sparesAll := m.spared(&s.index, now)
	dead := s.index.dead() - spared.GetCardinality()
	wipe := func() {
		if !sparesAll && spared.IsEmpty() { // A ledger that a backup keeps may hold what was erased.
			m.cfg.Local.Wipe(erasures)
		}
	}
	if erasures > 0 && caughtUp && dead == collected {
		wipe()
	}
	if synced && sparesAll {
		s.mu.Lock()
		s.collecting = false
		s.mu.Unlock()
	} else if synced {
		m.cfg.Local.Collect(s.index.next, roaring64.Or(s.index.inUse(), spared), func(err error) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.collecting = false
			if err == nil {
				s.collected = dead
				wipe()
			}
		})
	} else if s.startCollection(dead, now) {
		m.cfg.Metadata.Sync(func(err error) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.collecting, s.synced, s.caughtUp = err == nil, err == nil, s.caughtUp || err == nil
		})
	}
	return caughtUp
}

// startCollection reports whether a collection is due, and notes that it has begun.
func (s *sweeper) startCollection(dead uint64, now time.Time) bool {
	doubtsAny := s.m.doubtsAnyLedger()
	s.mu.Lock()
	defer s.mu.Unlock()
	urgent := !s.caughtUp || doubtsAny
	if s.collecting || !urgent && (dead == s.collected || now.Before(s.collectAt)) {
		return false
	}
	s.collecting, s.collectAt = true, now.Add(collectSweeps*s.pause)
	return true
}

// doubtsAnyLedger reports whether the local store has damage that it can't yet pin on particular ledgers. The next
// collection narrows that to a list.
func (m *Manager) doubtsAnyLedger() bool {
	doubtsAll, _, _ := m.cfg.Local.Doubts()
	tornAll, _ := m.cfg.Local.Torn()
	return doubtsAll || tornAll
}
