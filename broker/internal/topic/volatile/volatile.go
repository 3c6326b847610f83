// Package volatile is the message log of a non-persistent topic. Its methods are those of a ledger.Log.
//
// Invariants: an append is confirmed at once, in order, and never inside Append. The log drops its oldest entries
// when the Volatile share of memory runs short.
package volatile

import (
	"context"
	"errors"
	"slices"
	"sort"
	"sync"
	"time"

	"github.com/weir/weir/broker/internal/budget"
	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/sched"
	"github.com/weir/weir/metadata"
)

// MaxAge is how long a non-persistent topic keeps a message for a consumer that is behind,
// memory permitting.
const MaxAge = 2 * time.Second

var errClosed = errors.New("the topic is closed")

// Log keeps one topic's recent entries in memory.
type Log struct {
	memory    *budget.Plan
	sched     sched.Scheduler
	onConfirm func()

	mu         sync.Mutex
	entries    []entry.Entry
	bytes      int64
	end        int64
	unanswered []unanswered
	answering  bool
	closed     bool
}

type unanswered struct {
	size int64
	done func(error)
}

// NewLog returns an empty log, which calls onConfirm when its end has moved.
func NewLog(memory *budget.Plan, s sched.Scheduler, onConfirm func()) *Log {
	// Clients drop a message whose id is not above the last that they saw, and nothing stores
	// that; so each load counts on from the clock.
	return &Log{memory: memory, sched: s, onConfirm: onConfirm, end: s.Now().UnixNano()}
}

func (l *Log) Append(e entry.Entry, done func(error)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	e.Stamp(l.end, l.sched.Now())
	l.end = e.End()
	if !l.closed {
		l.keep(e)
	}
	l.unanswered = append(l.unanswered, unanswered{size: int64(len(e)), done: done})
	if !l.answering {
		l.answering = true
		l.sched.Go(l.answer)
	}
}

// keep holds no more of the share than it leaves free, so that busy topics can't starve the others.
func (l *Log) keep(e entry.Entry) {
	share, size := l.memory.Volatile, int64(len(e))
	for len(l.entries) > 0 && l.bytes+size > share.Limit()-share.Used() {
		l.drop(1)
	}
	if share.TryAcquire(size) {
		l.entries, l.bytes = append(l.entries, e), l.bytes+size
	}
}

func (l *Log) answer() {
	for {
		l.mu.Lock()
		appends, err := l.unanswered, l.writable()
		l.unanswered, l.answering = nil, len(appends) > 0
		l.mu.Unlock()
		if len(appends) == 0 {
			return
		}
		l.onConfirm()
		for _, a := range appends {
			a.done(err)
			l.memory.Publishes.Release(a.size)
		}
	}
}

func (l *Log) drop(count int) {
	for _, e := range l.entries[:count] {
		l.memory.Volatile.Release(int64(len(e)))
		l.bytes -= int64(len(e))
	}
	clear(l.entries[:count])
	l.entries = l.entries[count:]
	if len(l.entries) == 0 {
		l.entries = nil
	}
}

func (l *Log) writable() error {
	if l.closed {
		return errClosed
	}
	return nil
}

func (l *Log) Writable() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.writable()
}

func (l *Log) Bounds() (first, end int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.entries) == 0 {
		return l.end, l.end
	}
	return l.entries[0].First(), l.end
}

func (l *Log) Ledgers() []metadata.Ledger { return nil }

// below counts the entries that end at or below a sequence.
func (l *Log) below(sequence int64) int {
	return sort.Search(len(l.entries), func(i int) bool { return l.entries[i].End() > sequence })
}

func (l *Log) Read(_ context.Context, from int64, maxEntries, maxBytes int) ([]entry.Entry, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	entries, count := l.entries[l.below(from):], 0
	for count < min(len(entries), maxEntries) {
		maxBytes -= len(entries[count])
		if maxBytes < 0 && count > 0 {
			break
		}
		count++
	}
	return slices.Clone(entries[:count]), nil
}

func (l *Log) FindTime(_ context.Context, at time.Time) (int64, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	i := sort.Search(len(l.entries), func(i int) bool { return !l.entries[i].Time().Before(at) })
	if i < len(l.entries) {
		return l.entries[i].First(), nil
	}
	return l.end, nil
}

func (l *Log) Trim(_ context.Context, below int64) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.drop(l.below(below))
	return nil
}

// Close has nothing to finish: the answers that are due go out by themselves.
func (l *Log) Close(context.Context) error { return nil }

func (l *Log) Abandon() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	l.drop(len(l.entries))
}
