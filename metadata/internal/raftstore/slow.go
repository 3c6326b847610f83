package raftstore

import (
	"sync"
	"time"
)

const (
	// The disk is slow once consecutive appends have each taken slowAppend or more, and slowRun in total.
	slowAppend = 100 * time.Millisecond
	slowRun    = 1500 * time.Millisecond
	// It is also slow while one append has been running for stuckAppend. An append is two syncs, so a disk that
	// takes a second per sync finishes before that, and its time can be compared with those of the other nodes.
	stuckAppend = 2250 * time.Millisecond
)

// appendTimes follows how long appends to the log take. Raft makes one at a time.
type appendTimes struct {
	mu    sync.Mutex
	began time.Time // of the one under way, or zero
	last  time.Duration
	// total is the time of the slow appends since the last quick one.
	total time.Duration
}

// time notes the start of an append, and returns what to call at its end.
func (a *appendTimes) time() (end func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.began = time.Now()
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.last, a.began = time.Since(a.began), time.Time{}
		a.total += a.last
		if a.last < slowAppend {
			a.total = 0
		}
	}
}

// Slow reports whether the disk is slow, and if so how long an append takes.
func (s *Store) Slow() (time.Duration, bool) {
	a := &s.appends
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.began.IsZero() && time.Since(a.began) >= stuckAppend {
		return time.Since(a.began), true
	}
	return a.last, a.total >= slowRun
}
