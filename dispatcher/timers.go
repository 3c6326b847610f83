package dispatcher

import "slices"

// timer says that a sequence needs attention at a time, in a unit that its user chooses.
type timer struct{ at, seq int64 }

// timers is a binary heap, earliest first. It doesn't use container/heap, which would allocate
// for each of millions of elements.
type timers []timer

func (h *timers) push(t timer) {
	s := append(*h, t)
	for i := len(s) - 1; i > 0 && s[i].at < s[(i-1)/2].at; i = (i - 1) / 2 {
		s[i], s[(i-1)/2] = s[(i-1)/2], s[i]
	}
	*h = s
}

// popDue removes and returns the earliest timer, if its time has come.
func (h *timers) popDue(now int64) (timer, bool) {
	s := *h
	if len(s) == 0 || s[0].at > now {
		return timer{}, false
	}
	due := s[0]
	s[0] = s[len(s)-1]
	*h = s[:len(s)-1]
	h.sink(0)
	h.shrink()
	return due, true
}

// retain keeps only the timers for which keep returns true.
func (h *timers) retain(keep func(timer) bool) {
	*h = slices.DeleteFunc(*h, func(t timer) bool { return !keep(t) })
	for i := len(*h)/2 - 1; i >= 0; i-- {
		h.sink(i)
	}
	h.shrink()
}

func (h *timers) sink(i int) {
	s := *h
	for child := 2*i + 1; child < len(s); i, child = child, 2*child+1 {
		if child+1 < len(s) && s[child+1].at < s[child].at {
			child++
		}
		if s[i].at <= s[child].at {
			return
		}
		s[i], s[child] = s[child], s[i]
	}
}

// shrink frees the memory that a burst of timers has left unused.
func (h *timers) shrink() {
	if cap(*h) > 1024 && len(*h) < cap(*h)/4 {
		*h = append(timers(nil), *h...)
	}
}
