package outbox

import (
	"errors"
	"math"
	"time"
)

const (
	// setAsideAfter is how long a batch may wait for the socket before the queue is set aside.
	setAsideAfter = 10 * time.Millisecond
	// retryInterval is how often a queue that found no room tries again.
	retryInterval = 100 * time.Millisecond
	// checkInterval is how often a client whose queue is set aside is checked for progress.
	checkInterval = time.Second
	// stoppedAfter is how long a client may take nothing while there is no room for some queue.
	stoppedAfter = 10 * time.Second
	// maxUncounted is the memory that a batch may take beyond its charges before it counts in Plan.Stalled.
	maxUncounted = 256 << 10
	// behindAfter is how long such a batch may wait for the socket while there is no room for it.
	behindAfter = 200 * time.Millisecond
)

// Why a connection was closed while neither memory nor the spill file had room.
var (
	ErrStalled = errors.New("the client stopped reading, and the room for slow clients ran out")
	ErrBehind  = errors.New("the client is behind with messages that can't be held back, " +
		"and the room for slow clients ran out")
)

// watch follows a writer from when it first waits for the socket until it has finished a batch.
type watch struct {
	timer   *time.Timer
	since   time.Time // zero unless it is watching
	settled bool      // all that is queued has been set aside
	seen    Progress
	movedAt time.Time
	stalled bool // it counts in Stats.Stalled
}

func (o *Outbox) startWatching() {
	o.mu.Lock()
	defer o.mu.Unlock()
	w := &o.watch
	if !w.since.IsZero() || o.err != nil {
		return
	}
	w.since = time.Now()
	w.movedAt = w.since
	if w.timer == nil {
		w.timer = time.AfterFunc(setAsideAfter, o.check)
	} else {
		w.timer.Reset(setAsideAfter)
	}
}

func (o *Outbox) stopWatching() {
	if w := &o.watch; !w.since.IsZero() {
		w.timer.Stop()
		w.since, w.settled = time.Time{}, false
		o.setStalled(false)
	}
}

// unsettle has an addition to a queue that was set aside follow it.
func (o *Outbox) unsettle() {
	if w := &o.watch; w.settled {
		w.settled = false
		w.timer.Reset(setAsideAfter)
	}
}

func (o *Outbox) setStalled(stalled bool) {
	switch {
	case stalled && !o.watch.stalled:
		o.pool.stalled.Add(1)
	case !stalled && o.watch.stalled:
		o.pool.stalled.Add(-1)
	}
	o.watch.stalled = stalled
}

// check runs on the watch's timer. It sets the queue aside, and closes the connection if it must.
func (o *Outbox) check() {
	o.mu.Lock()
	defer o.mu.Unlock()
	w := &o.watch
	if w.since.IsZero() {
		return
	}
	since, fits := w.since, w.settled || o.setAside()
	if !w.since.Equal(since) {
		return // The writer got on while the lock was free.
	}
	now := time.Now()
	if o.advanced(&w.seen) {
		w.movedAt = now
	}
	o.setStalled(now.Sub(w.movedAt) >= checkInterval)
	if !fits {
		o.pool.shortAt.Store(&now)
	}
	switch {
	case now.Sub(w.movedAt) >= stoppedAfter && o.pool.shortOfRoom():
		o.drop(ErrStalled)
	case !fits && now.Sub(since) >= behindAfter && o.overdrawn():
		o.drop(ErrBehind)
	case !fits:
		w.timer.Reset(retryInterval)
	case o.current != nil && o.current.reads > 0, o.pending != nil && o.pending.size > o.pending.parked:
		w.timer.Reset(setAsideAfter) // More came during the spill.
	default:
		w.settled = true
		w.timer.Reset(checkInterval)
	}
}

// inMemory visits the batches.
func (o *Outbox) inMemory(yield func(*batch) bool) {
	_ = (o.current == nil || yield(o.current)) && (o.pending == nil || yield(o.pending))
}

// setAside moves the queue out of Plan.Reads, and reports whether there was room. It may release the lock.
//
// Deliveries go to disk once Plan.Stalled is half full. That leaves the rest for bursts to clients that are fast.
func (o *Outbox) setAside() bool {
	limit := o.pool.memory.Stalled.Limit()
	ceiling := limit
	for b := range o.inMemory {
		if b.reads > 0 {
			ceiling = limit / 2
		}
	}
	if o.park(ceiling) {
		return true
	}
	o.mu.Unlock()
	spilled := o.spill()
	o.mu.Lock()
	return spilled || o.park(math.MaxInt64)
}

// park counts the batches in Plan.Stalled and not in Plan.Reads, if the share has room below a ceiling.
func (o *Outbox) park(ceiling int64) bool {
	memory, need := o.pool.memory, int64(0)
	for b := range o.inMemory {
		need += b.size - b.parked
	}
	if memory.Stalled.Used()+need > ceiling || !memory.Stalled.TryAcquire(need) {
		return false
	}
	for b := range o.inMemory {
		memory.Reads.Release(b.reads)
		b.reads, b.parked = 0, b.size
	}
	return true
}

// overdrawn reports whether the queue has helped to force Plan.Stalled past its limit. Like any share of memory,
// that allows one item of any size, so the largest frame doesn't count.
func (o *Outbox) overdrawn() bool {
	share, forced := o.pool.memory.Stalled, false
	for b := range o.inMemory {
		forced = forced || b.forced
	}
	return forced && share.Used()-o.largest > share.Limit()
}

// spill moves both batches to the spool, and reports whether there was room. The caller holds no lock.
func (o *Outbox) spill() bool {
	o.front.Lock()
	defer o.front.Unlock()
	for range 2 {
		b := o.nextBatch()
		if b == nil {
			break
		}
		for !b.done() {
			n, err := o.spool.Write(b.segments[b.written])
			b.discard(n)
			if err != nil {
				return false
			}
		}
		o.mu.Lock()
		o.release(&o.current)
		o.mu.Unlock()
	}
	return true
}
