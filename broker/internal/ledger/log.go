package ledger

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/ring"
	"github.com/weir/weir/broker/internal/sched"
	"github.com/weir/weir/metadata"
)

// Log is an open log. It is safe for concurrent use.
type Log struct {
	m     *Manager
	ref   metadata.LogRef
	epoch uint64
	opts  Options

	// first and end are the retained and the confirmed bound, which are read without the lock.
	first, end atomic.Int64
	// ackQuorum is the policy's, as last seen.
	ackQuorum atomic.Int32
	// allowance is what followers may read without yielding to publishes. It need not be exact.
	allowance atomic.Int64
	tail      tail // guarded by the tail cache

	mu      sync.Mutex
	version uint64 // of the log in metadata
	next    int64  // the sequence of the next append
	// appendedAt is when an append was last confirmed, or else when the log was opened, by the scheduler's clock.
	appendedAt time.Time
	// lastStamp is the time in the last entry.
	lastStamp int64
	// copying is the place of the next append, if that is a copy.
	copying *stampAt
	// pending holds the appends that are not confirmed. sent counts those that the open ledger was sent.
	pending ring.Queue[*add]
	sent    int
	open    *writer
	// draining are former ledgers whose slower stores have yet to answer.
	draining       []*writer
	roll           rollState
	checkScheduled bool
	paused         bool // the log is in the list that Resume goes through
	rewriting      bool
	closing        bool
	closers        []func(error)
	err            error

	// callbacks holds those that are due. One goroutine at a time runs them, which keeps their order.
	callbacks  ring.Queue[outcome]
	delivering bool
	moved      bool // the confirmed end has moved, so OnConfirm is due

	blocks blockIndex
}

// add is one append.
type add struct {
	entry entry.Entry
	done  func(error)
	// waiting are the stores of the current ledger that have yet to answer, and acks counts those that synced it.
	waiting slotSet
	acks    int
	copied  bool
}

type outcome struct {
	done func(error)
	err  error
}

func newLog(m *Manager, ref metadata.LogRef, epoch uint64, log metadata.Log, opts Options) *Log {
	opts.Share = cmp.Or(opts.Share, m.cfg.Memory.Publishes)
	opts.MaxLedgerBytes = cmp.Or(opts.MaxLedgerBytes, m.cfg.MaxLedgerBytes)
	l := &Log{m: m, ref: ref, epoch: epoch, opts: opts, version: log.Version, next: log.Next, lastStamp: log.LastTime}
	l.appendedAt = m.cfg.Sched.Now()
	l.first.Store(firstOf(log))
	l.end.Store(log.Next)
	l.ackQuorum.Store(math.MaxInt32)
	l.tail.start(log)
	return l
}

func firstOf(log metadata.Log) int64 {
	if len(log.Ledgers) == 0 {
		return log.Next
	}
	return log.Ledgers[0].FirstSequence
}

// Append stamps e and writes it, without blocking. The caller has taken len(e) from the log's
// share, and the log gives it back once every store has answered or been dropped.
//
// Callbacks run in the order of the appends and never inside Append. They should not block. An
// append waits as long as stores or metadata are unavailable, and fails only when the log dies;
// it may have been stored all the same.
func (l *Log) Append(e entry.Entry, done func(error)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := &add{entry: e, done: done}
	l.stamp(a)
	l.pending.Push(a)
	if l.err != nil {
		l.failPending()
	} else {
		l.advance()
	}
	l.deliverLater()
}

// Writable returns nil, or why an append would wait for long.
func (l *Log) Writable() error {
	if l.m.tracker.writable.Load() >= l.ackQuorum.Load() {
		return nil
	}
	ackQuorum, err := l.m.tracker.checkWritable(l.ref.Topic, l.opts.Reserve)
	l.ackQuorum.Store(int32(ackQuorum))
	return err
}

// Bounds returns the first sequence that is retained, and the one after the last confirmed.
func (l *Log) Bounds() (first, end int64) { return l.first.Load(), l.end.Load() }

// Ledgers returns the log's ledgers. The open one shows what it has confirmed so far. A time
// from the future is replaced by the latest at which its entry can have been stored.
func (l *Log) Ledgers() []metadata.Ledger {
	extent, _ := l.extent()
	return l.withPlausibleTimes(extent, l.m.cfg.WallClock())
}

// Gaps returns the retained sequences that were skipped for an accepted loss, in order. They
// don't change while the log is open.
func (l *Log) Gaps() []metadata.Gap {
	extent, _ := l.extent()
	var gaps []metadata.Gap
	for i := range extent.ledgers {
		gaps = append(gaps, extent.ledgers[i].Lost...)
	}
	return gaps
}

// Seal rolls the open ledger now, so that what it holds can be trimmed or rewritten. Appends go on, and wait only
// while the roll is committed. It does nothing if the open ledger has confirmed no entry.
func (l *Log) Seal(ctx context.Context) error {
	return sched.AwaitError(ctx, l.m.cfg.Sched, func(done func(error)) {
		l.sealIf(func(w *writer) bool {
			l.roll.early = w.confirmed > 0
			return l.roll.early
		}, done)
	})
}

// Trim drops the ledgers that lie wholly below a sequence. If the open one does, it is sealed first.
func (l *Log) Trim(ctx context.Context, below int64) error {
	_, err := retry(ctx, l.m.cfg.Sched, func() (struct{}, error) {
		return struct{}{}, sched.AwaitError(ctx, l.m.cfg.Sched, func(done func(error)) { l.trim(below, done) })
	})
	return err
}

func (l *Log) trim(below int64, done func(error)) {
	below = min(below, l.end.Load())
	l.sealIf(func(w *writer) bool { return w.confirmed > 0 && w.endSequence <= below }, func(err error) {
		finish := func(err error) {
			if log, _, missing := l.m.cfg.Metadata.State().Log(l.ref); missing == nil {
				l.mu.Lock()
				l.first.Store(max(l.first.Load(), min(firstOf(log), l.end.Load())))
				l.blocks.drop(0, l.first.Load())
				l.mu.Unlock()
			}
			done(asFenced(err))
		}
		log, _, _ := l.m.cfg.Metadata.State().Log(l.ref)
		if err != nil || len(log.Ledgers) == 0 || !log.Ledgers[0].Sealed || log.Ledgers[0].EndSequence > below {
			finish(err)
			return
		}
		l.m.cfg.Metadata.Propose(metadata.TrimLog{Log: l.ref, Epoch: l.epoch, Below: below}, finish)
	})
}

// asFenced marks the rejections that mean that a log is no longer this node's.
func asFenced(err error) error {
	if metadata.Rejected(err, metadata.Superseded) || metadata.Rejected(err, metadata.NotFound) {
		return fmt.Errorf("%w: %w", ErrFenced, err)
	}
	return err
}

// Close finishes the appends made so far and seals the open ledger, so that the next owner has
// nothing to take over. If ctx ends first, it abandons the log.
func (l *Log) Close(ctx context.Context) error {
	defer l.Abandon()
	return sched.AwaitError(ctx, l.m.cfg.Sched, l.close)
}

func (l *Log) close(done func(error)) {
	l.mu.Lock()
	defer l.unlockAndDeliver()
	switch {
	case l.err == ErrClosed: //nolint:errorlint // only Close and Abandon set this very value
		l.callbacks.Push(outcome{done, nil})
	case l.err != nil:
		l.callbacks.Push(outcome{done, l.err})
	default:
		l.closing, l.closers = true, append(l.closers, done)
		l.advance()
	}
}

// Abandon closes the log at once. Appends that are not confirmed fail.
func (l *Log) Abandon() { l.fail(ErrClosed) }

// fail kills the log. Callbacks run in another task, so the caller may hold locks that they take.
func (l *Log) fail(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.die(err)
	l.deliverLater()
}

func (l *Log) die(err error) {
	if l.err != nil {
		return
	}
	l.err = err
	l.retire()
	l.failPending()
	for _, done := range slices.Concat(l.roll.waiters, l.closers) {
		l.callbacks.Push(outcome{done, err})
	}
	l.roll.waiters, l.closers, l.blocks.spans = nil, nil, nil
	l.m.tail.stop(&l.tail)

	l.m.mu.Lock()
	if l.m.logs[l.ref] == l {
		delete(l.m.logs, l.ref)
	}
	l.m.mu.Unlock()
	if err != ErrClosed { //nolint:errorlint // only Close and Abandon pass this very value
		l.m.cfg.Log.Info("lost a log", logField(l.ref), zap.Error(err))
		if l.opts.OnFail != nil {
			l.callbacks.Push(outcome{l.opts.OnFail, err})
		}
	}
}

func (l *Log) failPending() {
	for l.pending.Len() > 0 {
		a := l.pending.Pop()
		l.opts.Share.Release(int64(len(a.entry)))
		l.callbacks.Push(outcome{a.done, l.err})
	}
}

// unlockAndDeliver runs the callbacks that are due, unless another goroutine is doing so.
func (l *Log) unlockAndDeliver() {
	if l.delivering {
		l.mu.Unlock()
		return
	}
	l.delivering = true
	for l.callbacks.Len() > 0 {
		due, moved := l.callbacks, l.moved
		l.callbacks, l.moved = ring.Queue[outcome]{}, false
		l.mu.Unlock()
		for due.Len() > 0 {
			o := due.Pop()
			o.done(o.err)
		}
		if moved && l.opts.OnConfirm != nil {
			l.opts.OnConfirm()
		}
		l.mu.Lock()
	}
	l.delivering = false
	l.mu.Unlock()
}

func (l *Log) deliverLater() {
	if l.callbacks.Len() > 0 && !l.delivering {
		l.m.cfg.Sched.Go(func() {
			l.mu.Lock()
			l.unlockAndDeliver()
		})
	}
}
