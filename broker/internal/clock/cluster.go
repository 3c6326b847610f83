package clock

import (
	"context"
	"maps"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/sched"
)

const (
	// readingLife is how long a peer's reading counts.
	readingLife = 5 * time.Second
	// maxUndecidedReadings is how many readings of each peer may pass without a majority before that is a dispute.
	maxUndecidedReadings = 4
	// firstCheckWait is the longest that AwaitCheck waits.
	firstCheckWait = 2 * time.Second
)

// cluster is what a Clock knows of the other nodes' clocks. The Clock's lock guards it.
type cluster struct {
	// members counts the nodes that compare clocks, this one included.
	members int
	peers   map[string]reading
	// wrong says that this node's clock is far from the cluster's time, and disputed that no majority agrees.
	wrong, disputed bool
	// undecided counts the readings since a majority last agreed.
	undecided int
	// waitEnd is the uptime at which AwaitCheck stops waiting, or 0 before its first wait.
	waitEnd time.Duration
}

// reading is the offset of a peer's clock, with the uptime at which it was heard.
type reading struct {
	offset offset
	heard  time.Duration
}

func (c *Clock) hasAgreed() bool { return offset(c.agreed.Load()) != noOffset }

// SetMembers says how many nodes compare their clocks, this one included.
func (c *Clock) SetMembers(count int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.members = count
	if count <= 1 {
		c.agreed.Store(int64(noOffset))
		c.peers, c.wrong, c.disputed = nil, false, false
	}
}

// Observe records what a peer's wall clock said a moment ago.
func (c *Clock) Observe(peer string, wall time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.members <= 1 {
		return
	}
	uptime, own := c.readExactly()
	if c.peers == nil {
		c.peers = map[string]reading{}
	}
	c.peers[peer] = reading{offset(wall.UnixNano()) - uptime, uptime}
	maps.DeleteFunc(c.peers, func(_ string, r reading) bool { return uptime-r.heard > readingLife })
	offsets := []offset{own}
	for _, r := range c.peers {
		offsets = append(offsets, r.offset)
	}
	agreed, found := majority(offsets, c.members)
	if found {
		c.undecided = 0
	} else {
		c.undecided++
	}
	// A node that has yet to answer may complete a majority, so a dispute waits a while for it.
	disputed := !found && !near(slices.Min(offsets), slices.Max(offsets), Tolerance) &&
		(len(offsets) == c.members || c.undecided > maxUndecidedReadings*len(c.peers))
	if disputed && !c.disputed {
		c.log.Warn("no majority of the nodes agrees on the time; set their clocks right")
	}
	c.disputed = disputed
	if found {
		first := !c.hasAgreed()
		c.agreed.Store(int64(agreed))
		if first { // What this node's clock said before anyone had checked it must not delay expiry.
			c.past = nil
			c.current.Store(int64(c.correct(own)))
		}
	}
	wrong := c.correct(own) != own
	if wrong && !c.wrong {
		c.log.Warn("this node's clock is far from those of the other nodes, so it uses their time",
			zap.Stringer("ahead", (own-c.correct(own)).Round(time.Second)))
	} else if c.wrong && !wrong {
		c.log.Info("this node's clock agrees with those of the other nodes again")
	}
	c.wrong = wrong
}

// majority returns the median of the largest group of clocks that lie within the tolerance of each
// other, and whether that group is more than half of the members.
func majority(offsets []offset, members int) (offset, bool) {
	slices.Sort(offsets)
	var largest []offset
	for from := range offsets {
		to := from
		for to < len(offsets) && near(offsets[from], offsets[to], Tolerance) {
			to++
		}
		if to-from > len(largest) {
			largest = offsets[from:to]
		}
	}
	return largest[(len(largest)-1)/2], 2*len(largest) > members
}

// Skew returns how far a peer's clock is ahead of the cluster's time, or this node's own if peer
// is empty. It is 0 within the tolerance, and for a peer that has not been heard lately. If no
// majority has agreed yet, peers are compared with this node.
func (c *Clock) Skew(peer string) time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	uptime, compared := c.readExactly()
	reference := compared
	if c.hasAgreed() {
		reference = offset(c.agreed.Load())
	}
	if peer != "" {
		r, heard := c.peers[peer]
		if !heard || uptime-r.heard > readingLife {
			return 0
		}
		compared = r.offset
	}
	if near(compared, reference, Tolerance) {
		return 0
	}
	return (compared - reference).Round(time.Second)
}

// AwaitCheck waits until this node's clock has been compared with those of its peers. All calls
// together wait for two seconds at most, since a majority may never agree.
func (c *Clock) AwaitCheck(ctx context.Context) {
	for c.checkPending() {
		if sched.Sleep(ctx, c.sched, 10*time.Millisecond) != nil {
			return
		}
	}
}

func (c *Clock) checkPending() bool {
	if c.hasAgreed() {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.members <= 1 || c.disputed {
		return false
	}
	if c.waitEnd == 0 {
		c.waitEnd = c.uptime() + firstCheckWait
	}
	return c.uptime() < c.waitEnd
}
