package main

import (
	"context"
	"runtime/debug"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/weir/weir/cmd/internal/bench"
	"github.com/weir/weir/cmd/internal/endpoint"
)

type benchCommand struct {
	Mode string `arg:"" enum:"throughput,publish,sync,latency" default:"throughput" help:"throughput: publish, then consume and acknowledge. publish: only the first half. sync: publish one at a time. latency: publish at --rate while consuming."`

	Count         int           `short:"n" placeholder:"N" help:"Messages in all. Default: 500,000; 5,000 for sync; five seconds' worth for latency."`
	Size          byteSize      `default:"128" help:"The size of a payload."`
	Topics        int           `default:"1" help:"Spread the messages over this many topics."`
	Rate          int           `default:"10000" help:"Messages a second in latency mode."`
	Window        int           `placeholder:"N" help:"Messages in flight on a topic. Default: 10,000 for Pulsar, 4,000 for NATS."`
	BatchMessages int           `default:"1000" help:"Pulsar: the most messages in a batch. 1 turns batching off."`
	BatchSize     byteSize      `default:"1MiB" help:"Pulsar: the most bytes in a batch."`
	Linger        time.Duration `default:"1ms" help:"Pulsar: send a batch that isn't full after this long."`
	Replicas      int           `default:"1" help:"NATS: the replicas of each stream."`
	ClientGOGC    int           `name:"client-gogc" default:"400" help:"GOGC for this process. At Go's usual 100, collecting the client's garbage bounds the rate."`
	nodeFlags
	outputFlags
}

func (c *benchCommand) options() bench.Options {
	options := bench.Options{
		Count: c.Count, Size: int(c.Size), Topics: c.Topics, Rate: c.Rate, Window: c.Window,
		BatchMessages: c.BatchMessages, BatchBytes: int(c.BatchSize), Linger: c.Linger, Replicas: c.Replicas,
	}
	if c.Count == 0 {
		counts := map[string]int{"throughput": 500_000, "publish": 500_000, "sync": 5000, "latency": 5 * c.Rate}
		options.Count = counts[c.Mode]
	}
	return options
}

func (c *benchCommand) Run(ctx context.Context) error {
	node, err := c.endpoint(endpoint.Pulsar)
	if err != nil {
		return err
	}
	debug.SetGCPercent(c.ClientGOGC)
	load, err := bench.Open(ctx, node, c.options())
	if err != nil {
		return err
	}
	phases := map[string][]func(context.Context) (bench.Result, error){
		"throughput": {load.Publish, load.Consume},
		"publish":    {load.Publish},
		"sync":       {load.PublishSync},
		"latency":    {load.EndToEnd},
	}[c.Mode]
	defer func() {
		if err := load.Remove(context.WithoutCancel(ctx)); err != nil {
			notef("The benchmark's topics, named %s-*, are left on the server: %v", load.Name(), err)
		}
	}()
	var results []bench.Result
	for _, phase := range phases {
		result, err := phase(ctx)
		if err != nil {
			return err
		}
		results = append(results, result)
	}
	return c.print(results, func(t *table) {
		t.row("PHASE", "MESSAGES", "MESSAGES/S", "BYTES/S", "P50", "P99", "P99.9", "MAX")
		for _, r := range results {
			bytesPerSecond := byteSize(r.Rate * float64(c.Size))
			t.row(r.Phase, humanize.Comma(int64(r.Messages)), humanize.Comma(int64(r.Rate)), bytesPerSecond,
				latencyCell(r.P50), latencyCell(r.P99), latencyCell(r.P999), latencyCell(r.Max))
		}
	})
}

func latencyCell(d time.Duration) string {
	if d == 0 {
		return ""
	}
	return d.Round(time.Microsecond).String()
}
