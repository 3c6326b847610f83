package cursor

import (
	"math"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
)

const (
	// sweepInterval is how far the floor moves before the bits that it passed are dropped.
	// It is the span of one bitmap container, so a sweep frees memory in whole pieces.
	sweepInterval = 1 << 16
	// probeLimit is the longest range for which testing each bit beats counting by rank.
	probeLimit = 32
	// Counting by rank walks every run below the range, which is slow in a large bitmap. If the bitmap spans more than
	// wideSpan sequences, and the range is at most 1/narrowShare of them, intersecting it with the range is quicker.
	wideSpan    = 1 << 20
	narrowShare = 16
)

// Cursor is a set of acknowledged sequences.
type Cursor struct {
	floor int64
	top   int64            // no sequence at or above it is in acked, so acks in order never touch the bitmap
	acked roaring64.Bitmap // bits below the floor mean nothing, and linger until a sweep
	swept int64            // the floor at the last sweep

	// What the next delta must carry.
	changed bool
	rewound bool // acknowledgements were taken back, which only a snapshot can express
	recent  roaring64.Bitmap
}

// New returns a cursor that has acknowledged everything below floor and nothing else.
func New(floor int64) *Cursor {
	return &Cursor{floor: max(floor, 0)}
}

// Floor returns the first unacknowledged sequence.
func (c *Cursor) Floor() int64 { return c.floor }

// Ack acknowledges [from, to). Repeats and empty ranges change nothing. A range above the floor
// costs memory in proportion to its length, so the caller keeps it within the log.
func (c *Cursor) Ack(from, to int64) {
	switch {
	case from >= to:
		return
	case from <= c.floor:
		c.AckBelow(to)
		return
	case to-from == 1:
		if !c.acked.CheckedAdd(uint64(from)) {
			return
		}
		c.recent.Add(uint64(from))
	default:
		c.acked.AddRange(uint64(from), uint64(to))
		c.recent.AddRange(uint64(from), uint64(to))
	}
	c.top = max(c.top, to)
	c.changed = true
}

// AckBelow acknowledges everything below seq.
func (c *Cursor) AckBelow(seq int64) {
	if seq <= c.floor {
		return
	}
	c.floor = c.NextUnacked(seq)
	c.changed = true
	if c.floor-c.swept >= sweepInterval {
		c.sweep()
	}
}

func (c *Cursor) sweep() {
	dropBelow(&c.acked, c.floor)
	dropBelow(&c.recent, c.floor)
	c.swept = c.floor
}

func dropBelow(b *roaring64.Bitmap, seq int64) {
	switch {
	case b.IsEmpty():
	case b.Maximum() < uint64(seq):
		b.Clear()
	default:
		b.RemoveRange(b.Minimum(), uint64(seq))
	}
}

// Acked reports whether seq is acknowledged.
func (c *Cursor) Acked(seq int64) bool {
	return seq < c.floor || seq < c.top && c.acked.Contains(uint64(seq))
}

// Unacked counts the unacknowledged sequences in [from, to).
func (c *Cursor) Unacked(from, to int64) int64 {
	from = max(from, c.floor)
	if from >= to {
		return 0
	}
	return to - from - c.countAcked(from, min(to, c.top))
}

// countAcked counts the bits in [from, to), where from is at or above the floor.
func (c *Cursor) countAcked(from, to int64) int64 {
	if span := c.top - c.floor; to-from > probeLimit && span > wideSpan && to-from <= span/narrowShare {
		var mask roaring64.Bitmap
		mask.AddRange(uint64(from), uint64(to))
		return int64(c.acked.AndCardinality(&mask))
	}
	if to-from > probeLimit {
		n := c.acked.Rank(uint64(to - 1))
		if from > 0 {
			n -= c.acked.Rank(uint64(from - 1))
		}
		return int64(n)
	}
	var n int64
	for seq := from; seq < to; seq++ {
		if c.acked.Contains(uint64(seq)) {
			n++
		}
	}
	return n
}

// NextUnacked returns the first unacknowledged sequence at or above from.
func (c *Cursor) NextUnacked(from int64) int64 {
	seq := max(from, c.floor)
	for range probeLimit {
		if !c.Acked(seq) {
			return seq
		}
		seq++
	}
	// The run is long. Double the stride until it covers a hole, and then halve it to find the hole.
	stride := int64(probeLimit)
	for c.allAcked(seq, stride) {
		seq += stride
		stride = min(stride, math.MaxInt64/2) * 2
	}
	for stride /= 2; stride > 0; stride /= 2 {
		if c.allAcked(seq, stride) {
			seq += stride
		}
	}
	return seq
}

// allAcked reports whether all n sequences from seq on are in the bitmap.
func (c *Cursor) allAcked(seq, n int64) bool {
	return n <= c.top-seq && c.countAcked(seq, seq+n) == n
}

// Reset makes seq the floor and forgets every acknowledgement at or above it.
func (c *Cursor) Reset(seq int64) {
	*c = Cursor{floor: max(seq, 0), changed: true, rewound: true}
}
