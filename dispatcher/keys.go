package dispatcher

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"sort"

	"github.com/twmb/murmur3"
)

// Slot maps a key to one of 65,536 slots as Pulsar does: the low half of its Murmur3 hash.
func Slot(key []byte) uint16 { return uint16(murmur3.Sum32(key)) }

// SlotRange is the slots from First to Last, both included.
type SlotRange struct{ First, Last uint16 }

// NeedsKeys reports whether Dispatch would look at Entry.Key now. Add can change that.
func (d *Dispatcher) NeedsKeys() bool {
	return d.config.Type == KeyShared ||
		d.config.Type == Exclusive && len(d.consumers) > 0 && len(d.consumers[0].Ranges) > 0
}

// sortedRanges returns a sorted copy of ranges, which must not overlap.
func sortedRanges(ranges []SlotRange) ([]SlotRange, error) {
	ranges = slices.Clone(ranges)
	slices.SortFunc(ranges, func(a, b SlotRange) int { return cmp.Compare(a.First, b.First) })
	for i, r := range ranges {
		if r.First > r.Last {
			return nil, fmt.Errorf("%w: [%d, %d] ends before it starts", ErrRanges, r.First, r.Last)
		}
		if i > 0 && r.First <= ranges[i-1].Last {
			return nil, overlapError(r, ranges[i-1], "the same consumer")
		}
	}
	return ranges, nil
}

func overlapError(a, b SlotRange, owner string) error {
	return fmt.Errorf("%w: [%d, %d] overlaps [%d, %d] of %s", ErrRanges, a.First, a.Last, b.First, b.Last, owner)
}

func inRanges(sorted []SlotRange, slot uint16) bool {
	i := sort.Search(len(sorted), func(i int) bool { return sorted[i].Last >= slot })
	return i < len(sorted) && sorted[i].First <= slot
}

// keyTable knows who owns each slot of a KeyShared subscription, and who holds entries of it.
// The two differ while a slot that has moved is draining.
type keyTable struct {
	owners     []ownedRange // in order
	sticky     bool         // consumers claim their ranges; like outOfOrder, set by the first of them
	outOfOrder bool

	holds   map[uint16]keyHold // unused if outOfOrder
	blocked map[uint16]trackList
}

type ownedRange struct {
	SlotRange
	owner *consumer
}

type keyHold struct {
	holder  *consumer
	entries int
}

// search returns the index of the first range that isn't wholly below slot.
func (k *keyTable) search(slot uint16) int {
	return sort.Search(len(k.owners), func(i int) bool { return k.owners[i].Last >= slot })
}

func (k *keyTable) assign(c *consumer) error {
	sticky := len(c.Ranges) > 0
	if len(k.owners) == 0 {
		k.sticky, k.outOfOrder = sticky, c.AllowOutOfOrder
	}
	switch {
	case sticky != k.sticky || c.AllowOutOfOrder != k.outOfOrder:
		return fmt.Errorf("%w (sticky ranges: %t, out-of-order delivery: %t)", errKeyPolicy, k.sticky, k.outOfOrder)
	case sticky:
		return k.claim(c)
	}
	return k.split(c)
}

func (k *keyTable) claim(c *consumer) error {
	for _, r := range c.Ranges {
		if i := k.search(r.First); i < len(k.owners) && k.owners[i].First <= r.Last {
			return overlapError(r, k.owners[i].SlotRange, fmt.Sprintf("consumer %q", k.owners[i].owner.Name))
		}
	}
	for _, r := range c.Ranges {
		k.owners = append(k.owners, ownedRange{r, c})
	}
	slices.SortFunc(k.owners, func(a, b ownedRange) int { return cmp.Compare(a.First, b.First) })
	return nil
}

// split gives a newcomer the lower half of the widest range, so that only one consumer loses keys.
func (k *keyTable) split(c *consumer) error {
	if len(k.owners) == 0 {
		k.owners = []ownedRange{{SlotRange{0, math.MaxUint16}, c}}
		return nil
	}
	widest := 0
	for i, r := range k.owners {
		if r.width() > k.owners[widest].width() {
			widest = i
		}
	}
	r := k.owners[widest]
	if r.width() == 1 {
		return fmt.Errorf("%w: every slot has a consumer of its own", ErrRanges)
	}
	middle := r.First + uint16(r.width()/2)
	k.owners[widest].First = middle
	k.owners = slices.Insert(k.owners, widest, ownedRange{SlotRange{r.First, middle - 1}, c})
	return nil
}

func (r ownedRange) width() int { return int(r.Last-r.First) + 1 }

// unassign frees a consumer's slots. Unless they were claimed, the narrower neighbour takes them.
func (k *keyTable) unassign(c *consumer) {
	owned := func(r ownedRange) bool { return r.owner == c }
	if !k.sticky && len(k.owners) > 1 {
		i := slices.IndexFunc(k.owners, owned)
		if i == 0 || i+1 < len(k.owners) && k.owners[i+1].width() <= k.owners[i-1].width() {
			k.owners[i+1].First = k.owners[i].First
		} else {
			k.owners[i-1].Last = k.owners[i].Last
		}
	}
	k.owners = slices.DeleteFunc(k.owners, owned)
}

func (k *keyTable) owner(slot uint16) *consumer {
	if i := k.search(slot); i < len(k.owners) && k.owners[i].First <= slot {
		return k.owners[i].owner
	}
	return nil
}

// recipient returns the consumer that may be sent entries of a slot now, or nil.
func (k *keyTable) recipient(slot uint16) *consumer {
	owner := k.owner(slot)
	if hold, ok := k.holds[slot]; ok && hold.holder != owner {
		return nil
	}
	return owner
}

func (k *keyTable) acquire(slot uint16, c *consumer) {
	if !k.outOfOrder {
		k.holds[slot] = keyHold{holder: c, entries: k.holds[slot].entries + 1}
	}
}

// release undoes one acquire, and reports whether the slot has drained.
func (k *keyTable) release(slot uint16) bool {
	hold, ok := k.holds[slot]
	if hold.entries > 1 {
		hold.entries--
		k.holds[slot] = hold
		return false
	}
	delete(k.holds, slot)
	return ok
}

// stall says why entries are blocked.
func (k *keyTable) stall() Stall {
	for slot := range k.blocked {
		if k.owner(slot) == nil {
			return StallKeyUnowned
		}
	}
	return StallKeyHeld
}

func (k *keyTable) rangesOf(c *consumer) []SlotRange {
	if k.sticky {
		return slices.Clone(c.Ranges)
	}
	i := slices.IndexFunc(k.owners, func(r ownedRange) bool { return r.owner == c })
	return []SlotRange{k.owners[i].SlotRange}
}
