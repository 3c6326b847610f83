package experiments

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"testing"
)

// peerRow is what `sidebyside --json` prints for one metric of a scenario.
type peerRow struct {
	Scenario, Metric string
	Rounds           map[string][]float64
	Medians          map[string]float64
}

// TestBesideNATS runs the side-by-side benchmark, and draws its rates and its CPU times.
func TestBesideNATS(t *testing.T) {
	r := begin(t, "Scenario", "Median of", "Weir", "nats-server", "nats-server, synced", "Weir's rounds",
		"nats-server's rounds")
	command := exec.Command("go", "run", "github.com/weir/weir/cmd/internal/sidebyside",
		"--json", "--weir", weirBinary(t), "--scale", fmt.Sprint(1/float64(*shrink)))
	command.Stderr = os.Stderr
	output, err := command.Output()
	must(t, err)
	var rows []peerRow
	must(t, json.Unmarshal(output, &rows))
	for _, row := range rows {
		r.row("%s | %s | %.6g | %.6g | %.6g | %.6g | %.6g", row.Scenario, row.Metric, row.Medians["weir"],
			row.Medians["nats"], row.Medians["nats-synced"], row.Rounds["weir"], row.Rounds["nats"])
	}

	type column struct{ scenario, tick string }
	for _, chart := range []struct {
		name, metric, title string
		unit                float64
	}{
		{"rates", "messages/s", "thousands a second", 1000},
		{"cpu", "server CPU s/million", "server CPU s a million", 1},
	} {
		draw := func(work, xLabel string, columns ...column) *panel {
			p := &panel{title: work + ", " + chart.title, xLabel: xLabel, bars: true}
			for _, c := range columns {
				row := rows[slices.IndexFunc(rows, func(row peerRow) bool {
					return row.Scenario == c.scenario && row.Metric == chart.metric
				})]
				p.ticks = append(p.ticks, c.tick)
				p.add("Weir, synced", row.Medians["weir"]/chart.unit)
				p.add("NATS, unsynced", row.Medians["nats"]/chart.unit)
			}
			return p
		}
		const batching = "the Pulsar client, which batches, against nats.go"
		plot(t, chart.name,
			draw("Publish", batching, column{"publish-128", "128 B"}, column{"sustained-1k", "1 KiB, 4 GB"},
				column{"cluster-publish", "128 B, 3 nodes"}),
			draw("Consume", batching, column{"consume-128", "128 B"}, column{"consume-1k", "1 KiB"}),
			draw("nats.go on both", "128 B", column{"nats-publish", "publish"}, column{"nats-consume", "consume"}))
	}
}
