package ledger

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/budget"
	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/metadata"
)

// onRealDisk returns a single node with the default settings, at cluster version 2. Its metadata is in memory.
func onRealDisk(b *testing.B) *node {
	c := &cluster{t: b, state: metadata.NewState()}
	n := &node{c: c, name: "n1", memory: budget.Divide(512 << 20)}
	var err error
	n.store, err = store.Open(store.Config{Dir: b.TempDir(), WriteCacheBytes: n.memory.WriteCache})
	c.must(err)
	c.must(c.state.Apply(metadata.RaiseVersion{Version: 2}))
	self := metadata.Node{Name: "n1", Store: n.store.Identity(), MaxVersion: 2}
	c.must(c.state.Apply(metadata.RegisterNode{Node: self}))
	n.Manager = NewManager(Config{Local: n.store, Metadata: OverGroup(c), Memory: n.memory})
	b.Cleanup(n.stop)
	return n
}

// flood appends blank entries, and waits for the last.
func (l *testLog) flood(count, size int) {
	confirmed := make(chan error, count)
	for range count {
		e := entry.Alloc(size)
		l.n.c.must(l.n.memory.Publishes.Acquire(context.Background(), int64(len(e))))
		l.Append(e, func(err error) { confirmed <- err })
	}
	for range count {
		l.n.c.must(<-confirmed)
	}
}

// BenchmarkAppendBesideRewrite times one append a millisecond, first alone and then while another log keeps every
// other entry of 200 MiB. The figures are the medians of three rounds.
func BenchmarkAppendBesideRewrite(b *testing.B) {
	n := onRealDisk(b)
	l := n.open(n.c.topic("timed"))
	p99During := func(work func()) float64 {
		done := make(chan struct{})
		go func() {
			defer close(done)
			work()
		}()
		var times []time.Duration
		for {
			select {
			case <-done:
				slices.Sort(times)
				return float64(times[len(times)*99/100].Microseconds())
			case <-time.After(time.Millisecond):
				began := time.Now()
				l.flood(1, 128)
				times = append(times, time.Since(began))
			}
		}
	}
	var quiet, busy, seconds []float64
	for round := range 3 {
		other := n.open(n.c.topic(fmt.Sprint(round)))
		other.flood(200<<10, 1000)
		n.c.must(other.Seal(n.c.context()))
		time.Sleep(3 * time.Second) // The store finishes its flushes and deletions.
		quiet = append(quiet, p99During(func() { time.Sleep(3 * time.Second) }))
		began := time.Now()
		r := other.keeping(func(sequence int64) bool { return sequence%2 == 0 })
		busy = append(busy, p99During(func() { n.c.mustAsync(other.Rewrite(n.c.context(), r)) }))
		seconds = append(seconds, time.Since(began).Seconds())
	}
	for unit, values := range map[string][]float64{"quiet-p99-µs": quiet, "busy-p99-µs": busy, "s/rewrite": seconds} {
		slices.Sort(values)
		b.ReportMetric(values[len(values)/2], unit)
	}
}

// BenchmarkSpaceAfterRewrites puts 200 MiB through each of eight logs, and rewrites each to its last MiB whenever it
// has taken 20 more. Other logs, whose entries share the segments, keep everything. It reports the disk 10 s later.
func BenchmarkSpaceAfterRewrites(b *testing.B) {
	const capped, perMiB, size = 8, 64, 16 << 10
	for _, kept := range []int{0, 10} {
		b.Run(fmt.Sprint(kept, " kept"), func(b *testing.B) {
			n := onRealDisk(b)
			var logs []*testLog
			for i := range capped + kept {
				logs = append(logs, n.open(n.c.topic(fmt.Sprint(i))))
			}
			for mib := int64(1); mib <= 200; mib++ {
				for i, l := range logs {
					l.flood(perMiB, size)
					if i < capped && mib%20 == 0 {
						first := (mib - 1) * perMiB
						n.c.must(l.Seal(n.c.context()))
						r := l.keeping(func(sequence int64) bool { return sequence >= first })
						r.Skip = func(int64) int64 { return first }
						n.c.must(l.Rewrite(n.c.context(), r))
					}
				}
			}
			time.Sleep(10 * time.Second)
			stats := n.store.Stats()
			b.ReportMetric(float64(capped+200*kept), "live-MiB")
			b.ReportMetric(float64(stats.SegmentBytes)/(1<<20), "segment-MiB")
			b.ReportMetric(float64(stats.JournalBytes)/(1<<20), "journal-MiB")
			b.ReportMetric(float64(stats.CompactedBytes)/float64(stats.AddedBytes), "compacted/added")
		})
	}
}
