package jetstream

import (
	"context"
	"math"
	"slices"
	"sort"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/broker/internal/topic"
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

func (s *sizes) end() int64 { return s.marks[len(s.marks)-1].sequence }

func (s *sizes) extend(end, bytes int64) {
	last := s.marks[len(s.marks)-1]
	if end <= last.sequence {
		return
	}
	if len(s.marks) >= maxMarks {
		spacing, kept := (last.offset-s.marks[0].offset)/(maxMarks/2)+1, s.marks[:1]
		for _, m := range s.marks[1:] {
			if m == last || m.offset-kept[len(kept)-1].offset >= spacing {
				kept = append(kept, m)
			}
		}
		s.marks = kept
	}
	s.marks = append(s.marks, mark{end, last.offset + bytes})
}

// above returns the index of the first mark above a sequence.
func (s *sizes) above(sequence int64) int {
	return sort.Search(len(s.marks), func(i int) bool { return s.marks[i].sequence > sequence })
}

func (s *sizes) dropBelow(sequence int64) { s.marks = s.marks[max(s.above(sequence)-1, 0):] }

// offset returns the bytes ahead of a sequence, counted from an arbitrary origin.
func (s *sizes) offset(sequence int64) int64 {
	i := s.above(sequence)
	if i == 0 || i == len(s.marks) {
		return s.marks[max(i-1, 0)].offset
	}
	a, b := s.marks[i-1], s.marks[i]
	return a.offset + scale(b.offset-a.offset, sequence-a.sequence, b.sequence-a.sequence)
}

// sequence returns the first sequence at or past an offset.
func (s *sizes) sequence(offset int64) int64 {
	first := s.marks[0].sequence
	reached := func(i int) bool { return s.offset(first+int64(i)) >= offset }
	return first + int64(sort.Search(int(s.end()-first), reached))
}

// newest counts the last messages below end that aren't done, as far as they fit in a limit.
func (s *sizes) newest(done *cursor.Cursor, end, limit int64) (messages, bytes int64) {
	for i := len(s.marks) - 1; i > 0; i-- {
		a, b := s.marks[i-1], s.marks[i]
		left := done.Unacked(min(a.sequence, end), min(b.sequence, end))
		size := scale(b.offset-a.offset, left, b.sequence-a.sequence)
		if size > limit-bytes {
			return messages + scale(left, limit-bytes, size), limit
		}
		messages, bytes = messages+left, bytes+size
	}
	return messages, bytes
}

// refine puts what was measured in the place of the marks that it covers.
func (s *sizes) refine(measured *sizes) {
	end := measured.end()
	shift := s.offset(end) - measured.offset(end)
	for i := range measured.marks {
		measured.marks[i].offset += shift
	}
	s.marks, s.rough = slices.Concat(measured.marks, s.marks[s.above(end):]), 0
}

// estimateSizes starts from what is known without reading: the ledgers and the appends in flight.
func (s *lockedStream) estimateSizes() sizes {
	stored, end := s.handle.topic.Stored().Bounds()
	estimate := sizes{marks: []mark{{sequence: stored}}}
	first, _ := s.view.Bounds()
	for _, l := range s.view.Ledgers() {
		estimate.extend(ledger.FilledEnd(l), l.Bytes)
		estimate.extend(l.EndSequence, 0)
		if estimate.rough == 0 && l.EndSequence > first {
			estimate.rough = l.EndSequence
		}
	}
	estimate.extend(end, 0)
	for e := range s.topic.Appends.Unanswered {
		estimate.extend(e.End(), int64(len(e)))
	}
	return estimate
}

// readSizes reads the sizes from a view's start up to a sequence.
func readSizes(ctx context.Context, view topic.View, to int64) (*sizes, error) {
	from, _ := view.Bounds()
	s := &sizes{marks: []mark{{sequence: min(from, to)}}}
	err := view.Scan(ctx, from, to, func(e entry.Entry) {
		s.extend(e.First(), 0) // past a gap
		s.extend(e.End(), scale(int64(len(e)), e.End()-max(e.First(), from), int64(e.Count())))
	})
	if err == nil {
		s.extend(to, 0) // past a gap at the end
	}
	return s, err
}

// scale returns value*part/whole, rounded down, without overflow.
func scale(value, part, whole int64) int64 {
	return int64(math.Floor(float64(value) * float64(part) / float64(whole)))
}
