package store

import "github.com/RoaringBitmap/roaring/v2/roaring64"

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
