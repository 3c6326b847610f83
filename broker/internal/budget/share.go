// Package budget divides the memory limit into shares and makes their users wait for room.
//
// Invariants: waiters are served in order; an empty share grants one request of any size, so
// nothing waits for ever because it is large; and the users of one share can't take from another.
package budget

import (
	"context"
	"slices"
	"sync"

	"github.com/weir/weir/broker/internal/sched"
)

// Share counts bytes against a limit. Unlike a weighted semaphore, it grants a request above the limit
// when it is empty, and it has Force.
type Share struct {
	limit int64
	sched sched.Scheduler

	mu      sync.Mutex
	used    int64
	waiters []*waiter
	// largeTurn is held by the large Fetch that may wait in line.
	largeTurn *Share
	// holders are those that can shed.
	holders  []*Holder
	shedding bool
}

type waiter struct {
	size    int64
	granted chan struct{}
}

// NewShare returns an empty share of limit bytes.
func NewShare(limit int64) *Share { return &Share{limit: limit, sched: sched.Real{}} }

// Limit returns the size of the share.
func (s *Share) Limit() int64 { return s.limit }

// Used returns the bytes that are held now.
func (s *Share) Used() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.used
}

// TryAcquire takes size bytes if that needs no wait.
func (s *Share) TryAcquire(size int64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.waiters) == 0 && s.take(size)
}

// Acquire waits until it has taken size bytes. After an error it holds nothing.
func (s *Share) Acquire(ctx context.Context, size int64) error {
	s.mu.Lock()
	if len(s.waiters) == 0 && s.take(size) {
		s.mu.Unlock()
		return nil
	}
	w := &waiter{size: size, granted: make(chan struct{})}
	s.waiters = append(s.waiters, w)
	s.mu.Unlock()

	err := s.sched.Wait(ctx, w.granted)
	if err == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := slices.Index(s.waiters, w); i >= 0 {
		s.waiters = slices.Delete(s.waiters, i, i+1)
	} else {
		s.used -= size // It was granted just as the wait ended.
	}
	s.grantWaiters()
	return err
}

// Force counts bytes that exist already, even past the limit.
func (s *Share) Force(size int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.used += size
}

// Release gives size bytes back.
func (s *Share) Release(size int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.used -= size
	if s.used < 0 {
		panic("budget: released more than was acquired")
	}
	s.grantWaiters()
}

func (s *Share) take(size int64) bool {
	if s.used > 0 && s.used+size > s.limit {
		return false
	}
	s.used += size
	return true
}

// grantWaiters serves the waiters in order, and stops at the first that doesn't fit.
func (s *Share) grantWaiters() {
	for len(s.waiters) > 0 && s.take(s.waiters[0].size) {
		close(s.waiters[0].granted)
		s.waiters[0] = nil
		s.waiters = s.waiters[1:]
	}
}
