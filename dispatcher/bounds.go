package dispatcher

import "github.com/weir/weir/cursor"

const (
	// boundsSweepInterval is how far the floor moves before the entries below it are forgotten.
	boundsSweepInterval = 1 << 15
	// boundsCheckInterval is how many entries are added between two looks at the size of the marks, and
	// smallBounds the size in bytes up to which they are left as they are.
	boundsCheckInterval = 1 << 12
	smallBounds         = 32 << 10
)

// entryBounds remembers where dispatched entries start and end. Each sequence has two marks:
// 2*seq if it starts an entry and 2*seq+1 if it ends one. That costs under ten bytes for a batch
// of 500, never much over two bits a message, and next to nothing for unbatched messages, whose
// marks form one run. So a consumer that never acknowledges needs no cap.
type entryBounds struct {
	marks seqSet
	swept int64 // entries below it are forgotten, and all of them are acknowledged

	unchecked     int // entries added since the size was looked at
	compactedSize int // the smallest size in bytes that was seen since the last compaction
}

func (b *entryBounds) add(e *Entry) {
	if e.First >= b.swept {
		b.marks.add(2 * e.First)
		b.marks.add(2*e.end() - 1)
		b.unchecked++
	}
}

// addUnbatched adds an entry for each sequence of [from, to).
func (b *entryBounds) addUnbatched(from, to int64) { b.marks.addRange(2*max(from, b.swept), 2*to) }

// endOf returns the end of the entry that holds seq.
func (b *entryBounds) endOf(seq int64) (int64, bool) {
	mark, ok := b.marks.next(2*seq + 1)
	if !ok || mark%2 == 0 {
		return 0, false
	}
	return mark/2 + 1, true
}

// find returns the entry that holds seq, or else the next one.
func (b *entryBounds) find(seq int64) (first, end int64, ok bool) {
	mark, ok := b.marks.next(2*seq + 1)
	if !ok {
		return 0, 0, false
	}
	if mark%2 == 0 {
		end, _ = b.endOf(mark / 2)
		return mark / 2, end, true
	}
	start, _ := b.marks.previous(2 * seq)
	return start / 2, mark/2 + 1, true
}

// countUpTo counts the entries that start in [from, to), where from is between two entries, but stops once it is
// past a limit. A sequence that is in no known entry counts as one.
func (b *entryBounds) countUpTo(from, to, limit int64) (count int64) {
	for from < to && count <= limit {
		first, end, ok := b.find(from)
		if !ok || first >= to {
			return count + to - from
		}
		count += first - from + 1
		from = end
	}
	return count
}

// sweep forgets the entries that lie wholly below the floor.
func (b *entryBounds) sweep(floor int64) {
	if floor-b.swept < boundsSweepInterval {
		return
	}
	// Stop at a known edge: an entry that was never dispatched may straddle the floor.
	mark, ok := b.marks.previous(2 * floor)
	if ok {
		b.swept = (mark + 1) / 2
		b.marks.removeBelow(2 * b.swept)
	}
}

// compact forgets the acknowledged entries above the floor, once the marks have doubled in size. Otherwise one
// message that holds the floor, such as a delayed one, would keep the marks of all that come after it.
//
// Each of their sequences becomes an entry of its own. So EntryEnd still has an answer, and the marks form one run.
func (b *entryBounds) compact(c *cursor.Cursor, position int64) {
	if b.unchecked < boundsCheckInterval {
		return
	}
	size := b.marks.bytes()
	b.unchecked, b.compactedSize = 0, min(b.compactedSize, size)
	if size <= max(smallBounds, 2*b.compactedSize) {
		return
	}
	for from := c.NextAcked(c.Floor()); from < position; {
		to := c.NextUnacked(from)
		b.flatten(from, to)
		from = c.NextAcked(to)
	}
	b.marks.compress()
	b.compactedSize = b.marks.bytes()
}

// flatten replaces the entries that lie wholly in [from, to), and the gaps between them, with one for each sequence.
func (b *entryBounds) flatten(from, to int64) {
	first, hasFirst := b.marks.next(2 * from)
	last, hasLast := b.marks.previous(2*to - 1)
	if hasFirst && hasLast {
		b.addUnbatched((first+1)/2, (last+1)/2)
	}
}
