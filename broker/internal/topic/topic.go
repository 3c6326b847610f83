package topic

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/metadata"
)

// messageLog is where a topic keeps its entries: a managed ledger, or memory if the topic is
// non-persistent. The methods are those of ledger.Log.
type messageLog interface {
	Append(e entry.Entry, done func(error))
	Writable() error
	Bounds() (first, end int64)
	Ledgers() []metadata.Ledger
	Read(ctx context.Context, from int64, maxEntries, maxBytes int) ([]entry.Entry, error)
	Last(ctx context.Context) (entry.Entry, error)
	FindTime(ctx context.Context, at time.Time) (int64, error)
	Trim(ctx context.Context, below int64) error
	Close(ctx context.Context) error
	Abandon()
}

// Topic is one loaded topic.
type Topic struct {
	service     *Service
	name        Name
	incarnation uint64
	epoch       uint64

	ctx    context.Context // ends when the topic stops
	cancel context.CancelFunc
	loaded chan struct{} // closed when loading has ended, with loadErr set
	gone   chan struct{} // closed when another Topic may take the name

	// Set by load.
	loadErr    error
	log        messageLog
	gaps       gaps
	onAppended func(error) // t.appended, bound once

	// start is the first sequence that may be read, if it is above the log's first.
	start atomic.Int64
	// resting lets the sweep and load reports pass over the topic without its lock. The sweep sets
	// it; a new client, each Open and a change of settings clear it. All of them hold the lock.
	resting atomic.Bool
	// deduplicates lets a publish open its batch before it takes the lock.
	deduplicates atomic.Bool

	mu    sync.Mutex
	phase phase
	// stopped is why the topic takes no new work. It is set from draining on.
	stopped error

	state    stateLog
	facts    facts
	policies metadata.Policies
	// stream is nil unless the topic is a JetStream stream. durableStart is the facts.Start that a
	// crash would bring back.
	stream       *stream
	durableStart int64
	// consumersDeleted counts as facts.ConsumersDeleted does, but at version 1 too.
	consumersDeleted uint64

	producers        map[string]*Producer // nil while there are none
	waitingProducers []*Producer
	pending          []pending
	appendErr        error
	dedup            *deduplication  // nil while it is off
	dedupSave        *dedupSave      // set while publishes wait for it
	metadataChanged  <-chan struct{} // closed once the policy for deduplication may have changed
	publishRate      *throttle
	overQuota        error

	subscriptions map[string]*subscription
	dispatchRate  *throttle
	oldest        messageTime // of the backlog

	in, out meter
	tending bool // the sweep is at work on this topic
	upkeep  upkeepState
}

type phase int

const (
	loading phase = iota
	serving
	// draining topics finish what they have begun, and keep their clients until the next owner is known.
	draining
	ended
)

// facts are what the state log keeps about the topic as a whole.
type facts struct {
	ProducerEpoch uint64 `json:"producerEpoch,omitempty"`
	Terminated    bool   `json:"terminated,omitempty"`
	// Start is where a stream's limits and purges have moved the first sequence.
	Start int64 `json:"start,omitempty"`
	// MessageIDs says that a NATS publisher has given one, so the log must keep the duplicate window.
	MessageIDs bool `json:"messageIds,omitempty"`
	// ConsumersDeleted counts the pull consumers that were deleted. It is stored from version 2 on.
	ConsumersDeleted uint64 `json:"consumersDeleted,omitempty"`
}

func newTopic(s *Service, record *metadata.Topic, epoch uint64) *Topic {
	t := &Topic{
		service:       s,
		name:          Name(record.Name),
		incarnation:   record.Incarnation,
		epoch:         epoch,
		loaded:        make(chan struct{}),
		gone:          make(chan struct{}),
		subscriptions: map[string]*subscription{},
	}
	t.ctx, t.cancel = context.WithCancel(s.ctx)
	t.onAppended = t.appended
	t.state.topic = t
	return t
}

// Name returns the topic's full name.
func (t *Topic) Name() Name { return t.name }

// Bounds returns the first sequence that is kept, and the one after the last that is confirmed.
func (t *Topic) Bounds() (first, end int64) {
	first, end = t.log.Bounds()
	return max(first, t.start.Load()), end
}

func (t *Topic) logger() *zap.Logger {
	return t.service.config.Log.WithLazy(zap.String("topic", string(t.name)))
}

func (t *Topic) serving() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.phase == serving
}

func (t *Topic) sessions() int {
	count := len(t.producers)
	for _, s := range t.subscriptions {
		count += s.audience()
	}
	return count
}

// await calls start with the lock held, and waits for the answer that start arranges.
func (t *Topic) await(ctx context.Context, start func(answer func(error))) error {
	result := make(chan error, 1)
	t.mu.Lock()
	start(func(err error) { result <- err })
	t.mu.Unlock()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// update makes a change with the lock held, and waits until the state log has it.
func (t *Topic) update(ctx context.Context, change func() error) error {
	return t.await(ctx, func(answer func(error)) {
		err := t.stopped
		if err == nil {
			err = change()
		}
		if err != nil {
			answer(err)
			return
		}
		t.state.whenDurable(answer)
	})
}

// refreshSettings applies the policies that are in force, and reports whether the topic is serving.
func (t *Topic) refreshSettings() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.resting.Store(false)
	if t.phase == serving {
		t.applyPolicies()
	}
	return t.phase == serving
}

func (t *Topic) applyPolicies() {
	policies := t.service.state.PoliciesOf(string(t.name))
	t.followDedupPolicy()
	t.applyStream()
	if policies == t.policies {
		return
	}
	t.policies = policies
	t.publishRate = retune(t.publishRate, policies.PublishRate)
	t.dispatchRate = retune(t.dispatchRate, policies.DispatchRate)
	for _, s := range t.subscriptions {
		s.rate = retune(s.rate, policies.SubscriptionRate)
		s.wake()
	}
}

func (t *Topic) openLog(ctx context.Context, kind metadata.LogKind, options ledger.Options) (*ledger.Log, error) {
	options.OnFail = t.fail
	ref := metadata.LogRef{Topic: string(t.name), Incarnation: t.incarnation, Kind: kind}
	log, err := t.service.config.Ledgers.Open(ctx, ref, t.epoch, options)
	if err != nil {
		return nil, fmt.Errorf("take over the %s log of topic %s: %w", kind, t.name, err)
	}
	return log, nil
}
