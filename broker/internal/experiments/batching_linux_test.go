package experiments

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"testing"
	"time"
)

// benchResult is what `weir bench --json` prints for a phase.
type benchResult struct {
	Rate float64       `json:"messagesPerSecond"`
	P50  time.Duration `json:"p50Nanos"`
	P99  time.Duration `json:"p99Nanos"`
}

func TestBatching(t *testing.T) {
	r := begin(t, "Most in a batch", "Linger", "Messages a second, flat out", "p50 at 10,000 a second", "p99")
	weir, ticks := weirBinary(t), []string{"1", "10", "100", "1000"}
	node := startProcesses(t, weir, 1)[0]
	bench := func(mode string, count, size int, linger string) benchResult {
		command := exec.Command(weir, "bench", mode, "--json", "--url", "pulsar://"+node.pulsar,
			"--count", fmt.Sprint(shrunk(count)), "--batch-messages", fmt.Sprint(size), "--linger", linger)
		command.Stderr = os.Stderr
		output, err := command.Output()
		must(t, err)
		var results []benchResult
		must(t, json.Unmarshal(output, &results))
		return results[0]
	}
	rates := &panel{title: "Thousands of messages a second, flat out", xLabel: "most messages in a batch", ticks: ticks}
	delays := &panel{title: "End-to-end p50 at 10,000 a second, ms", xLabel: "most messages in a batch", ticks: ticks}
	for _, linger := range []string{"1ms", "10ms"} {
		for _, size := range []int{1, 10, 100, 1000} {
			flatOut := bench("publish", min(size*150_000, 1_000_000), size, linger)
			steady := bench("latency", 15_000, size, linger)
			r.row("%d | %s | %.0f | %.2f ms | %.2f ms",
				size, linger, flatOut.Rate, millis(steady.P50), millis(steady.P99))
			rates.add("linger "+linger, flatOut.Rate/1000)
			delays.add("linger "+linger, millis(steady.P50))
		}
	}
	plot(t, "batching", rates, delays)
}
