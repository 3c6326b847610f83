package jetstream

import (
	"math/rand/v2"
	"testing"
)

func TestSizesStayCloseWithFewMarks(t *testing.T) {
	const entries, kept, largest = 100_000, 20_000, 1000
	random := rand.New(rand.NewPCG(1, 2))
	s, exact := sizes{marks: []mark{{}}}, []int64{0}
	for end := int64(1); end <= entries; end++ {
		size := 1 + random.Int64N(largest)*(end/3000%2) // runs of tiny and of large entries
		exact = append(exact, exact[end-1]+size)
		s.extend(end, size)
		first := max(end-kept, 0)
		s.dropBelow(first)
		from := first + random.Int64N(end-first)
		got, want := s.offset(end)-s.offset(from), exact[end]-exact[from]
		tolerance := int64(kept*largest/maxMarks*2 + largest)
		if end < maxMarks {
			tolerance = 0
		}
		if len(s.marks) > maxMarks || max(got-want, want-got) > tolerance {
			t.Fatalf("[%d, %d) has %d bytes, and %d marks say %d", from, end, want, len(s.marks), got)
		}
		if at := s.sequence(s.offset(from)); at > from || s.offset(at) != s.offset(from) {
			t.Fatalf("the offset of %d leads back to %d", from, at)
		}
	}
}
