package latency

import (
	"testing"
	"time"
)

func TestBoundsAreInclusiveAndCountsCumulative(t *testing.T) {
	var h Histogram
	for _, d := range []time.Duration{0, finest, finest + 1, time.Millisecond, time.Millisecond + 1, time.Hour} {
		h.Record(d)
	}
	count, sum, atMost := h.Read()
	if count != 6 || sum < 3600.002 || sum > 3600.003 || len(atMost) != buckets-1 {
		t.Errorf("count %d, sum %f, %d bounds", count, sum, len(atMost))
	}
	for bound, want := range map[float64]uint64{0.000125: 2, 0.00025: 3, 0.0005: 3, 0.001: 4, 0.002: 5, 16.384: 5} {
		if atMost[bound] != want {
			t.Errorf("%d durations of at most %g s, want %d", atMost[bound], bound, want)
		}
	}
}
