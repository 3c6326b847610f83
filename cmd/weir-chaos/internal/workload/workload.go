// Package workload draws a mix of topics and clients from a seed, keeps those clients busy, and
// records all that they see.
//
// Every producer sends until it has an answer, or until it is closed because its topic was deleted.
// Each publish is recorded with the guarantees that apply to it. So is each period in which a topic was being deleted
// or had no deduplication. Every payload is derived from its sender and number, so a consumer can verify it.
package workload

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

const (
	tick       = 10 * time.Millisecond
	retryPause = 100 * time.Millisecond
	// refuseEvery is how often a producer that can do so sends what the broker must refuse.
	refuseEvery = 50
)

// Config is what the workloads of a run share.
type Config struct {
	Nodes    []cluster.Node
	Admins   []cluster.Admin
	Recorder *history.Recorder
	// Relayed says that the nodes relay, so that a client may reach one owner over several connections.
	Relayed bool
	// Timeout is the longest that one fault may hold an operation up.
	Timeout time.Duration
	// Log gets the clients' own warnings, which say why one has given up.
	Log *slog.Logger
}

// Load is the workloads of a run. Its methods aren't safe for concurrent use.
type Load struct {
	*session
	// Topics are the short names of the topics, or of their first partitions.
	Topics []string

	incarnations []*incarnation
	// operators are the goroutines that delete topics and change policies.
	operators sync.WaitGroup
}

// session is a set of clients that are opened and closed together.
type session struct {
	Config
	// Producers run until producing ends, and consumers until ctx does.
	ctx, producing      context.Context
	stop, stopProducing context.CancelFunc
	producers           sync.WaitGroup

	pulsar *pulsarClients

	mu      sync.Mutex
	closers []func()
}

// incarnation is the newest generation of a topic.
type incarnation struct {
	topic
	generation int
	// clients is nil unless the topic is deleted at times. Other topics share the load's session.
	clients *session
}

func newSession(ctx context.Context, config Config) *session {
	s := &session{Config: config}
	s.ctx, s.stop = context.WithCancel(ctx)
	s.producing, s.stopProducing = context.WithCancel(s.ctx)
	return s
}

func (s *session) onClose(closer func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closers = append(s.closers, closer)
}

// close waits for the clients until ctx ends. They block while their broker is down.
func (s *session) close(ctx context.Context) {
	s.stop()
	runUntil(ctx, s.producers.Wait)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, closer := range s.closers {
		runUntil(ctx, closer)
	}
	s.closers = nil
}

// New returns a load without topics, which the caller must Close.
func New(ctx context.Context, config Config) *Load { return &Load{session: newSession(ctx, config)} }

// Start makes the topics of a mix, and starts their clients.
func (l *Load) Start(mix Mix) error {
	if err := l.connectPulsar(); err != nil {
		return err
	}
	var starting errgroup.Group
	for _, t := range mix {
		l.Topics = append(l.Topics, t.faultTargets()...)
		i := &incarnation{topic: t}
		l.incarnations = append(l.incarnations, i)
		starting.Go(func() error {
			if err := l.start(i); err != nil {
				return fmt.Errorf("start the workload on %s: %w", t.name, err)
			}
			return nil
		})
	}
	return starting.Wait()
}

func (l *Load) start(i *incarnation) error {
	if i.bucket != nil {
		return l.startBucket(i.topic)
	}
	if i.objects != nil {
		return l.startObjects(i.topic)
	}
	if err := l.create(i.topic, 0); err != nil {
		return err
	}
	if i.compacted {
		return l.startCompacted(i.topic)
	}
	if i.pipeline != nil {
		return l.startPipeline(i.topic)
	}
	if i.lifetime > 0 {
		return l.startRecreating(i)
	}
	if !i.deduplicated {
		l.Recorder.Undeduplicate(i.name)
	}
	if len(i.changes) > 0 {
		l.operators.Go(func() { l.changePolicies(i.topic) })
	}
	return l.open(i.topic, 0)
}

// create makes one generation of a topic. It can be repeated after a failure.
func (l *Load) create(t topic, generation int) error {
	if t.stream {
		return l.createStream(t, generation)
	}
	return l.askAnyNode(func(ctx context.Context, a cluster.Admin) error {
		return a.CreateTopic(ctx, cluster.Topic{
			Name: t.name, Partitions: t.partitions, Deduplicated: t.deduplicated, Keep: t.keep || len(t.changes) > 0,
		})
	})
}

// open subscribes to a topic, and then starts its producers.
func (s *session) open(t topic, generation int) error {
	if t.stream {
		return s.openStream(t, generation)
	}
	if err := s.connectPulsar(); err != nil {
		return err
	}
	for _, c := range t.consumers {
		if err := s.consume(t, c); err != nil {
			return err
		}
	}
	for _, p := range t.producers {
		if err := s.produce(t, p, generation); err != nil {
			return err
		}
	}
	return nil
}

// StopProducing lets consumers go on. It returns once no more will be sent, deleted or changed.
func (l *Load) StopProducing(ctx context.Context) error {
	l.stopProducing()
	if !runUntil(ctx, func() { l.operators.Wait(); l.producers.Wait() }) {
		return errors.New("a send, a deletion or a change of policy doesn't end")
	}
	return nil
}

// ReadBack reads each topic that keeps its messages from the start, as one more subscription.
// It also makes the last reads of tables, transactions, buckets and object stores.
func (l *Load) ReadBack(ctx context.Context) error {
	if !runUntil(ctx, l.operators.Wait) {
		return errors.New("a topic is still being deleted or changed")
	}
	for _, i := range l.incarnations {
		var err error
		switch {
		case i.compacted:
			err = l.readFinalTable(ctx, i.topic)
		case i.pipeline != nil:
			err = l.endPipeline(ctx, i.pipeline)
		case i.bucket != nil:
			err = l.readBucket(ctx, i.bucket)
		case i.objects != nil:
			err = l.readObjects(ctx, i.objects)
		case i.keep:
			err = l.readBack(ctx, i.topic, i.generation)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Close waits only a moment for the clients.
func (l *Load) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	l.close(ctx)
}

// runUntil runs job, and reports whether it finished before ctx ended.
func runUntil(ctx context.Context, job func()) bool {
	done := make(chan struct{})
	go func() { job(); close(done) }()
	select {
	case <-done:
		return true
	case <-ctx.Done():
		return false
	}
}

// pace calls send with 0, 1, 2 and so on at a rate. It makes up for at most a second of lost time.
func (s *session) pace(rate float64, send func(number int)) {
	s.producers.Go(func() {
		credit, last := 1.0, time.Now()
		for number := 0; pause(s.producing, tick); {
			credit, last = min(credit+rate*time.Since(last).Seconds(), rate+1), time.Now()
			for ; credit >= 1 && s.producing.Err() == nil; credit-- {
				send(number)
				number++
			}
		}
	})
}

// retry calls try until it succeeds. If ctx ends first, it returns the last error.
func retry(ctx context.Context, try func() error) error {
	for {
		if err := try(); err == nil || !pause(ctx, retryPause) {
			return err
		}
	}
}

// pause sleeps for d, and returns false if ctx has ended.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
