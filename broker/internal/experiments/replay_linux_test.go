package experiments

import (
	"fmt"
	"slices"
	"testing"
	"time"
)

// TestReplay times publishes beside replays. The node is a process of its own, since in the
// test's process its goroutines would queue behind those of the clients. The paces take turns,
// and each figure is the median of its rounds, because the disk is slow at times.
func TestReplay(t *testing.T) {
	r := begin(t, "Replay", "Publish p50", "Publish p99", "Times the quiet p99")
	const limit, rounds, publishes = 128 * miB, 7, 2000
	node := startProcesses(t, weirBinary(t), 1, "--memory-limit", fmt.Sprint(limit))[0]
	scene := newReplayScene(t, node.pulsar, limit)
	measured := make([]struct{ rates, p50s, p99s []float64 }, len(replayPaces))
	for range rounds {
		for i, pace := range replayPaces {
			profiled := node.profile(fmt.Sprint(pace), shrunk(publishes*time.Millisecond))
			times, rate := scene.run(t, pace, shrunk(publishes))
			profiled()
			m := &measured[i]
			m.rates = append(m.rates, rate)
			m.p50s, m.p99s = append(m.p50s, times.percentile(50)), append(m.p99s, times.percentile(99))
		}
	}
	median := func(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
	for _, m := range measured {
		r.row("%.0f MB/s | %.2f ms | %.2f ms | %.1f",
			median(m.rates)/1e6, median(m.p50s), median(m.p99s), median(m.p99s)/median(measured[0].p99s))
	}
}
