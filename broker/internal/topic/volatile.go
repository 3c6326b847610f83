package topic

import (
	"context"
	"errors"
	"slices"
	"sort"
	"sync"
	"time"

	"github.com/weir/weir/broker/internal/budget"
	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/metadata"
)

// volatileAge is how long a non-persistent topic keeps a message for a consumer that is behind,
// memory permitting.
const volatileAge = 2 * time.Second

var errVolatileClosed = errors.New("the topic is closed")

// volatileLog is the messageLog of a non-persistent topic. It confirms at once, and drops its
// oldest entries when the Volatile share runs short.
type volatileLog struct {
	memory    *budget.Plan
	onConfirm func()

	mu         sync.Mutex
	entries    []entry.Entry
	bytes      int64
	end        int64
	unanswered []volatileAppend
	answering  bool
	closed     bool
}

type volatileAppend struct {
	size int64
	done func(error)
}

func newVolatileLog(memory *budget.Plan, onConfirm func()) *volatileLog {
	// Clients drop a message whose id is not above the last that they saw, and nothing stores
	// that; so each load counts on from the clock.
	return &volatileLog{memory: memory, onConfirm: onConfirm, end: time.Now().UnixNano()}
}

func (l *volatileLog) Append(e entry.Entry, done func(error)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	e.Stamp(l.end, time.Now())
	l.end = e.End()
	if !l.closed {
		l.keep(e)
	}
	l.unanswered = append(l.unanswered, volatileAppend{size: int64(len(e)), done: done})
	if !l.answering {
		l.answering = true
		go l.answer()
	}
}

// keep holds no more of the share than it leaves free, so that busy topics can't starve the others.
func (l *volatileLog) keep(e entry.Entry) {
	share, size := l.memory.Volatile, int64(len(e))
	for len(l.entries) > 0 && l.bytes+size > share.Limit()-share.Used() {
		l.drop(1)
	}
	if share.TryAcquire(size) {
		l.entries, l.bytes = append(l.entries, e), l.bytes+size
	}
}

func (l *volatileLog) answer() {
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

func (l *volatileLog) drop(count int) {
	for _, e := range l.entries[:count] {
		l.memory.Volatile.Release(int64(len(e)))
		l.bytes -= int64(len(e))
	}
	clear(l.entries[:count])
	if l.entries = l.entries[count:]; len(l.entries) == 0 {
		l.entries = nil
	}
}

func (l *volatileLog) writable() error {
	if l.closed {
		return errVolatileClosed
	}
	return nil
}

func (l *volatileLog) Writable() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.writable()
}

func (l *volatileLog) Bounds() (first, end int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.entries) == 0 {
		return l.end, l.end
	}
	return l.entries[0].First(), l.end
}

func (l *volatileLog) Ledgers() []metadata.Ledger { return nil }

// below counts the entries that end at or below a sequence.
func (l *volatileLog) below(sequence int64) int {
	return sort.Search(len(l.entries), func(i int) bool { return l.entries[i].End() > sequence })
}

func (l *volatileLog) Read(_ context.Context, from int64, maxEntries, maxBytes int) ([]entry.Entry, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	entries, count := l.entries[l.below(from):], 0
	for count < min(len(entries), maxEntries) {
		if maxBytes -= len(entries[count]); maxBytes < 0 && count > 0 {
			break
		}
		count++
	}
	return slices.Clone(entries[:count]), nil
}

func (l *volatileLog) Last(context.Context) (entry.Entry, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.entries) == 0 {
		return nil, nil
	}
	return l.entries[len(l.entries)-1], nil
}

func (l *volatileLog) FindTime(_ context.Context, at time.Time) (int64, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if i := sort.Search(len(l.entries), func(i int) bool { return !l.entries[i].Time().Before(at) }); i < len(l.entries) {
		return l.entries[i].First(), nil
	}
	return l.end, nil
}

func (l *volatileLog) Trim(_ context.Context, below int64) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.drop(l.below(below))
	return nil
}

// Close has nothing to finish: the answers that are due go out by themselves.
func (l *volatileLog) Close(context.Context) error { return nil }

func (l *volatileLog) Abandon() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	l.drop(len(l.entries))
}
