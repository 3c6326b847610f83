package clock

import (
	"slices"
	"sync"
	"time"
)

const (
	// maxLedgers bounds the ledgers whose arrivals are remembered, and maxRuns the runs of each.
	maxLedgers = 16384
	maxRuns    = 16
)

// A Run is entries of one ledger whose stamps were all off by about the same amount when they
// reached this node's store. It tells their true age to a node that takes their log over, even
// if the nodes don't compare clocks. It lasts until the next run of the ledger.
type Run struct {
	// From is the sequence of the first entry.
	From int64
	// offset is that of the clock that stamped them, and last the uptime at which the last came.
	offset offset
	last   time.Duration
}

type arrivals struct {
	mu    sync.Mutex
	runs  map[uint64][]Run
	order []uint64 // of the ledgers in runs, oldest first
}

// Arrived notes that a ledger's writer has just sent this node an entry with that sequence and
// stamp. Nothing is kept of a ledger while its stamps agree with this node's time.
func (c *Clock) Arrived(ledger uint64, sequence int64, stamp time.Time) {
	uptime, own := c.now()
	run, a := Run{sequence, offset(stamp.UnixNano()) - uptime, uptime}, &c.arrivals
	a.mu.Lock()
	defer a.mu.Unlock()
	runs := a.runs[ledger]
	switch n := len(runs); {
	case n == 0 && near(run.offset, own, minJump):
		return
	case n > 0 && near(run.offset, runs[n-1].offset, minJump):
		runs[n-1].last = uptime
		return
	case n == maxRuns:
		runs = slices.Delete(runs, 1, 2) // its entries join the first run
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
	a.runs[ledger] = append(runs, run)
}

// Runs returns what is known of a ledger's arrivals, in order. Entries before the first run have
// stamps that agreed with this node's time, or never came here.
func (c *Clock) Runs(ledger uint64) []Run {
	c.arrivals.mu.Lock()
	defer c.arrivals.mu.Unlock()
	return slices.Clone(c.arrivals.runs[ledger])
}

// Age returns how long ago the entry of a run with that stamp arrived.
func (c *Clock) Age(r Run, stamp time.Time) time.Duration { return at(c.uptime(), r.offset).Sub(stamp) }

// SinceLast returns how long ago the last entry of a run arrived.
func (c *Clock) SinceLast(r Run) time.Duration { return c.uptime() - r.last }
