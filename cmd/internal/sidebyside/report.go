package main

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
)

// figure is one measurement. The metric's name includes its unit.
type figure struct {
	metric string
	value  float64
}

// target bounds Weir's median of a metric, as a ratio to another server's if one is named.
type target struct {
	Metric  string  `json:"-"`
	Against string  `json:"against,omitempty"`
	AtLeast float64 `json:"atLeast,omitempty"`
	AtMost  float64 `json:"atMost,omitempty"`
}

type verdict struct {
	target
	Reached float64 `json:"reached"`
	Met     bool    `json:"met"`
}

// row is one metric of one scenario, by server.
type row struct {
	Scenario string               `json:"scenario"`
	Metric   string               `json:"metric"`
	Rounds   map[string][]float64 `json:"rounds"`
	Medians  map[string]float64   `json:"medians"`
	Verdicts []verdict            `json:"targets,omitempty"`
}

// results gathers the rounds of one scenario.
type results struct {
	scenario scenario
	rows     []*row
}

func (r *results) add(server string, figures []figure) {
	for _, f := range figures {
		at := slices.IndexFunc(r.rows, func(row *row) bool { return row.Metric == f.metric })
		if at < 0 {
			at = len(r.rows)
			r.rows = append(r.rows, &row{Scenario: r.scenario.name, Metric: f.metric, Rounds: map[string][]float64{}})
		}
		r.rows[at].Rounds[server] = append(r.rows[at].Rounds[server], f.value)
	}
}

// summarize takes medians, and judges the targets whose servers were all measured.
func (r *results) summarize() []*row {
	for _, row := range r.rows {
		row.Medians = map[string]float64{}
		for server, values := range row.Rounds {
			sorted := slices.Sorted(slices.Values(values))
			row.Medians[server] = (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
		}
		for _, t := range r.scenario.targets {
			reached, measured := row.Medians[weir]
			if t.Metric != row.Metric || !measured || t.Against != "" && row.Medians[t.Against] == 0 {
				continue
			}
			if t.Against != "" {
				reached /= row.Medians[t.Against]
			}
			met := reached >= t.AtLeast && (t.AtMost == 0 || reached <= t.AtMost)
			row.Verdicts = append(row.Verdicts, verdict{t, reached, met})
		}
	}
	return r.rows
}

func (v verdict) String() string {
	outcome, bound, limit := "MISSED", "at least", v.AtLeast
	if v.Met {
		outcome = "met"
	}
	if v.AtMost != 0 {
		bound, limit = "at most", v.AtMost
	}
	if v.Against == "" {
		return fmt.Sprintf("%s %g: %s", bound, limit, outcome)
	}
	return fmt.Sprintf("%.2fx %s, %s %gx: %s", v.Reached, v.Against, bound, limit, outcome)
}

func printRows(out io.Writer, rows []*row) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "SCENARIO\tMEDIAN OF\tWEIR\tNATS\tNATS-SYNCED\tTARGETS")
	for _, row := range rows {
		fmt.Fprintf(w, "%s\t%s\t", row.Scenario, row.Metric)
		for _, server := range everyServer {
			cell := "-"
			if median, measured := row.Medians[server]; measured {
				cell = number(median)
			}
			fmt.Fprint(w, cell, "\t")
		}
		verdicts := make([]string, len(row.Verdicts))
		for i, v := range row.Verdicts {
			verdicts[i] = v.String()
		}
		fmt.Fprintln(w, strings.Join(verdicts, "; "))
	}
	return w.Flush()
}

func number(value float64) string {
	if value >= 100 {
		return humanize.Comma(int64(math.Round(value)))
	}
	return fmt.Sprintf("%.3g", value)
}
