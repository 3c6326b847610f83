package experiments

import (
	"fmt"
	"testing"
	"time"
)

// TestReplay times publishes beside replays. The node is a process of its own, since in the
// test's process its goroutines would queue behind those of the clients.
func TestReplay(t *testing.T) {
	r := begin(t, "Replay", "Publish p50", "Publish p99", "Times the quiet p99")
	const limit, publishes = 128 * miB, 10_000
	node := startProcesses(t, weirBinary(t), 1, "--memory-limit", fmt.Sprint(limit))[0]
	scene, quiet := newReplayScene(t, node.pulsar, limit), 0.0
	scene.run(t, 0, shrunk(2000)) // while the backlog is still being flushed
	for _, pace := range replayPaces {
		profiled := node.profile(fmt.Sprint(pace), shrunk(publishes*time.Millisecond))
		times, rate := scene.run(t, pace, shrunk(publishes))
		profiled()
		if pace == 0 {
			quiet = times.percentile(99)
		}
		r.row("%.0f MB/s | %.2f ms | %.2f ms | %.1f", rate/1e6, times.percentile(50), times.percentile(99), times.percentile(99)/quiet)
	}
}
