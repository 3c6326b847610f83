package dispatcher

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// The densities take the set through each kind of container, on both sides of a page's edge.
func TestSeqSetMatchesSortedSlice(t *testing.T) {
	const base, span = pageSpan - 100_000, 200_000
	rng := rand.New(rand.NewPCG(1, 0))
	for _, density := range []float64{0.0001, 0.01, 0.5, 1} {
		var set seqSet
		var want []int64
		for n := int64(base); n < base+span; n++ {
			if rng.Float64() < density {
				set.add(n)
				want = append(want, n)
			}
		}
		for round := range 3000 {
			n := base - 10 + rng.Int64N(span+20)
			i, has := slices.BinarySearch(want, n)
			equal(t, "has", set.has(n), has)
			equal(t, "hasBelow", set.hasBelow(n), i > 0)
			equal(t, "length", set.len(), len(want))
			next, ok := set.next(n)
			equal(t, "next is right", ok == (i < len(want)) && (!ok || next == want[i]), true)
			previous, ok := set.previous(n - 1)
			equal(t, "previous is right", ok == (i > 0) && (!ok || previous == want[i-1]), true)
			switch {
			case round%1000 == 999:
				set.removeBelow(n)
				want = want[i:]
			case round%500 == 250:
				to := n + rng.Int64N(1<<rng.IntN(18))
				j, _ := slices.BinarySearch(want, to)
				want = slices.Delete(want, i, j)
				if round%1000 == 250 {
					set.removeRange(n, to)
					break
				}
				set.addRange(n, to)
				for added := n; added < to; added++ {
					want = append(want, added)
				}
				slices.Sort(want)
			case has && round%8 == 0:
				set.remove(n)
				want = slices.Delete(want, i, i+1)
			}
		}
	}
}
