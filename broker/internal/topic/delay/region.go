package delay

import (
	"container/heap"
	"math"
	"slices"
	"sort"

	"github.com/RoaringBitmap/roaring/v2"
)

const (
	// An entry belongs to the region of regionSpan sequences that has its first.
	offsetBits = 16
	regionSpan = 1 << offsetBits
	// maxTime, in the year 10889, is the latest time that a timer can hold. Later ones count as this.
	maxTime = 1<<(64-offsetBits) - 1
	never   = math.MaxInt64

	timerBytes = 8
	// regionBytes is what a region takes besides its timers and the contents of its bitmaps.
	regionBytes = 512
)

// A timer is an entry's time in Unix milliseconds, followed by the offset of its first sequence in its region.
type timer uint64

func newTimer(at int64, offset uint32) timer {
	return timer(min(at, maxTime))<<offsetBits | timer(offset)
}

func (t timer) at() int64      { return int64(t >> offsetBits) }
func (t timer) offset() uint32 { return uint32(t % regionSpan) }

// timers is a heap, earliest first. A sorted slice is one.
type timers []timer

func (h *timers) Len() int           { return len(*h) }
func (h *timers) Less(i, j int) bool { return (*h)[i] < (*h)[j] }
func (h *timers) Swap(i, j int)      { (*h)[i], (*h)[j] = (*h)[j], (*h)[i] }

func (h *timers) Push(x any) {
	t, _ := x.(timer)
	*h = append(*h, t)
}

func (h *timers) Pop() any {
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return last
}

// region has the held entries that start in [base, base+regionSpan).
type region struct {
	base int64
	// held has the offsets of all their sequences, and inner those that are not the first of their entry. The last
	// entry may reach past the span.
	held, inner roaring.Bitmap
	// end is above every sequence that it has held. It spares a subscription at the tail a search of the bitmap.
	end int64

	timers timers
	// The entries without a timer are due from horizon to latest. If there are none, horizon is never.
	horizon, latest int64
	// refilledAt is the horizon at which a refill was last tried.
	refilledAt int64
	// counted is what the region has taken from the share.
	counted int64
}

// due returns when the region next has something to release.
func (r *region) due() int64 {
	if len(r.timers) > 0 {
		return r.timers[0].at()
	}
	return r.horizon
}

// size is rounded up, so that the share is told only now and then.
func (r *region) size() int64 {
	const step = 256
	bitmaps := int64(r.held.GetSizeInBytes() + r.inner.GetSizeInBytes())
	return regionBytes + bitmaps/step*step + timerBytes*int64(cap(r.timers))
}

func (r *region) add(offset uint32, count int) {
	r.held.Add(offset)
	r.end = max(r.end, r.base+int64(offset)+int64(count))
	if count > 1 {
		from, to := uint64(offset)+1, uint64(offset)+uint64(count)
		r.held.AddRange(from, to)
		r.inner.AddRange(from, to)
	}
}

// remove takes out the entry that starts at an offset, and returns its count.
func (r *region) remove(offset uint32) (count int) {
	r.held.Remove(offset)
	from, to := offset+1, runEnd(&r.inner, offset+1)
	if from < to {
		r.held.RemoveRange(uint64(from), uint64(to))
		r.inner.RemoveRange(uint64(from), uint64(to))
	}
	return int(to - offset)
}

// firsts returns the offsets at which the held entries start.
func (r *region) firsts() *roaring.Bitmap { return roaring.AndNot(&r.held, &r.inner) }

// offset returns the place of a sequence in the region's bitmaps, or the nearest place.
func (r *region) offset(sequence int64) uint32 {
	return uint32(min(max(sequence-r.base, 0), math.MaxUint32))
}

// setTimer gives a held entry a timer if it is due before the horizon. There must be room for one.
func (r *region) setTimer(t timer) {
	if t.at() < r.horizon {
		heap.Push(&r.timers, t)
	} else {
		r.latest = max(r.latest, t.at())
	}
}

// keepTimers drops all but at most n of the timers, and brings the horizon forward to the first that it drops.
func (r *region) keepTimers(n int) {
	if len(r.timers) <= n {
		return
	}
	slices.Sort(r.timers)
	r.horizon, r.latest = r.timers[n].at(), max(r.latest, r.timers[len(r.timers)-1].at())
	n, _ = slices.BinarySearch(r.timers, newTimer(r.horizon, 0))
	r.timers = r.timers[:n]
}

// setCapacity makes room for exactly n timers.
func (r *region) setCapacity(n int) {
	r.keepTimers(n)
	r.timers = append(make(timers, 0, n), r.timers...)
}

// runEnd returns the first number at or above from that a bitmap lacks. The library's NextAbsentValue gives wrong
// answers at the edges of words and containers.
func runEnd(b *roaring.Bitmap, from uint32) uint32 {
	const probes = 8
	for range probes {
		if !b.Contains(from) {
			return from
		}
		from++
	}
	hasGap := func(length int) bool {
		return b.CardinalityInRange(uint64(from), uint64(from)+uint64(length)) < uint64(length)
	}
	limit := probes
	for !hasGap(limit) {
		limit *= 4
	}
	return from + uint32(sort.Search(limit, func(n int) bool { return hasGap(n + 1) }))
}
