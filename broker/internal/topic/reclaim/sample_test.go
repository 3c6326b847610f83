package reclaim

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/topic/removed"
)

func TestSampleFollowsRemovalsWhateverTheSizes(t *testing.T) {
	for seed := range uint64(20) {
		r := rand.New(rand.NewPCG(seed, 1))
		var sizes []int
		var entries []entry.Entry
		var total int64
		for b := new(message.Builder); len(sizes) < 5000; {
			first := int64(len(sizes))
			for range 1 + r.IntN(50) {
				before := b.Size()
				b.Add(message.Message{Payload: make([]byte, []int{10, 10, 10, 2000}[len(sizes)%4])})
				sizes = append(sizes, b.Size()-before)
			}
			e := b.Finish("p", 0, time.Unix(0, 0))
			e.Stamp(first, time.Unix(0, 0))
			entries, total = append(entries, e), total+int64(len(e))
		}
		gone, s := droppable{new(removed.Set), math.MaxInt64}, newSampler(total, seed)
		for _, e := range entries {
			s.add(e, gone)
		}
		// The tiny messages go first, and then the large ones from the front.
		live := total
		for _, offset := range []int{0, 1, 2, 3} {
			for i := offset; i < len(sizes); i += 4 {
				gone.removed.Add(int64(i), int64(i+1))
				live -= int64(sizes[i])
				if i%500 != offset {
					continue
				}
				estimate := s.live(gone, gone.kept(0, int64(len(sizes))))
				if off := math.Abs(float64(estimate-live)) / float64(total); off > 0.04 {
					t.Fatalf("seed %d: %d of %d bytes are live, and the estimate is %d", seed, live, total, estimate)
				}
			}
		}
	}
}

func TestNothingIsDroppableFromAReplayOn(t *testing.T) {
	gone := droppable{new(removed.Set), 5}
	gone.removed.Add(2, 10)
	if !gone.has(4) || gone.has(5) || gone.nextKept(2) != 5 || gone.nextKept(7) != 7 || gone.kept(0, 10) != 7 {
		t.Error("sequences from 5 on must stay, and 2 to 4 may go")
	}
}
