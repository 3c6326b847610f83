package dispatcher

// boundsSweepInterval is how far the floor moves before the entries below it are forgotten.
const boundsSweepInterval = 1 << 15

// entryBounds remembers where dispatched entries start and end. Each sequence has two marks:
// 2*seq if it starts an entry and 2*seq+1 if it ends one. That costs under ten bytes for a batch
// of 500, never much over two bits a message, and next to nothing for unbatched messages, whose
// marks form one run. So a consumer that never acknowledges needs no cap.
type entryBounds struct {
	marks seqSet
	swept int64 // entries below it are forgotten, and all of them are acknowledged
}

func (b *entryBounds) add(e *Entry) {
	if e.First >= b.swept {
		b.marks.add(2 * e.First)
		b.marks.add(2*e.end() - 1)
	}
}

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

// startsIn counts the entries that start in [from, to), where from is between two entries.
func (b *entryBounds) startsIn(from, to int64) int {
	return (b.marks.count(2*from, 2*to) + 1) / 2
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
