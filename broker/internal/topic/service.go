package topic

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/balance"
	"github.com/weir/weir/broker/internal/budget"
	"github.com/weir/weir/broker/internal/clock"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/metadata"
)

// loadTimeout bounds one attempt to take a topic over. Callers that still wait start another.
const loadTimeout = 30 * time.Second

// Config is what a Service needs.
type Config struct {
	// Self is this node's name.
	Self    string
	Group   *metadata.Group
	Ledgers *ledger.Manager
	// Owner says who serves a topic, and waits while nobody does.
	Owner  func(ctx context.Context, topic string) (balance.Ownership, error)
	Memory *budget.Plan
	// LowDisk reports whether any store of the cluster is short of space.
	LowDisk func() bool
	Log     *zap.Logger
	// Clock is the node's time of day.
	Clock *clock.Clock
	// ImpreciseReads is for the experiment that measures what precise read sizing saves.
	ImpreciseReads bool
}

// Service loads topics on first use and keeps them while this node owns them.
type Service struct {
	config       Config
	state        *metadata.State
	maxReadBytes int
	totals       totals
	unpacked     unpackedCache

	ctx     context.Context
	cancel  context.CancelFunc
	workers sync.WaitGroup

	mu     sync.RWMutex
	topics map[Name]*Topic // loading, serving or stopping
}

// NewService returns a service that has yet to be started.
func NewService(config Config) *Service {
	s := &Service{
		config: config,
		state:  config.Group.State(),
		// Small enough that many subscriptions can read at once within the share.
		maxReadBytes: int(min(max(config.Memory.Reads.Limit()/64, 64<<10), 1<<20)),
		topics:       map[Name]*Topic{},
	}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	return s
}

// Start begins to follow metadata and to sweep.
func (s *Service) Start() {
	s.workers.Go(s.watch)
	s.workers.Go(s.sweep)
	s.workers.Go(s.loadNeglected)
}

// Close stops every topic at once. To hand them over gracefully, release their bundles first.
func (s *Service) Close() {
	s.cancel()
	s.stopAll(s.errShuttingDown())
	s.workers.Wait()
}

func (s *Service) errShuttingDown() error {
	return errorf(NotOwner, "node %s is shutting down", s.config.Self)
}

// Memory returns the node's memory plan.
func (s *Service) Memory() *budget.Plan { return s.config.Memory }

// Lookup says which node serves a topic, which need not exist. It waits until one does.
func (s *Service) Lookup(ctx context.Context, name Name) (balance.Ownership, error) {
	if err := s.requireNamespace(ctx, name.Namespace()); err != nil {
		return balance.Ownership{}, err
	}
	return s.config.Owner(ctx, string(name))
}

// Open returns a topic that this node owns, and loads it if need be. With create, it creates a
// topic that doesn't exist, where policy allows. It waits while the topic loads or moves.
func (s *Service) Open(ctx context.Context, name Name, create bool) (*Topic, error) {
	for {
		owner, err := s.Lookup(ctx, name)
		if err != nil {
			return nil, err
		}
		if !owner.Local {
			return nil, errorf(NotOwner, "topic %s is served by node %s", name, owner.Node.Name)
		}
		s.config.Clock.AwaitCheck(ctx)
		record, err := s.findTopic(ctx, name, create)
		if err != nil {
			return nil, err
		}
		t, err := s.loading(record, owner.Epoch)
		if err != nil {
			return nil, err
		}
		if err := wait(ctx, t.loaded); err != nil {
			return nil, err
		}
		// A load that lost the topic or ran out of time is tried again.
		if t.loadErr != nil && KindOf(t.loadErr) != NotOwner && !errors.Is(t.loadErr, context.DeadlineExceeded) {
			return nil, t.loadErr
		}
		if s.reconcile(t) {
			return t, nil
		}
		if err := wait(ctx, t.gone); err != nil {
			return nil, err
		}
	}
}

// loading returns the Topic that is registered under the record's name, or starts to load one.
func (s *Service) loading(record *metadata.Topic, epoch uint64) (*Topic, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		return nil, s.errShuttingDown()
	}
	t := s.topics[Name(record.Name)]
	if t == nil {
		t = newTopic(s, record, epoch)
		if open := record.Messages.Open(); open != nil {
			t.upkeep.takenOver = open.ID
		}
		s.topics[t.name] = t
		s.workers.Go(t.load)
	}
	return t, nil
}

func (s *Service) forget(t *Topic) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.topics, t.name)
	close(t.gone)
}

// Loaded returns the topics that this node is serving, in no order.
func (s *Service) Loaded() []*Topic {
	return slices.DeleteFunc(s.registered(), func(t *Topic) bool { return !t.serving() })
}

// registeredAs returns the Topic that holds a name, in whatever phase, or nil.
func (s *Service) registeredAs(name Name) *Topic {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.topics[name]
}

func (s *Service) registered() []*Topic {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.AppendSeq(make([]*Topic, 0, len(s.topics)), maps.Values(s.topics))
}

// watch keeps the loaded topics in step with metadata.
func (s *Service) watch() {
	var seen metadata.Revisions
	for {
		changed := s.config.Group.Changed()
		if now := s.state.Revisions(); now.Bundles != seen.Bundles || now.Settings != seen.Settings {
			seen = now
			for _, t := range s.registered() {
				s.reconcile(t)
			}
		}
		if wait(s.ctx, changed) != nil {
			return
		}
	}
}

// reconcile stops a topic that was deleted or reassigned, or else brings its settings up to
// date. It reports whether the topic is serving.
func (s *Service) reconcile(t *Topic) bool {
	record := s.state.Topic(string(t.name))
	bundle, _ := s.state.BundleOf(string(t.name))
	switch {
	case record == nil || record.Incarnation != t.incarnation:
		t.abort(errorf(NotOwner, "topic %s was deleted", t.name))
	case bundle.Owner != s.config.Self || bundle.Epoch != t.epoch:
		t.abort(errorf(NotOwner, "topic %s has a new owner", t.name))
	default:
		return t.refreshSettings()
	}
	return false
}

func wait(ctx context.Context, event <-chan struct{}) error {
	select {
	case <-event:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
