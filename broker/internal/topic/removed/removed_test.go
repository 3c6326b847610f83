package removed

import (
	"math/rand/v2"
	"testing"

	"github.com/weir/weir/cursor"
)

func TestSetAgreesWithAPlainModel(t *testing.T) {
	const size = 300
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		set, gone, acked := new(Set), [size + 1]bool{}, cursor.New(0)
		for range random.IntN(15) {
			from := random.Int64N(size) * random.Int64N(4) / 3
			to, added := min(from+1+random.Int64N(50), size), int64(0)
			for i := from; i < to; i++ {
				if !gone[i] {
					gone[i], added = true, added+1
				}
			}
			if got := set.Add(from, to); got != added {
				t.Fatalf("seed %d: Add(%d, %d) = %d, want %d", seed, from, to, got, added)
			}
			acked.Ack(to, min(to+random.Int64N(10), size))
		}
		if end := random.Int64N(size); seed%4 == 0 {
			set.ForgetFrom(end)
			clear(gone[end:])
		}
		set = set.Clone()
		var visited [size + 1]bool
		set.EachRun(0, size, func(from, to int64) {
			for i := from; i < to; i++ {
				visited[i] = true
			}
		})
		next, nextUnacked, count, backlog := int64(size), int64(size), int64(0), int64(0)
		for i := int64(size - 1); i >= 0; i-- {
			if !gone[i] {
				next, count = i, count+1
			}
			if !gone[i] && !acked.Acked(i) {
				nextUnacked, backlog = i, backlog+1
			}
			got := [...]any{
				set.Has(i), visited[i], set.Next(i), set.Count(i, size),
				set.NextUnacked(acked, i), set.Backlog(acked, i, size),
			}
			if want := [...]any{gone[i], gone[i], next, count, nextUnacked, backlog}; got != want {
				t.Fatalf("seed %d, sequence %d: got %v, want %v", seed, i, got, want)
			}
		}
		last := int64(-1)
		for end := range int64(size) {
			if got, found := set.Last(end); found != (last >= 0) || found && got != last {
				t.Fatalf("seed %d: Last(%d) = %d, %v, want %d", seed, end, got, found, last)
			}
			if !gone[end] {
				last = end
			}
		}
	}
}
