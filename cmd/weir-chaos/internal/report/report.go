// Package report writes a run as one HTML page that needs no script and no network.
package report

import (
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

// The plot's area, in the units of the page's SVG.
const (
	width, height = 1000, 200
	maxPoints     = 400
	minBucket     = 250 * time.Millisecond
)

//go:embed report.html
var source string

var page = template.Must(template.New("report").Funcs(template.FuncMap{
	"count":   func(n int) string { return humanize.Comma(int64(n)) },
	"seconds": func(d time.Duration) string { return fmt.Sprintf("%.1f s", d.Seconds()) },
}).Parse(source))

// Run is what a report shows.
type Run struct {
	Command string // repeats the run
	Passed  bool
	Failure error // why the run was cut short
	History *history.History
	Verdict history.Verdict
}

type chart struct {
	Title  string
	Lines  []line
	YTicks []tick
}

type line struct{ Name, Path string }

type tick struct {
	At    float64
	Label string
}

type band struct {
	history.Fault
	X, Width float64
	Number   int
}

// Write writes the page.
func Write(w io.Writer, run Run) error {
	h := run.History
	end := minBucket
	for _, p := range h.Publishes {
		end = max(end, p.Sent, p.Answered)
	}
	x := func(at time.Duration) float64 { return math.Round(10*width*float64(min(at, end))/float64(end)) / 10 }
	var bands []band
	faults := slices.SortedFunc(slices.Values(h.Faults), func(a, b history.Fault) int { return int(a.From - b.From) })
	number := 0
	for _, f := range faults {
		if !f.Operation {
			number++
		}
		bands = append(bands, band{f, x(f.From), max(2, x(f.To)-x(f.From)), number})
	}
	var xTicks []tick
	for at, step := 0.0, roundUp(end.Seconds()/10); at <= end.Seconds(); at += step {
		xTicks = append(xTicks, tick{x(time.Duration(at * float64(time.Second))), fmt.Sprintf("%.4g s", at)})
	}
	return page.Execute(w, map[string]any{
		"Run": run, "Charts": charts(h, end), "Bands": bands, "XTicks": xTicks, "Named": number <= 10,
	})
}

func charts(h *history.History, end time.Duration) []chart {
	bucket := max(minBucket, end/maxPoints)
	buckets := int(end/bucket) + 1
	receipts, deliveries, waits := make([]float64, buckets), make([]float64, buckets), make([][]float64, buckets)
	for _, p := range h.Publishes {
		if p.Outcome == history.Acknowledged {
			receipts[p.Answered/bucket] += 1 / bucket.Seconds()
			waits[p.Sent/bucket] = append(waits[p.Sent/bucket], (p.Answered - p.Sent).Seconds())
		}
	}
	for _, d := range h.Deliveries {
		if d.At < end {
			deliveries[d.At/bucket] += 1 / bucket.Seconds()
		}
	}
	median, p99 := make([]float64, buckets), make([]float64, buckets)
	for i, w := range waits {
		median[i], p99[i] = math.NaN(), math.NaN()
		slices.Sort(w)
		if len(w) > 0 {
			median[i], p99[i] = w[len(w)/2], w[len(w)*99/100]
		}
	}
	// path leaves a gap where a value is missing, and leaves out the last bucket, which is cut short.
	path := func(values []float64, y func(float64) float64) string {
		var b strings.Builder
		pen := "M"
		for i, v := range values[:buckets-1] {
			if math.IsNaN(v) {
				pen = "M"
				continue
			}
			fmt.Fprintf(&b, "%s%.1f %.1f", pen, width*(float64(i)+0.5)*float64(bucket)/float64(end), y(v))
			pen = "L"
		}
		return b.String()
	}

	step := roundUp(max(slices.Max(receipts), slices.Max(deliveries), 4) / 4)
	linear := func(v float64) float64 { return height * (1 - v/(4*step)) }
	throughput := chart{Title: "Messages a second", Lines: []line{
		{"acknowledged", path(receipts, linear)}, {"delivered, on all subscriptions", path(deliveries, linear)},
	}}
	for i := range 5 {
		rate := float64(i) * step
		throughput.YTicks = append(throughput.YTicks, tick{linear(rate), humanize.Commaf(rate)})
	}
	logarithmic := func(seconds float64) float64 { return height * min(1, max(0, (2-math.Log10(seconds))/5)) }
	latency := chart{Title: "Wait for a receipt, by time of sending", Lines: []line{
		{"median", path(median, logarithmic)}, {"99th percentile", path(p99, logarithmic)},
	}}
	for i, label := range []string{"1 ms", "10 ms", "100 ms", "1 s", "10 s", "100 s"} {
		latency.YTicks = append(latency.YTicks, tick{logarithmic(math.Pow10(i - 3)), label})
	}
	return []chart{throughput, latency}
}

// roundUp returns the next 1, 2 or 5 times a power of ten.
func roundUp(v float64) float64 {
	power := math.Pow10(int(math.Floor(math.Log10(v))))
	for _, factor := range []float64{1, 2, 5} {
		if factor*power >= v {
			return factor * power
		}
	}
	return 10 * power
}
