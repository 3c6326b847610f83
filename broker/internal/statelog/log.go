// Package statelog makes the state of several sections durable in one replicated log, as deltas with a snapshot
// now and then. It knows nothing of what the sections hold.
//
// Invariants:
//   - One commit covers all sections, and is restored whole or not at all.
//   - One commit is written at a time. Whatever changes meanwhile shares the next.
//   - A change is written within commitDelay, or at once if somebody waits for it.
//   - After a write has failed nothing more is written, since the next delta would lack its base.
//   - A log that has a gap is held: it is not trimmed until Release.
//
// A Log has no lock of its own, but shares that of its sections. Its methods are called with that lock held, except
// for those that take a context.
package statelog

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/weir/weir/broker/internal/budget"
	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/broker/internal/sched"
	"github.com/weir/weir/metadata"
)

const (
	// commitDelay is how long a change may wait for others. With the write, it stays under 200 ms.
	commitDelay = 100 * time.Millisecond
	// LedgerBytes keeps the log's ledgers small, because a load reads all that isn't trimmed.
	LedgerBytes = 4 << 20
	// A snapshot is due once the deltas are larger than both the last snapshot and minDeltaBytes. It is also due once
	// they lie in maxDeltaLedgers more ledgers than their size needs.
	minDeltaBytes   = 64 << 10
	maxDeltaLedgers = 3
	// minRollAge is how long a ledger stays open even if it holds what a snapshot has replaced. Commits wait for a
	// roll, so rolls should be rare.
	minRollAge = time.Minute
	// maxWaiters bounds the requests that wait for one log.
	maxWaiters = 100_000
)

// ErrUnknownKind is what a section returns for a record that isn't its own.
var ErrUnknownKind = errors.New("its kind is from a newer version of Weir")

// A Section is one part of the durable state.
type Section interface {
	// Encode adds to a commit what has changed since the last one, or for a snapshot everything. If onDurable is
	// not nil, it is called once the commit is confirmed. Both run with the lock held.
	Encode(c *Commit, snapshot bool) (onDurable func())

	// The rest is called by Restore, in the order of the log.

	// Apply takes one record. It must not keep data.
	Apply(kind Kind, name string, data []byte) error
	// Reset forgets all records so far, because a snapshot follows.
	Reset()
	// Lost says that commits are missing at this point.
	Lost()
}

// Storage is what a Log needs of a ledger.Log.
type Storage interface {
	Append(e entry.Entry, done func(error))
	Bounds() (first, end int64)
	Ledgers() []metadata.Ledger
	Gaps() []metadata.Gap
	Read(ctx context.Context, from int64, maxEntries, maxBytes int) ([]entry.Entry, error)
	Trim(ctx context.Context, below int64) error
	Seal(ctx context.Context) error
	Close(ctx context.Context) error
	Abandon()
}

// Config describes a log.
type Config struct {
	// Name names the log's topic in errors.
	Name string
	// Context ends the wait for memory.
	Context context.Context
	Lock    sync.Locker
	Sched   sched.Scheduler
	// Memory is the share that the storage releases for each entry.
	Memory *budget.Share
	// OnFail is called without the lock after a write has failed.
	OnFail func(error)
}

// Log writes what has changed in its sections.
type Log struct {
	config   Config
	sections []Section
	storage  Storage // nil if nothing is stored
	layout   layout
	held     bool

	changed, snapshotWanted bool
	waiters                 []func(error)
	timer                   sched.Timer
	writing                 bool
	err                     error
}

// New returns a log without sections.
func New(config Config) *Log { return &Log{config: config} }

// Register adds a section, before Restore.
func (l *Log) Register(s Section) { l.sections = append(l.sections, s) }

// Held reports whether part of the log was lost, and nobody has released it since.
func (l *Log) Held() bool { return l.held }

// Changed says that a section has something to write.
func (l *Log) Changed() {
	l.changed = true
	if l.timer != nil || l.err != nil || l.storage == nil {
		return
	}
	l.timer = l.config.Sched.AfterFunc(commitDelay, func() {
		l.config.Lock.Lock()
		defer l.config.Lock.Unlock()
		l.WhenDurable(func(error) {})
	})
}

// WantSnapshot makes the next commit a snapshot, so that what a section has forgotten leaves the log.
func (l *Log) WantSnapshot() {
	l.snapshotWanted = true
	l.Changed()
}

func (l *Log) stopTimer() {
	if l.timer != nil {
		l.timer.Stop()
		l.timer = nil
	}
}

// WhenDurable calls answer, with the lock held, once every change so far is confirmed or has failed.
func (l *Log) WhenDurable(answer func(error)) {
	switch {
	case l.err != nil, l.storage == nil, !l.writing && !l.changed:
		answer(l.err)
	case len(l.waiters) >= maxWaiters:
		answer(errkind.Unavailable.Errorf("%d requests are waiting for the state log of topic %s",
			maxWaiters, l.config.Name))
	default:
		l.waiters = append(l.waiters, answer)
		if !l.writing {
			l.writing = true
			l.config.Sched.Spawn(l.writeForWaiters)
		}
	}
}

// writeForWaiters writes one commit after another for as long as somebody waits.
func (l *Log) writeForWaiters() {
	l.config.Lock.Lock()
	defer l.config.Lock.Unlock()
	for len(l.waiters) > 0 {
		waiters := l.waiters
		l.waiters = nil
		l.stopTimer()
		var err error
		if l.changed {
			err = l.commit()
		}
		for _, answer := range waiters {
			answer(err)
		}
		if err != nil {
			l.Fail(err)
			l.config.Sched.Go(func() { l.config.OnFail(err) })
		}
	}
	l.writing = false
}

func (l *Log) commit() error {
	snapshot := l.snapshotWanted || l.snapshotDue()
	l.changed, l.snapshotWanted = false, false
	var c Commit
	var callbacks []func()
	for _, s := range l.sections {
		if onDurable := s.Encode(&c, snapshot); onDurable != nil {
			callbacks = append(callbacks, onDurable)
		}
	}
	if c.size() == 0 {
		return nil
	}
	start, end, err := l.write(&c, snapshot)
	if err != nil {
		return err
	}
	l.layout.add(start, end, c.size(), snapshot)
	for _, onDurable := range callbacks {
		onDurable()
	}
	return nil
}

// write appends a commit, and returns the sequences that it took. It releases the lock meanwhile.
func (l *Log) write(c *Commit, snapshot bool) (start, end int64, err error) {
	l.config.Lock.Unlock()
	defer l.config.Lock.Lock()
	var first, last entry.Entry
	// The storage answers in order and fails all that follows a failure, so the last answer stands for all.
	err = sched.AwaitError(context.Background(), l.config.Sched, func(done func(error)) {
		for piece := range c.pieces(snapshot) {
			if err := l.config.Memory.Acquire(l.config.Context, int64(len(piece))); err != nil {
				done(err)
				return
			}
			if first == nil {
				first = piece
			}
			last = piece
			if piece.Body()[1]&lastPiece == 0 {
				l.storage.Append(piece, func(error) {})
			} else {
				l.storage.Append(piece, done)
			}
		}
	})
	if err != nil {
		return 0, 0, errkind.NotOwner.Errorf("write the state log of topic %s: %v", l.config.Name, err)
	}
	return first.First(), last.End(), nil
}

func (l *Log) snapshotDue() bool {
	if l.layout.deltaBytes > max(minDeltaBytes, l.layout.snapshotBytes) {
		return true
	}
	// A log that is used now and then gets a new ledger each time, however little it writes. Ledgers that the deltas
	// have filled don't count, or a large state would be written again for every few MiB of changes.
	ledgers := l.storage.Ledgers()
	i := len(ledgers) - maxDeltaLedgers - l.layout.deltaBytes/LedgerBytes
	return i >= 0 && ledgers[i].FirstSequence >= l.layout.snapshotEnd
}

// Fail refuses all further writes, and ends the waits for those that have not begun.
func (l *Log) Fail(cause error) {
	if l.err == nil {
		l.err = cause
	}
	l.stopTimer()
	waiters := l.waiters
	l.waiters = nil // This comes first, because the waiter of Close calls Fail in turn.
	for _, answer := range waiters {
		answer(l.err)
	}
}

// Close writes what is left and seals the storage. Later writes fail with cause.
func (l *Log) Close(ctx context.Context, cause error) error {
	err := l.withLock(ctx, func(done func(error)) {
		l.WhenDurable(func(err error) {
			l.Fail(cause)
			done(err)
		})
	})
	if err != nil || l.storage == nil {
		return err
	}
	return l.storage.Close(ctx)
}

// Abandon gives up the storage without sealing it. It needs no lock.
func (l *Log) Abandon() {
	if l.storage != nil {
		l.storage.Abandon()
	}
}

// withLock starts a step with the lock held, and waits for it without.
func (l *Log) withLock(ctx context.Context, step func(done func(error))) error {
	return sched.AwaitError(ctx, l.config.Sched, func(done func(error)) {
		l.config.Lock.Lock()
		defer l.config.Lock.Unlock()
		step(done)
	})
}
