package retention

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/metadata"
)

func TestSizesKeepTheLimitAndLittleMore(t *testing.T) {
	const largest = 200 << 10
	zeros := make(entry.Entry, largest)
	for seed := range uint64(20) {
		r := rand.New(rand.NewPCG(seed, 1))
		// Entries share one buffer, so each is made again when it is needed.
		lengths := make([]int, 1000)
		for i := range lengths {
			lengths[i] = []int{30, 30, 3000, largest}[(i/100+r.IntN(2))%4]
		}
		bytes := func(from, to int64) (sum int64) {
			for _, length := range lengths[from:to] {
				sum += int64(length)
			}
			return sum
		}
		addAll := func(s *sizes, from, to int64) *sizes {
			for i := from; i < to; i++ {
				zeros.SetCount(1)
				zeros[:entry.HeaderSize].Stamp(i, time.Unix(0, 0))
				s.add(zeros[:lengths[i]])
			}
			return s
		}
		var ledgers ledger.List
		for from := int64(0); from < 800; from += 200 {
			l := metadata.Ledger{FirstSequence: from, EndSequence: from + 200, Bytes: bytes(from, from+200)}
			ledgers = append(ledgers, l)
		}
		limit, floor := 1+r.Int64N(20<<20), r.Int64N(1001)
		s := addAll(newSizes(limit, ledgers), 790, 1000)
		for {
			from := s.keepFrom(floor)
			kept := bytes(from, floor)
			if from > 0 && kept < limit {
				t.Fatalf("seed %d: a limit of %d keeps %d", seed, limit, kept)
			}
			i := s.needsReading(floor)
			if i < 0 {
				if kept > limit+4*s.spanBytes() {
					t.Errorf("seed %d: a limit of %d keeps %d", seed, limit, kept)
				}
				break
			}
			s.refine(s.spans[i], addAll(newSizes(limit, nil), s.spans[i].from, s.spans[i].to))
		}
	}
}
