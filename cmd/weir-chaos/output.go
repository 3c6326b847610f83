package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"text/tabwriter"

	"github.com/weir/weir/cmd/weir-chaos/internal/fault"
	"github.com/weir/weir/cmd/weir-chaos/internal/report"
	"github.com/weir/weir/cmd/weir-chaos/internal/upgrade"
)

func printPlan(w io.Writer, o *options, steps []fault.Step) {
	fmt.Fprint(w, o.mix(steps))
	for _, s := range steps {
		fmt.Fprintf(w, "%6.1fs  %-15s  with a %s\n", s.At.Seconds(), s.Kind, s.Meanwhile)
	}
	if o.upgrading() {
		for i, stage := range upgrade.Stages() {
			fmt.Fprintf(w, "%2d. %s\n", i+1, stage)
		}
		fmt.Fprint(w, "after the upgrade, also:\n", o.upgradedMix())
	}
}

func printVerdict(w io.Writer, run report.Run) {
	v := run.Verdict
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\nCHECK\tCASES\tVIOLATIONS\tCLAIM")
	for _, r := range v.Results {
		fmt.Fprintf(table, "%s\t%d\t%d\t%s\n", r.Name, r.Checked, r.Violations, r.Claim)
	}
	table.Flush()
	for _, r := range v.Results {
		for _, example := range r.Examples {
			fmt.Fprintf(w, "%s: %s\n", r.Name, example)
		}
	}
	word := "FAIL"
	if run.Passed {
		word = "PASS"
	}
	fmt.Fprintf(w, "\n%s in %.0fs: %d acknowledged, %d refused, %d unknown; %d deliveries, %d of them repeats\n",
		word, run.History.End.Seconds(), v.Acknowledged, v.Refused, v.Unknown, v.Deliveries, v.Redeliveries)
	fmt.Fprintf(w, "longest stall, faults included: %.1fs for a producer, %.1fs for a consumer\n",
		v.LongestWait.Seconds(), v.LongestDelivery.Seconds())
}

// save writes the history and the report beside the logs, and returns the run's outcome.
func save(stdout io.Writer, dir string, run report.Run) error {
	historyPath, reportPath := filepath.Join(dir, "history.jsonl.gz"), filepath.Join(dir, "report.html")
	err := errors.Join(
		writeFile(historyPath, run.History.Write),
		writeFile(reportPath, func(w io.Writer) error { return report.Write(w, run) }))
	if err == nil {
		fmt.Fprintf(stdout, "report   %s\nhistory  %s\n", reportPath, historyPath)
	}
	if !run.Passed {
		return errors.Join(fmt.Errorf("the run failed; the nodes' logs are in %s", dir), run.Failure, err)
	}
	return err
}

func writeFile(path string, write func(io.Writer) error) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(write(file), file.Close())
}
