package budget

import (
	"cmp"
	"slices"
)

// A Holder is a table that can't wait for memory, and forgets something instead. Its owner calls [Share.Count] after
// each change, one call at a time.
type Holder struct {
	// Shed has the table forget a little and call Count. It is called without any lock.
	Shed func()

	bytes   int64
	canShed bool
}

// Count takes a holder's new size, and whether it has more than it is guaranteed. While the share is over its limit,
// a task has the largest holders shed.
func (s *Share) Count(h *Holder, bytes int64, canShed bool) {
	if bytes == h.bytes && canShed == h.canShed {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if canShed && !h.canShed {
		s.holders = append(s.holders, h)
	} else if h.canShed && !canShed {
		s.holders = slices.DeleteFunc(s.holders, func(other *Holder) bool { return other == h })
	}
	s.used += bytes - h.bytes
	h.bytes, h.canShed = bytes, canShed
	if !s.shedding && s.mustShed() {
		s.shedding = true
		s.sched.Go(s.shed)
	}
}

// Excess returns by how much the share is over its limit, or 0.
func (s *Share) Excess() int64 { return max(s.Used()-s.limit, 0) }

func (s *Share) mustShed() bool { return s.used > s.limit && len(s.holders) > 0 }

func (s *Share) shed() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.mustShed() {
		largest := slices.MaxFunc(s.holders, func(a, b *Holder) int { return cmp.Compare(a.bytes, b.bytes) })
		s.mu.Unlock()
		largest.Shed()
		s.mu.Lock()
	}
	s.shedding = false
}
