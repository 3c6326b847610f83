// Package clock gives a node the time of day, guarded against a wall clock that is wrong or jumps.
//
// Invariants:
//   - Once most nodes of a cluster have agreed on the time, Now stays within [Tolerance] of that
//     time, whatever this node's wall clock says. Without peers, Now is the wall clock.
//   - What was stamped with Now while the process ran is not before Cutoff(age) until it has
//     really reached that age, to within a second, however the wall clock jumps.
//   - No time that it returns has a monotonic reading, so none can time a wait.
package clock

import (
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/sched"
)

const (
	// Tolerance is how far a node's clock may be from the cluster's time and still be used.
	Tolerance = 5 * time.Second
	// minJump is the least change against the monotonic clock that counts as a jump.
	minJump = time.Second
	// maxJumps bounds the jumps that are remembered. Past it the oldest two count as one.
	maxJumps = 64
)

// An offset is a clock's time less the uptime. It stays the same while that clock runs
// evenly, so clocks are compared by their offsets.
type offset = time.Duration

// noOffset stands for an offset that is not known.
const noOffset offset = math.MinInt64

// Clock is one node's time of day. It is safe for concurrent use.
type Clock struct {
	machine machine
	sched   sched.Scheduler
	log     *zap.Logger
	// suspended is how long the machine had been suspended when that was last asked.
	suspended atomic.Int64

	// current is the offset of Now since its last jump, and agreed that of the cluster's time.
	current, agreed atomic.Int64

	mu sync.Mutex
	// past has the offsets that Now had before, oldest first.
	past []period
	cluster
	arrivals arrivals
}

// machine is the clocks that the system has.
type machine struct {
	wall func() time.Time
	// awake is monotonic, and stands still while the machine is suspended. suspended counts that time.
	awake, suspended func() time.Duration
}

// period is the time between two jumps. It has the offset that Now had, and the uptime at which it ended.
type period struct {
	offset offset
	end    time.Duration
}

// New returns a clock that reads the time of day from wall.
func New(wall func() time.Time, log *zap.Logger) *Clock {
	start := time.Now()
	return newClock(machine{wall, func() time.Duration { return time.Since(start) }, timeSuspended}, log)
}

// NewSimulated returns a clock that takes both the time of day and the uptime from a simulation's scheduler.
func NewSimulated(s sched.Scheduler, log *zap.Logger) *Clock {
	start := s.Now()
	awake := func() time.Duration { return s.Now().Sub(start) }
	c := newClock(machine{s.Now, awake, func() time.Duration { return 0 }}, log)
	c.sched = s
	return c
}

func newClock(m machine, log *zap.Logger) *Clock {
	c := &Clock{machine: m, sched: sched.Real{}, log: log}
	c.agreed.Store(int64(noOffset))
	_, own := c.readExactly()
	c.current.Store(int64(own))
	return c
}

// Wall returns this node's own wall clock, uncorrected.
func (c *Clock) Wall() time.Time { return c.machine.wall().Round(0) }

// Now returns the time to stamp things with.
func (c *Clock) Now() time.Time {
	uptime, current := c.now()
	return at(uptime, current)
}

// Uptime returns the time since an arbitrary moment. It never jumps, and goes on while the machine is suspended.
func (c *Clock) Uptime() time.Duration {
	uptime, _ := c.now()
	return uptime
}

// UptimeAt returns the uptime at which Now gave a stamp. A stamp from before the process began is dated as if this
// clock had given it, and one from the future gets the present uptime.
func (c *Clock) UptimeAt(stamp time.Time) time.Duration {
	uptime, current := c.now()
	c.mu.Lock()
	defer c.mu.Unlock()
	// The clock may have given the same stamp in several periods. This takes the latest of them.
	p := period{current, uptime}
	for _, earlier := range slices.Backward(c.past) {
		then := time.Duration(stamp.UnixNano()) - p.offset
		if earlier.end-minJump <= then && then <= p.end+minJump {
			break
		}
		p = earlier
	}
	return min(time.Duration(stamp.UnixNano())-p.offset, uptime)
}

// Cutoff returns the time before which a stamp is certainly older than age. Whatever deletes by
// age must use it in place of Now less the age, or a jump forward would delete young messages. So it goes by the
// lowest offset that this clock has had within that age, or that any peer has while no majority has agreed.
func (c *Clock) Cutoff(age time.Duration) time.Time {
	uptime, lowest := c.now()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, p := range c.past {
		if uptime-p.end < age {
			lowest = min(lowest, p.offset)
		}
	}
	if c.members > 1 && !c.hasAgreed() {
		if len(c.peers) == 0 {
			return time.Unix(0, 0)
		}
		for _, peer := range c.peers {
			lowest = min(lowest, peer.offset)
		}
	}
	return at(uptime, lowest).Add(-age)
}

func at(uptime time.Duration, ahead offset) time.Time { return time.Unix(0, int64(uptime+ahead)) }

// now returns the uptime and the offset of Now, and notes a jump.
func (c *Clock) now() (time.Duration, offset) {
	uptime, own := c.read()
	if current := c.correct(own); near(current, offset(c.current.Load()), minJump) {
		return uptime, current
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	uptime, own = c.readExactly()
	current, former := c.correct(own), offset(c.current.Load())
	if near(current, former, minJump) {
		return uptime, current
	}
	if len(c.past) == maxJumps {
		c.past[1].offset = min(c.past[0].offset, c.past[1].offset)
		c.past = c.past[1:]
	}
	c.past = append(c.past, period{former, uptime})
	c.current.Store(int64(current))
	if !near(current, former, 2*Tolerance) {
		c.log.Warn("the clock has jumped; stored messages go on ageing by the time that has really passed",
			zap.Stringer("by", (current-former).Round(time.Second)))
	}
	return uptime, current
}

func (c *Clock) uptime() time.Duration { return c.machine.awake() + time.Duration(c.suspended.Load()) }

// read returns the uptime and the wall clock's offset.
func (c *Clock) read() (time.Duration, offset) {
	uptime := c.uptime()
	return uptime, offset(c.machine.wall().UnixNano()) - uptime
}

// readExactly is read, but notices a suspension, and tries again if the process was paused between
// its readings. The caller holds the lock.
func (c *Clock) readExactly() (time.Duration, offset) {
	for {
		c.suspended.Store(max(c.suspended.Load(), int64(c.machine.suspended())))
		if uptime, own := c.read(); c.uptime()-uptime < minJump/10 {
			return uptime, own
		}
	}
}

// correct returns the cluster's offset if the wall clock's is too far from it, and otherwise the wall clock's.
func (c *Clock) correct(own offset) offset {
	if agreed := offset(c.agreed.Load()); agreed != noOffset && !near(own, agreed, Tolerance) {
		return agreed
	}
	return own
}

func near(a, b offset, within time.Duration) bool { return max(a, b) <= min(a, b)+within }
