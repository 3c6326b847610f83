package clock

import (
	"slices"
	"sync"
	"time"
)

const (
	// maxLedgers bounds the ledgers whose arrivals are remembered, and maxRuns the runs of each.
	// The oldest are forgotten first.
	maxLedgers = 16384
	maxRuns    = 16
)

// A Run is consecutive entries of one ledger whose stamps were all off by about the same amount when they
// reached this node's store. If this node takes their log over, the run gives it their true age, even
// if the nodes don't compare clocks.
type Run struct {
	// From and Through are the first sequences of the first and the last entry.
	From, Through int64
	// Last is the uptime at which the last entry arrived.
	Last time.Duration
	// offset is that of the clock that stamped them.
	offset offset
}

// Arrival returns the uptime at which an entry arrived, and whether it belongs to the run.
func (r Run) Arrival(sequence int64, stamp time.Time) (time.Duration, bool) {
	arrival := time.Duration(stamp.UnixNano()) - r.offset
	return min(arrival, r.Last), r.From <= sequence && sequence <= r.Through
}

type arrivals struct {
	mu    sync.Mutex
	runs  map[uint64][]Run
	order []uint64 // the ledgers in runs, oldest first
}

// Arrived notes that a ledger's writer has just sent this node an entry with that sequence and
// stamp. Nothing is kept of an entry whose stamp agrees with this node's time, nor of any once the
// nodes have agreed on the time.
func (c *Clock) Arrived(ledger uint64, sequence int64, stamp time.Time) {
	if c.hasAgreed() {
		return
	}
	uptime, own := c.now()
	stamper, a := offset(stamp.UnixNano())-uptime, &c.arrivals
	if near(stamper, own, minJump) {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	runs := a.runs[ledger]
	switch n := len(runs); {
	case n > 0 && near(stamper, runs[n-1].offset, minJump):
		runs[n-1].Through, runs[n-1].Last = sequence, uptime
		return
	case n == maxRuns:
		runs = slices.Delete(runs, 0, 1)
	case n == 0:
		if len(a.order) == maxLedgers {
			delete(a.runs, a.order[0])
			a.order = a.order[1:]
		}
		a.order = append(a.order, ledger)
	}
	if a.runs == nil {
		a.runs = map[uint64][]Run{}
	}
	a.runs[ledger] = append(runs, Run{From: sequence, Through: sequence, Last: uptime, offset: stamper})
}

// Runs returns the runs of some ledgers.
func (c *Clock) Runs(ledgers []uint64) (runs []Run) {
	c.arrivals.mu.Lock()
	defer c.arrivals.mu.Unlock()
	for _, ledger := range ledgers {
		runs = append(runs, c.arrivals.runs[ledger]...)
	}
	return runs
}
