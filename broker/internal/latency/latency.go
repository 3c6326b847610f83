// Package latency counts durations in fixed buckets, without a lock or an allocation.
package latency

import (
	"math/bits"
	"sync/atomic"
	"time"
)

// The first bucket ends at finest, and each bound is twice the one before. The last bucket has no upper bound.
const (
	finest  = 125 * time.Microsecond
	buckets = 19
)

// Histogram is ready to use as its zero value.
type Histogram struct {
	counts [buckets]atomic.Uint64
	sum    atomic.Int64
}

// Record counts one duration.
func (h *Histogram) Record(d time.Duration) {
	h.counts[min(bits.Len64(uint64(max(d-1, 0)/finest)), buckets-1)].Add(1)
	h.sum.Add(int64(d))
}

// Read returns the count and the sum of all durations, and how many were at most each bound.
// The sum and the bounds are in seconds.
func (h *Histogram) Read() (count uint64, sum float64, atMost map[float64]uint64) {
	atMost = map[float64]uint64{}
	for i := range buckets {
		count += h.counts[i].Load()
		if i < buckets-1 {
			atMost[float64(finest<<i)/float64(time.Second)] = count
		}
	}
	return count, time.Duration(h.sum.Load()).Seconds(), atMost
}
