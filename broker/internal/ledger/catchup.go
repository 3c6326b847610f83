package ledger

import (
	"sync/atomic"
	"time"

	"github.com/weir/weir/broker/internal/entry"
)

// Go's scheduler has no priorities, so a publish waits for a core behind whatever readers do. While a node takes
// publishes, its readers of backlogs therefore read in short slices, and share a rate that leaves
// the cores mostly free.
const (
	// catchUpPerCore is the default of Config.CatchUpRate for each core.
	catchUpPerCore = 128 << 20
	// sliceBytes is the most that such a reader takes at once.
	sliceBytes = 256 << 10
	// quietAfter is how long after the last publish readers go on giving way.
	quietAfter = 100 * time.Millisecond
	// On top of the rate, each follower of a log may read catchUpFactor times what is published to it. So the pace
	// never keeps a reader from catching up. A log saves no more than maxAllowance of that for later.
	catchUpFactor = 2
	maxAllowance  = 4 << 20
)

// catchUp paces the readers of a node that are behind.
type catchUp struct {
	pacer
	began time.Time
	// busyUntil is when the node will have been without publishes for quietAfter, counted from began.
	busyUntil atomic.Int64
}

// publishing reports whether the node has confirmed a publish within the last quietAfter.
func (c *catchUp) publishing(now time.Time) bool { return int64(now.Sub(c.began)) < c.busyUntil.Load() }

// published notes that a log has confirmed entries of some [copyCost]. The caller holds its lock.
func (l *Log) published(cost int64) {
	if l.opts.Reserve {
		return // This is a state log. If its commits counted as publishes, a reader's own acks would slow it.
	}
	c := &l.m.catchUp
	c.busyUntil.Store(int64(l.appendedAt.Sub(c.began) + quietAfter))
	l.allowance.Store(min(l.allowance.Load(), maxAllowance) + catchUpFactor*cost*int64(l.tail.followers.Load()))
}

// yields reports whether the log's readers must give way to publishes now.
func (l *Log) yields(now time.Time) bool {
	return !l.opts.Reserve && l.allowance.Load() < sliceBytes && l.m.catchUp.publishing(now)
}

// slice shortens a read that the tail cache can't serve, if it must give way to publishes.
func (l *Log) slice(limits readLimits) readLimits {
	if limits.bytes > sliceBytes && l.yields(l.m.cfg.Sched.Now()) {
		limits.bytes = sliceBytes
	}
	return limits
}

// Spend charges the follower for entries that it has read, which may delay its next read. Spend and Wait accept
// a nil follower, and their calls must not overlap.
func (f *Follower) Spend(now time.Time, entries []entry.Entry) {
	if f == nil || f.Active() {
		return
	}
	l, cost := f.log, entry.Size(entries)+entryCost*int64(len(entries))
	if l.yields(now) {
		_, f.resumeAt = l.m.catchUp.reserve(now, cost, l.m.cfg.CatchUpRate)
	} else {
		l.allowance.Add(-min(cost, max(l.allowance.Load(), 0)))
	}
}

// Wait returns how long the follower should put off its next read. One that is active never has to.
func (f *Follower) Wait(now time.Time) time.Duration {
	if f == nil || !now.Before(f.resumeAt) || f.Active() {
		return 0
	}
	return f.resumeAt.Sub(now)
}
