package delay

import (
	"sync/atomic"

	"github.com/weir/weir/broker/internal/budget"
)

// minTimers is how many timers a region may have however full the share is.
const minTimers = 4

// pool divides the Delays share among the regions of all a node's topics. Any region may grow until three quarters
// are used. The rest is for regions that are within their quota, and the others then shrink at their topic's tick.
type pool struct {
	share   *budget.Share
	regions *atomic.Int64
}

func (p pool) softLimit() int64 { return p.share.Limit() / 4 * 3 }

func (p pool) crowded() bool { return p.share.Used() > p.softLimit() }

func (p pool) halfUsed() bool { return p.share.Used() > p.share.Limit()/2 }

// quota returns how many timers each region could have if all had the same.
func (p pool) quota() int {
	return int(min(max(p.softLimit()/max(p.regions.Load(), 1)/timerBytes, minTimers), regionSpan))
}

// allows reports whether a region may have room for some number of timers.
func (p pool) allows(r *region, capacity int) bool {
	used := p.share.Used() + timerBytes*int64(capacity-cap(r.timers))
	return capacity <= minTimers || used <= p.softLimit() || capacity <= p.quota() && used <= p.share.Limit()
}

// count brings the share up to date after a region has changed.
func (p pool) count(r *region) {
	size := r.size()
	switch change := size - r.counted; {
	case change > 0:
		p.share.Force(change)
	case change < 0:
		p.share.Release(-change)
	}
	r.counted = size
}

func (p pool) newRegion(base int64) *region {
	p.regions.Add(1)
	return &region{base: base, horizon: never}
}

func (p pool) free(r *region) {
	p.regions.Add(-1)
	p.share.Release(r.counted)
}
