package statelog

import (
	"context"
	"time"

	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/metadata"
)

// CanTrim reports whether Trim would drop or roll any of the log's ledgers, which the caller has from metadata.
func (l *Log) CanTrim(ledgers []metadata.Ledger) bool {
	return !l.held && (len(ledgers) > 1 && ledgers[1].FirstSequence <= l.layout.snapshotStart || l.rollDue())
}

// rollDue reports whether the open ledger should be sealed, so that the next snapshot frees it. Otherwise the log of a
// topic that is in steady use would grow for hours, until it had filled LedgerBytes.
func (l *Log) rollDue() bool {
	if l.storage == nil || l.layout.snapshotStart == 0 {
		return false
	}
	ledgers := l.storage.Ledgers()
	if len(ledgers) == 0 {
		return false
	}
	open := ledgers[len(ledgers)-1]
	return !open.Sealed && open.FirstSequence < l.layout.snapshotStart && open.Bytes > minDeltaBytes &&
		time.Duration(open.LastTime-open.FirstTime) >= minRollAge
}

// Trim drops the ledgers that lie before the last snapshot, unless the log is held.
func (l *Log) Trim(ctx context.Context) error {
	l.config.Lock.Lock()
	held, snapshotStart, roll := l.held, l.layout.snapshotStart, l.rollDue()
	l.config.Lock.Unlock()
	if held || l.storage == nil {
		return nil
	}
	if err := l.storage.Trim(ctx, snapshotStart); err != nil || !roll {
		return err
	}
	return l.storage.Seal(ctx)
}

// Release ends a hold, and reports whether there was one. A log is held for as long as metadata lists a gap in one
// of its ledgers. So Release writes a snapshot, and trims the ledgers before it.
func (l *Log) Release(ctx context.Context) (wasHeld bool, err error) {
	var snapshotStart int64
	err = l.withLock(ctx, func(done func(error)) {
		if wasHeld = l.held; wasHeld {
			l.WantSnapshot()
		}
		l.WhenDurable(func(err error) {
			snapshotStart = l.layout.snapshotStart
			done(err)
		})
	})
	if err != nil || !wasHeld {
		return false, err
	}
	if err := l.storage.Trim(ctx, snapshotStart); err != nil {
		return false, err
	}
	if len(l.storage.Gaps()) > 0 {
		return false, errkind.Unavailable.Errorf("the state log of topic %s still has a gap; try again", l.config.Name)
	}
	l.config.Lock.Lock()
	defer l.config.Lock.Unlock()
	l.held = false
	return true, nil
}
