package store

import "sync"

// maxIntakeBytes bounds the adds that have yet to be counted against the writer's queue.
const maxIntakeBytes = 8 << 20

// intake takes adds while the writer is running. The writer holds Store.mu for a millisecond at a time to go through a
// group of small adds, and their senders would otherwise stand still meanwhile. Its lock comes after Store.mu.
type intake struct {
	mu    sync.Mutex
	calls []*call
	bytes int64
	// open is set while the writer is running, and so is sure to drain the intake again.
	open bool

	// spare is an empty slice that replaces calls at the next drain, which saves an allocation. Store.mu guards it.
	spare []*call
}

// offer reports whether the intake has taken an add.
func (in *intake) offer(c *call) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	if !in.open || in.bytes >= maxIntakeBytes {
		return false
	}
	in.calls, in.bytes = append(in.calls, c), in.bytes+cacheCharge(c.Entry)
	return true
}

// drainIntake moves the intake's adds to the writer's queue. It comes before anything else is put there, which keeps
// the order. Afterwards the intake is open if the writer is running.
func (s *Store) drainIntake() {
	in := &s.intake
	in.mu.Lock()
	calls := in.calls
	in.calls, in.bytes, in.open = in.spare, 0, s.writing && !s.closed
	in.mu.Unlock()
	for _, c := range calls {
		if c.response.Status == OK && s.stopped() == nil {
			s.wantFormat(c.Format)
		}
		s.enqueue(c)
	}
	clear(calls)
	in.spare = calls[:0]
}
