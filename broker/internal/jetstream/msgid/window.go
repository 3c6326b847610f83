package msgid

import (
	"math"
	"time"

	"github.com/weir/weir/broker/internal/clock"
	"github.com/weir/weir/metadata"
)

// duplicateWindow tells which entries of a stream's log are recent enough for their ids to count.
//
// Stamps tell that, unless the former owner's clock disagreed with this node's. If this node's
// store was sent the entries, it knows when they really came.
type duplicateWindow struct {
	clock *clock.Clock
	// The window starts at cutoff by the stamps, and at start by the clock's uptime.
	cutoff time.Time
	start  time.Duration
	// skewed are the entries that came with wrong stamps. Those in the window start at skewedFrom.
	skewed     []clock.Run
	skewedFrom int64
}

func (x *IDs) duplicateWindow(ledgers []metadata.Ledger) duplicateWindow {
	// A takeover may have moved all the entries of the open ledger to another.
	ids := []uint64{x.takenOver}
	for _, l := range ledgers {
		ids = append(ids, l.ID)
	}
	c, length := x.topic.Env().Clock, x.window
	w := duplicateWindow{clock: c, cutoff: c.Cutoff(length), start: c.Uptime() - length, skewed: c.Runs(ids),
		skewedFrom: math.MaxInt64}
	for _, run := range w.skewed {
		if run.Last >= w.start {
			w.skewedFrom = min(w.skewedFrom, run.From)
		}
	}
	return w
}

// reaches reports whether a ledger may have an entry in the window.
func (w duplicateWindow) reaches(l metadata.Ledger) bool {
	return time.Unix(0, l.LastTime).After(w.cutoff) || l.EndSequence > w.skewedFrom
}

// storedAt returns the uptime at which the entry with that sequence and stamp was stored.
func (w duplicateWindow) storedAt(sequence int64, stamp time.Time) time.Duration {
	for _, run := range w.skewed {
		if arrival, found := run.Arrival(sequence, stamp); found {
			return arrival
		}
	}
	return w.clock.UptimeAt(stamp)
}
