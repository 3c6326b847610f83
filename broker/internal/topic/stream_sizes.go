package topic

import (
	"context"
	"slices"
	"sort"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/cursor"
)

// maxMarks bounds what a stream remembers of its sizes. Past it, half are dropped.
const maxMarks = 2048

// sizes tells how many bytes of a log lie between two sequences. It is exact at its marks, and
// takes the messages between two marks to be of one size.
type sizes struct {
	marks []mark // rising, never empty; the last is where the next append goes
	// rough is the end of the first ledger until that has been measured, and then 0. Part of it may
	// lie below the start, and a guess at how much could evict messages that fit.
	rough int64
}

type mark struct{ sequence, offset int64 }

// estimateSizes starts from what is known without reading: the ledgers and the appends in flight.
func (t *Topic) estimateSizes() sizes {
	stored, end := t.log.Bounds()
	z := sizes{marks: []mark{{sequence: stored}}}
	first, _ := t.Bounds()
	for _, l := range t.log.Ledgers() {
		z.extend(filledEnd(l), l.Bytes)
		if z.extend(l.EndSequence, 0); z.rough == 0 && l.EndSequence > first {
			z.rough = l.EndSequence
		}
	}
	z.extend(end, 0)
	for _, item := range t.pending {
		if item.entry != nil {
			z.extend(item.entry.End(), int64(len(item.entry)))
		}
	}
	return z
}

// appended notes an entry that has been given its sequences. A nil *stream notes nothing.
func (s *stream) appended(e entry.Entry) {
	if s != nil {
		s.sizes.extend(e.End(), int64(len(e)))
	}
}

func (z *sizes) end() int64 { return z.marks[len(z.marks)-1].sequence }

func (z *sizes) extend(end, bytes int64) {
	last := z.marks[len(z.marks)-1]
	if end <= last.sequence {
		return
	}
	if len(z.marks) >= maxMarks {
		spacing, kept := (last.offset-z.marks[0].offset)/(maxMarks/2)+1, z.marks[:1]
		for _, m := range z.marks[1:] {
			if m == last || m.offset-kept[len(kept)-1].offset >= spacing {
				kept = append(kept, m)
			}
		}
		z.marks = kept
	}
	z.marks = append(z.marks, mark{end, last.offset + bytes})
}

// above returns the index of the first mark above a sequence.
func (z *sizes) above(sequence int64) int {
	return sort.Search(len(z.marks), func(i int) bool { return z.marks[i].sequence > sequence })
}

func (z *sizes) dropBelow(sequence int64) { z.marks = z.marks[max(z.above(sequence)-1, 0):] }

// offset returns the bytes ahead of a sequence, counted from an arbitrary origin.
func (z *sizes) offset(sequence int64) int64 {
	i := z.above(sequence)
	if i == 0 || i == len(z.marks) {
		return z.marks[max(i-1, 0)].offset
	}
	a, b := z.marks[i-1], z.marks[i]
	return a.offset + scale(b.offset-a.offset, sequence-a.sequence, b.sequence-a.sequence)
}

// sequence returns the first sequence at or past an offset.
func (z *sizes) sequence(offset int64) int64 {
	first := z.marks[0].sequence
	return first + int64(sort.Search(int(z.end()-first), func(i int) bool { return z.offset(first+int64(i)) >= offset }))
}

// newest counts the last messages below end that aren't done, as far as they fit in a limit.
func (z *sizes) newest(done *cursor.Cursor, end, limit int64) (messages, bytes int64) {
	for i := len(z.marks) - 1; i > 0; i-- {
		a, b := z.marks[i-1], z.marks[i]
		left := done.Unacked(min(a.sequence, end), min(b.sequence, end))
		size := scale(b.offset-a.offset, left, b.sequence-a.sequence)
		if size > limit-bytes {
			return messages + scale(left, limit-bytes, size), limit
		}
		messages, bytes = messages+left, bytes+size
	}
	return messages, bytes
}

// measure reads the sizes of [from, to) from the log.
func (t *Topic) measure(ctx context.Context, from, to int64) (*sizes, error) {
	z := &sizes{marks: []mark{{sequence: min(from, to)}}}
	for z.end() < to {
		entries, err := t.Read(ctx, z.end(), scanEntries)
		if err != nil || len(entries) == 0 {
			return z, err
		}
		for _, e := range entries {
			z.extend(e.First(), 0) // past a gap
			z.extend(e.End(), scale(int64(len(e)), e.End()-max(e.First(), from), int64(e.Count())))
		}
	}
	return z, nil
}

// refine puts what was measured, if anything, in the place of the marks that it covers.
func (z *sizes) refine(measured *sizes) {
	if measured == nil {
		return
	}
	end := measured.end()
	shift := z.offset(end) - measured.offset(end)
	for i := range measured.marks {
		measured.marks[i].offset += shift
	}
	z.marks, z.rough = slices.Concat(measured.marks, z.marks[z.above(end):]), 0
}
