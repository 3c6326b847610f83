package topic

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/metadata"
)

const (
	sweepInterval = time.Second
	// A topic's upkeep may wait for stores or Raft, so some run at once, each for a limited time.
	maxParallelUpkeep = 256
	upkeepTimeout     = 10 * time.Second
	// neglectInterval is how often topics that nobody uses are looked at, unless disk is low.
	neglectInterval = time.Minute
	// warningInterval is how often a topic logs that its upkeep still fails.
	warningInterval = time.Minute
)

// upkeepState is what a topic's upkeep remembers. The topic's lock guards it once the topic is loaded.
type upkeepState struct {
	// held says that no message may be removed, after a loss in the state log.
	held bool
	// takenOver is the ledger that the former owner left open, or 0.
	takenOver uint64
	// warnedAt is when a failure was last logged.
	warnedAt time.Time
}

// every calls task at each interval until the service closes.
func (s *Service) every(interval time.Duration, task func(now time.Time, elapsed time.Duration)) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for last := time.Now(); ; {
		select {
		case <-ticker.C:
			now := time.Now()
			task(now, now.Sub(last))
			last = now
		case <-s.ctx.Done():
			return
		}
	}
}

// sweep does for all loaded topics what each would otherwise need a timer for.
func (s *Service) sweep() {
	var upkeep errgroup.Group
	upkeep.SetLimit(maxParallelUpkeep)
	var lastFull time.Time
	s.every(sweepInterval, func(now time.Time, elapsed time.Duration) {
		lowDisk, due := s.config.LowDisk(), s.awake
		if lowDisk || now.Sub(lastFull) >= neglectInterval {
			due, lastFull = s.registered, now
		}
		for _, t := range due() {
			t.mu.Lock()
			if t.phase == serving {
				t.sample(elapsed)
				t.dropAbandonedReaders(now)
				t.sweepStream(now)
				needsUpkeep := t.tending || t.needsUpkeep(s.Now(), lowDisk)
				if needsUpkeep && !t.tending {
					t.tending = upkeep.TryGo(func() error { t.tend(lowDisk); return nil })
				}
				t.resting.Store(!needsUpkeep && t.unused())
			}
			t.mu.Unlock()
		}
	})
	_ = upkeep.Wait() // no upkeep returns an error
}

// awake returns the topics that aren't resting.
func (s *Service) awake() []*Topic {
	s.mu.RLock()
	defer s.mu.RUnlock()
	var topics []*Topic
	for _, t := range s.topics {
		if !t.resting.Load() {
			topics = append(topics, t)
		}
	}
	return topics
}

// unused reports whether the topic has no client, no rate yet to fall to zero, and nothing that
// times out within seconds, as a stream's consumers and an abandoned reader do.
func (t *Topic) unused() bool {
	if t.stream != nil || len(t.producers)+len(t.pending) > 0 || !t.in.idle() || !t.out.idle() {
		return false
	}
	for _, s := range t.subscriptions {
		if !s.durable || s.pull != nil || len(s.consumers) > 0 {
			return false
		}
	}
	return true
}

func (t *Topic) sample(elapsed time.Duration) {
	t.in.sample(elapsed)
	t.out.sample(elapsed)
	for _, p := range t.producers {
		p.in.sample(elapsed)
	}
	for _, s := range t.subscriptions {
		s.out.sample(elapsed)
		for _, c := range s.consumers {
			c.out.sample(elapsed)
		}
	}
}

// needsUpkeep spares the usual topic, for which tend would find nothing to do.
func (t *Topic) needsUpkeep(now time.Time, lowDisk bool) bool {
	if !t.name.Persistent() {
		first, end := t.log.Bounds()
		return first < end
	}
	record := t.service.state.Topic(string(t.name))
	if record == nil {
		return false
	}
	stateLedgers := record.State.Ledgers
	return t.overQuota != nil || t.streamNeedsUpkeep() || mayExpire(record, t.policies, now, lowDisk) ||
		!t.upkeep.held && len(stateLedgers) > 1 && stateLedgers[1].FirstSequence <= t.state.layout.snapshotStart
}

// mayExpire reports whether a policy or age could remove any of a topic's messages.
func mayExpire(record *metadata.Topic, p metadata.Policies, now time.Time, lowDisk bool) bool {
	if len(record.Messages.Ledgers) == 0 {
		return false
	}
	first := time.Unix(0, record.Messages.Ledgers[0].FirstTime)
	return lowDisk || p.Retention != nil || p.TTL != nil || p.SizeQuota != nil || p.AgeQuota != nil ||
		record.Stream != nil && record.Stream.MaxAge > 0 || now.Sub(first) >= defaultRetention.Age ||
		ledger.FromFuture(first, now)
}

// tend does a topic's upkeep. Each step has its own time limit, so that one that fails or hangs
// doesn't stop the others.
func (t *Topic) tend(lowDisk bool) {
	trimMessages := func(ctx context.Context) error { return t.trimMessages(ctx, lowDisk) }
	var err error
	steps := []func(context.Context) error{
		t.limitBacklog, t.limitStreamAge, t.measureStream, trimMessages, t.trimState,
	}
	for _, step := range steps {
		ctx, cancel := context.WithTimeout(t.ctx, upkeepTimeout)
		err = errors.Join(err, step(ctx))
		cancel()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.tending = false
	if err != nil && t.phase == serving && time.Since(t.upkeep.warnedAt) >= warningInterval {
		t.upkeep.warnedAt = time.Now()
		t.logger().Warn("can't apply all of retention and the limits; will try again", zap.Error(err))
	}
}

// loadNeglected loads the topics of this node that nobody uses but whose messages may be due to
// go, since only a loaded topic knows its cursors.
func (s *Service) loadNeglected() {
	var last time.Time
	s.every(2*sweepInterval, func(now time.Time, _ time.Duration) {
		lowDisk := s.config.LowDisk()
		if !lowDisk && now.Sub(last) < neglectInterval {
			return
		}
		last = now
		for _, record := range s.state.Topics("") {
			loaded := s.registeredAs(Name(record.Name)) != nil
			if bundle, _ := s.state.BundleOf(record.Name); loaded || bundle.Owner != s.config.Self && bundle.Owner != "" {
				continue
			}
			if s.ctx.Err() == nil && !Held(record) &&
				mayExpire(record, s.state.PoliciesOf(record.Name), s.Now(), lowDisk) {
				ctx, cancel := context.WithTimeout(s.ctx, upkeepTimeout)
				_, _ = s.Open(ctx, Name(record.Name), false) // a load that fails says why in the log
				cancel()
			}
		}
	})
}
