package cursor

import (
	"math"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
)

// NextAcked returns the first acknowledged sequence at or above from, or math.MaxInt64 if there is none.
func (c *Cursor) NextAcked(from int64) int64 {
	if from < c.floor {
		return from
	}
	for end := from + probeLimit; from < c.top; from++ {
		if c.acked.Contains(uint64(from)) {
			return from
		}
		if from == end {
			next, _ := c.acked.Select(c.acked.Rank(uint64(from))) // There is one, since from is below top.
			return int64(next)
		}
	}
	return math.MaxInt64
}

// UnackedByBoth counts the sequences in [from, to) that neither cursor has acknowledged.
func (c *Cursor) UnackedByBoth(other *Cursor, from, to int64) int64 {
	from = max(from, c.floor, other.floor)
	switch {
	case from >= min(to, other.top):
		return c.Unacked(from, to)
	case from >= c.top:
		return other.Unacked(from, to)
	}
	both := Cursor{acked: *roaring64.And(&c.acked, &other.acked)}
	return c.Unacked(from, to) - other.countAcked(from, to) + both.countAcked(from, to)
}

// Clone returns a cursor with the same acknowledgements, and nothing for its next delta.
func (c *Cursor) Clone() *Cursor {
	return &Cursor{floor: c.floor, top: c.top, acked: *c.acked.Clone(), swept: c.swept}
}

// Top returns the sequence after the highest one that is acknowledged.
func (c *Cursor) Top() int64 { return max(c.top, c.floor) }

// HasHoles reports whether any sequence above the floor is acknowledged.
func (c *Cursor) HasHoles() bool { return c.top > c.floor }
