// Package workload keeps stock clients busy, and records all that they see.
//
// Every producer is deduplicated and sends until it has an answer, so each message must be stored
// exactly once. Every payload follows from its producer and number, so a consumer can verify it.
package workload

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"strconv"
	"sync"
	"time"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

const (
	tick       = 10 * time.Millisecond
	retryPause = 100 * time.Millisecond
	// refuseEvery is how often a producer that can do so sends what the broker must refuse.
	refuseEvery = 50
)

// Workload is a set of topics with their producers and consumers.
type Workload struct {
	Name string
	// weight is its part of the rate.
	weight float64
	// start subscribes and starts the producers, at so many messages a second in all.
	start func(l *Load, rate float64) error
}

// All lists the workloads.
var All = []Workload{
	{"pulsar", 6, startStreams},
	{"key-shared", 1.5, startKeyShared},
	{"delayed", 0.5, startDelayed},
	{"nats", 2, startJetStream},
}

// Config is what the workloads of a run share.
type Config struct {
	Rate     float64 // messages a second, in all
	Nodes    []cluster.Node
	Admin    cluster.Admin
	Recorder *history.Recorder
	// Relayed says that the nodes relay, so that a client may reach one owner over several connections.
	Relayed bool
	// Log gets the clients' own warnings, which say why one has given up.
	Log *slog.Logger
}

// Load is the workloads of a run.
type Load struct {
	Config
	// Topics are the short names of all topics.
	Topics []string

	pulsar *pulsarClients

	// Producers run until producing ends, and consumers until ctx does.
	ctx, producing      context.Context
	stop, stopProducing context.CancelFunc
	producers           sync.WaitGroup
	readBacks           []func(context.Context) error
	closers             []func()
}

// Start starts the workloads. The caller must Close the load.
func Start(ctx context.Context, workloads []Workload, config Config) (*Load, error) {
	l := &Load{Config: config}
	l.ctx, l.stop = context.WithCancel(ctx)
	l.producing, l.stopProducing = context.WithCancel(l.ctx)
	total := 0.0
	for _, w := range workloads {
		total += w.weight
	}
	for _, w := range workloads {
		if err := w.start(l, l.Rate*w.weight/total); err != nil {
			l.Close()
			return nil, fmt.Errorf("start workload %s: %w", w.Name, err)
		}
	}
	return l, nil
}

// StopProducing lets consumers go on. It returns once no more will be sent, or ctx has ended.
func (l *Load) StopProducing(ctx context.Context) {
	l.stopProducing()
	within(ctx, l.producers.Wait)
}

// ReadBack reads each topic that keeps its messages from the start, as one more subscription.
func (l *Load) ReadBack(ctx context.Context) error {
	for _, read := range l.readBacks {
		if err := read(ctx); err != nil {
			return err
		}
	}
	return nil
}

// Close waits only a moment for the clients, which block while their broker is down.
func (l *Load) Close() {
	l.stop()
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	for _, closer := range l.closers {
		within(ctx, closer)
	}
}

func within(ctx context.Context, job func()) {
	done := make(chan struct{})
	go func() { job(); close(done) }()
	select {
	case <-done:
	case <-ctx.Done():
	}
}

// pace calls send with 0, 1, 2 and so on at a rate. It makes up for at most a second of lost time.
func (l *Load) pace(rate float64, send func(number int)) {
	l.producers.Go(func() {
		credit, last := 0.0, time.Now()
		for number := 0; pause(l.producing, tick); {
			credit, last = min(credit+rate*time.Since(last).Seconds(), rate+1), time.Now()
			for ; credit >= 1 && l.producing.Err() == nil; credit-- {
				send(number)
				number++
			}
		}
	})
}

// pause reports whether ctx has lasted for the duration.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// payload is 30 to 400 bytes, and now and then 20 KiB.
func payload(m history.Message) []byte {
	unit, size := []byte(m.Producer+" "+strconv.Itoa(m.Number)+" "), 30+m.Number*37%370
	if m.Number%211 == 210 {
		size = 20 << 10
	}
	return bytes.Repeat(unit, 1+size/len(unit))
}

// identify undoes payload. Anything else gets a name that no producer has.
func identify(data []byte) history.Message {
	producer, rest, _ := bytes.Cut(data, []byte(" "))
	digits, _, _ := bytes.Cut(rest, []byte(" "))
	number, err := strconv.ParseUint(string(digits), 10, 31)
	if m := (history.Message{Producer: string(producer), Number: int(number)}); err == nil && bytes.Equal(data, payload(m)) {
		return m
	}
	return history.Message{Producer: fmt.Sprintf("garbled %.40q", data)}
}
