package dispatcher

import (
	"math"
	"slices"

	"github.com/RoaringBitmap/roaring/v2"
)

// seqSet is a compressed, ordered set of numbers that aren't negative. It pages 32-bit bitmaps
// because those can find a neighbour without allocating, which the 64-bit kind can't.
// The zero value is empty.
type seqSet struct {
	pages []seqPage // in order, none empty
}

type seqPage struct {
	base int64
	bits *roaring.Bitmap
}

const (
	pageSpan = 1 << 32
	// shortRange is the length up to which a range is added one number at a time, since AddRange copies a whole
	// container of runs.
	shortRange = 16
)

// search returns the index of the first page that isn't wholly below n, and whether it spans n.
// There is rarely more than one.
func (s *seqSet) search(n int64) (int, bool) {
	for i, p := range s.pages {
		if n-p.base < pageSpan {
			return i, n >= p.base
		}
	}
	return len(s.pages), false
}

func (s *seqSet) empty() bool { return len(s.pages) == 0 }

func (s *seqSet) has(n int64) bool {
	i, ok := s.search(n)
	return ok && s.pages[i].bits.Contains(uint32(n))
}

func (s *seqSet) add(n int64) { s.pageFor(n).bits.Add(uint32(n)) }

// pageFor returns the page that spans n. If it is new, the caller must add to it.
func (s *seqSet) pageFor(n int64) seqPage {
	i, ok := s.search(n)
	if !ok {
		s.pages = slices.Insert(s.pages, i, seqPage{base: n &^ (pageSpan - 1), bits: roaring.New()})
	}
	return s.pages[i]
}

func (s *seqSet) addRange(from, to int64) {
	if to-from <= shortRange {
		for ; from < to; from++ {
			s.add(from)
		}
	}
	for from < to {
		p := s.pageFor(from)
		p.bits.AddRange(p.offset(from), p.offset(to))
		from = p.base + pageSpan
	}
}

func (s *seqSet) remove(n int64) {
	if i, ok := s.search(n); ok && s.pages[i].bits.CheckedRemove(uint32(n)) && s.pages[i].bits.IsEmpty() {
		s.pages = slices.Delete(s.pages, i, i+1)
	}
}

func (s *seqSet) removeBelow(n int64) { s.removeRange(0, n) }

func (s *seqSet) removeRange(from, to int64) {
	s.pages = slices.DeleteFunc(s.pages, func(p seqPage) bool {
		p.bits.RemoveRange(p.offset(from), p.offset(to))
		return p.bits.IsEmpty()
	})
}

// compress stores runs of members as such, where that is smaller.
func (s *seqSet) compress() {
	for _, p := range s.pages {
		p.bits.RunOptimize()
	}
}

func (s *seqSet) bytes() (n int) {
	for _, p := range s.pages {
		n += int(p.bits.GetSizeInBytes())
	}
	return n
}

// offset returns the place of n in the page, clamped to the page's span.
func (p seqPage) offset(n int64) uint64 { return uint64(min(max(n-p.base, 0), pageSpan)) }

// next returns the least member at or above n.
func (s *seqSet) next(n int64) (int64, bool) {
	i, _ := s.search(n)
	for _, p := range s.pages[i:] {
		if v := p.bits.NextValue(uint32(p.offset(n))); v >= 0 {
			return p.base + v, true
		}
	}
	return 0, false
}

// previous returns the greatest member at or below n.
func (s *seqSet) previous(n int64) (int64, bool) {
	for _, p := range slices.Backward(s.pages) {
		if n < p.base {
			continue
		}
		if v := p.bits.PreviousValue(uint32(min(n-p.base, math.MaxUint32))); v >= 0 {
			return p.base + v, true
		}
	}
	return 0, false
}

// hasBelow reports whether any member is less than n.
func (s *seqSet) hasBelow(n int64) bool {
	return !s.empty() && s.pages[0].base+int64(s.pages[0].bits.Minimum()) < n
}
