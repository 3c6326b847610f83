package cursor_test

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/weir/weir/cursor"
)

func TestSetOperationsAgreeWithAcked(t *testing.T) {
	const size = 600
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		var pair [2]*cursor.Cursor
		for i := range pair {
			c := cursor.New(random.Int64N(50))
			for range random.IntN(12) {
				from := random.Int64N(size - 100)
				c.Ack(from, from+1+random.Int64N(1+random.Int64N(99)))
			}
			pair[i] = c.Clone()
			c.AckBelow(size) // The clone must not follow.
		}
		a, b := pair[0], pair[1]
		to := random.Int64N(size)
		next, neither := int64(math.MaxInt64), int64(0)
		for from := int64(size); from >= 0; from-- {
			if a.Acked(from) {
				next = from
			} else if !b.Acked(from) && from < to {
				neither++
			}
			if got := a.NextAcked(from); got != next {
				t.Fatalf("seed %d: NextAcked(%d) = %d, want %d", seed, from, got, next)
			}
			if got := a.UnackedByBoth(b, from, to); got != neither {
				t.Fatalf("seed %d: UnackedByBoth(%d, %d) = %d, want %d", seed, from, to, got, neither)
			}
		}
		if a.Floor() == size {
			t.Fatalf("seed %d: the clone shares its acknowledgements", seed)
		}
	}
}
