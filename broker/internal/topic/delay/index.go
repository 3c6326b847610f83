package delay

import (
	"container/heap"
	"slices"
	"sort"

	"github.com/RoaringBitmap/roaring/v2"
)

// index holds the delayed entries of one log. It does no I/O, and its times are Unix milliseconds.
type index struct {
	pool    pool
	regions []*region // in order, none empty
	// due is the earliest time at which a region has something to release.
	due int64

	// release is given runs of entries, as dispatcher.ComeDue is. released is the run that it has yet to be given.
	release  func(first int64, count, entries int)
	released run
}

// run is some consecutive entries of count messages each.
type run struct {
	first          int64
	count, entries int
}

// search returns the place of the first region that isn't wholly below a sequence, and whether it spans that.
func (x *index) search(sequence int64) (int, bool) {
	i := sort.Search(len(x.regions), func(i int) bool { return sequence-x.regions[i].base < regionSpan })
	return i, i < len(x.regions) && x.regions[i].base <= sequence
}

// hold adds an entry, unless it is held already.
func (x *index) hold(first int64, count int, at int64) {
	if len(x.regions) == 0 {
		x.due = never
	}
	i, found := x.search(first)
	if !found {
		x.regions = slices.Insert(x.regions, i, x.pool.newRegion(first&^(regionSpan-1)))
	}
	r := x.regions[i]
	offset := r.offset(first)
	if r.held.Contains(offset) {
		return
	}
	r.add(offset, count)
	t := newTimer(at, offset)
	if t.at() < r.horizon && len(r.timers) == cap(r.timers) {
		x.makeRoom(r)
	}
	r.setTimer(t)
	x.pool.count(r)
	x.due = min(x.due, t.at())
}

// makeRoom doubles a region's room for timers if the pool allows that, and otherwise drops the later half of them.
func (x *index) makeRoom(r *region) {
	capacity := min(max(2*cap(r.timers), minTimers), regionSpan)
	if x.pool.allows(r, capacity) {
		r.setCapacity(capacity)
	} else {
		r.keepTimers(len(r.timers) / 2)
	}
}

// advance releases what is due. It reports whether it had to release entries that may not be.
func (x *index) advance(now int64) (early bool) {
	if now < x.due {
		return false
	}
	x.update(func(r *region) {
		if r.horizon <= now {
			early = early || r.latest > now
			x.releaseAll(r)
			return
		}
		for len(r.timers) > 0 && r.timers[0].at() <= now {
			t := r.timers[0]
			heap.Pop(&r.timers)
			x.releaseEntry(r, t.offset())
		}
		if len(r.timers) < cap(r.timers)/4 {
			r.setCapacity(max(2*len(r.timers), minTimers))
		}
	}, func(r *region) bool { return r.due() <= now })
	return early
}

// update changes the regions that match, and then brings all else up to date.
func (x *index) update(change func(*region), match func(*region) bool) {
	x.due = never
	x.regions = slices.DeleteFunc(x.regions, func(r *region) bool {
		if match(r) {
			change(r)
			if r.held.IsEmpty() {
				x.pool.free(r)
				return true
			}
			x.pool.count(r)
		}
		x.due = min(x.due, r.due())
		return false
	})
	x.flush()
}

func (x *index) releaseAll(r *region) {
	for offset := range roaring.Values(r.firsts()) {
		x.addReleased(r.base+int64(offset), int(runEnd(&r.inner, offset+1)-offset))
	}
	r.held.Clear()
}

func (x *index) releaseEntry(r *region, offset uint32) {
	x.addReleased(r.base+int64(offset), r.remove(offset))
}

func (x *index) addReleased(first int64, count int) {
	if last := x.released; count != last.count || first != last.first+int64(last.count)*int64(last.entries) {
		x.flush()
		x.released = run{first: first, count: count}
	}
	x.released.entries++
}

func (x *index) flush() {
	if last := x.released; last.entries > 0 {
		x.release(last.first, last.count, last.entries)
	}
	x.released = run{}
}

// releaseBelow releases the regions that have nothing at or above a sequence.
func (x *index) releaseBelow(sequence int64) {
	x.update(x.releaseAll, func(r *region) bool { return r.base+int64(r.held.Maximum()) < sequence })
}

// limitTimers leaves no region room for more than some number of timers.
func (x *index) limitTimers(limit int) {
	x.update(func(r *region) { r.setCapacity(limit) }, func(r *region) bool { return cap(r.timers) > limit })
}

// refill replaces the timers of a region with the earliest of those that a read of its entries has found. It
// releases the entries that the read didn't find, which are removed or have come since.
func (x *index) refill(base int64, found timers) {
	x.update(func(r *region) {
		missing := r.firsts()
		found = slices.DeleteFunc(found, func(t timer) bool { return !missing.CheckedRemove(t.offset()) })
		for offset := range roaring.Values(missing) {
			x.releaseEntry(r, offset)
		}
		capacity := max(len(found), minTimers)
		for !x.pool.allows(r, capacity) {
			capacity = max(capacity/4*3, minTimers)
		}
		slices.Sort(found)
		r.timers, r.horizon, r.latest = found, never, 0
		r.setCapacity(capacity)
	}, func(r *region) bool { return r.base == base })
}

// nextHeld returns the first run of held sequences at or above from. It doesn't look for the rest of a batch in
// the region before.
func (x *index) nextHeld(from int64) (start, end int64, ok bool) {
	i, _ := x.search(from)
	for _, r := range x.regions[i:] {
		if from >= r.end {
			continue
		}
		if offset := r.held.NextValue(r.offset(from)); offset >= 0 {
			return r.base + offset, r.base + int64(runEnd(&r.held, uint32(offset))), true
		}
	}
	return 0, 0, false
}

// countHeld counts the held entries that start in [from, to).
func (x *index) countHeld(from, to int64) (count int) {
	i, _ := x.search(from)
	for _, r := range x.regions[i:] {
		if r.base >= to {
			break
		}
		start, end := uint64(r.offset(from)), uint64(r.offset(to))
		count += int(r.held.CardinalityInRange(start, end) - r.inner.CardinalityInRange(start, end))
	}
	return count
}

// free gives all memory back, and releases nothing.
func (x *index) free() {
	for _, r := range x.regions {
		x.pool.free(r)
	}
	x.regions = nil
}
