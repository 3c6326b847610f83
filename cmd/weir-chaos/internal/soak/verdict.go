package soak

import (
	"errors"
	"fmt"
	"io"
	"text/tabwriter"
	"time"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
)

// minTurnover is how many times the size of a disk must be written for a run to count.
const minTurnover = 4

func series(samples []sample, node, measure int) (values []float64) {
	for _, s := range samples {
		values = append(values, s.nodes[node].values[measure])
	}
	return values
}

func printHeading(w io.Writer) {
	fmt.Fprintf(w, "%7s %12s", "time", "written MiB")
	for _, m := range measures {
		fmt.Fprintf(w, " |%15s", m.name+m.unit)
	}
	fmt.Fprintf(w, " | %8s %8s\n", "rewrites", "unloads")
}

// printRow prints the medians of some samples for each node, and the counts of the last.
func printRow(w io.Writer, samples []sample) {
	last := samples[len(samples)-1]
	fmt.Fprintf(w, "%7s %12d", last.at.Round(time.Second), last.written/mebibyte)
	for i, m := range measures {
		fmt.Fprint(w, " |")
		for node := range cluster.Size {
			fmt.Fprintf(w, " %4.*f", m.decimals, median(series(samples, node, i)))
		}
	}
	fmt.Fprintf(w, " | %8.0f %8.0f\n", last.rewrites, last.unloads)
}

// judge prints each trend, and returns every reason for which the samples fail the run.
func judge(w io.Writer, samples []sample) error {
	var failures []error
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\nMEASURE\tNODE\tSECOND QUARTER\tLAST QUARTER\tLIMIT\tLEVELS OFF")
	for i, m := range measures {
		for node := range cluster.Size {
			t, word := trendOf(series(samples, node, i), m.margin), "yes"
			if !t.levelsOff() {
				word = "NO"
				failures = append(failures, fmt.Errorf("%s's %s rose from %.1f to %.1f%s",
					cluster.Name(node), m.name, t.early, t.late, m.unit))
			}
			fmt.Fprintf(table, "%s%s\t%s\t%.1f\t%.1f\t%.1f\t%s\n",
				m.name, m.unit, cluster.Name(node), t.early, t.late, t.limit, word)
		}
	}
	table.Flush()
	return errors.Join(append(failures, lowDisk(samples), provesLittle(samples[len(samples)-1]))...)
}

// lowDisk keeps a disk from passing because it is too full to grow.
func lowDisk(samples []sample) error {
	for _, s := range samples {
		for node, n := range s.nodes {
			if n.lowDisk {
				return fmt.Errorf("%s's disk was low at %s", cluster.Name(node), s.at.Round(time.Second))
			}
		}
	}
	return nil
}

// provesLittle fails a run that didn't do what the soak is meant to try.
func provesLittle(last sample) (err error) {
	if last.written < minTurnover*diskSize {
		err = fmt.Errorf("%d MiB were written, which is too little to show anything; run until there are %d",
			last.written/mebibyte, minTurnover*diskSize/mebibyte)
	}
	// The sparse topics of each protocol get half of the writes, so three quarters need unloads of both kinds.
	if writes := 2 * sparseTopics * float64(last.at/sparsePeriod); last.unloads < writes*3/4 {
		err = errors.Join(err, fmt.Errorf("the sparse topics stayed loaded: %.0f unloads came between %.0f writes",
			last.unloads, writes))
	}
	return errors.Join(err, cluster.Reclaimed{Rewrites: int(last.rewrites), Unloads: int(last.unloads)}.Missing())
}
