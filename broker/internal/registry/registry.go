// Package registry loads a node's topics on first use, keeps them while the node owns them, and calls each when it
// is due.
//
// Invariants:
//   - One Topic at most has a name. The next is loaded only once the former has given up its logs.
//   - A topic that metadata has deleted or given to another node is stopped.
//   - The registry's lock is never held while calling a topic, so a topic may call back with its own held.
package registry

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/tidwall/btree"

	"github.com/weir/weir/broker/internal/balance"
	"github.com/weir/weir/broker/internal/catalog"
	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/metadata"
)

// Config is what a Registry needs.
type Config struct {
	// Self is this node's name.
	Self    string
	Env     *topic.Env
	Catalog *catalog.Catalog
	// Owner says who serves a topic, and waits while nobody does.
	Owner func(ctx context.Context, topic string) (balance.Ownership, error)
	// LowDisk reports whether any store of the cluster is short of space.
	LowDisk func() bool
}

// Registry has the loaded topics of one node.
type Registry struct {
	config Config
	env    *topic.Env

	ctx     context.Context
	cancel  context.CancelFunc
	workers sync.WaitGroup

	mu     sync.RWMutex
	topics btree.Map[naming.Topic, *entry] // loading, serving or stopping
	queue  *btree.BTreeG[*entry]           // by due time
	// maintaining counts the topics whose Maintain is running.
	maintaining int
}

// entry is a topic in the registry.
type entry struct {
	*topic.Topic
	loaded  chan struct{} // closed when loading has ended, with loadErr set
	loadErr error
	gone    chan struct{} // closed when another Topic may take the name

	schedule
}

// New returns a registry that has yet to be started.
func New(config Config) *Registry {
	r := &Registry{config: config, env: config.Env}
	r.queue = btree.NewBTreeGOptions(dueBefore, btree.Options{NoLocks: true})
	r.ctx, r.cancel = context.WithCancel(context.Background())
	return r
}

// Start begins to follow metadata and to call the topics that are due.
func (r *Registry) Start() {
	r.spawn(r.watch)
	r.spawn(r.runQueue)
	r.spawn(r.loadUnused)
}

func (r *Registry) spawn(task func()) {
	r.workers.Add(1)
	r.env.Sched.Spawn(func() {
		defer r.workers.Done()
		task()
	})
}

// Close stops every topic at once. To hand them over gracefully, release their bundles first.
func (r *Registry) Close() {
	r.cancel()
	r.stopAll(r.errShuttingDown())
	r.workers.Wait()
}

func (r *Registry) errShuttingDown() error {
	return errkind.NotOwner.Errorf("node %s is shutting down", r.config.Self)
}

// Env returns what the node's topics share.
func (r *Registry) Env() *topic.Env { return r.env }

// Lookup says which node serves a topic, which need not exist. It waits until one does.
func (r *Registry) Lookup(ctx context.Context, name naming.Topic) (balance.Ownership, error) {
	if err := r.config.Catalog.RequireNamespace(ctx, name.Namespace()); err != nil {
		return balance.Ownership{}, err
	}
	return r.config.Owner(ctx, string(name))
}

// Open returns a topic that this node owns, and loads it if need be. With create, it creates a
// topic that doesn't exist, where policy allows. It waits while the topic loads or moves.
func (r *Registry) Open(ctx context.Context, name naming.Topic, create bool) (*topic.Topic, error) {
	for {
		owner, err := r.Lookup(ctx, name)
		if err != nil {
			return nil, err
		}
		if !owner.Local {
			return nil, errkind.NotOwner.Errorf("topic %s is served by node %s", name, owner.Node.Name)
		}
		r.env.Clock.AwaitCheck(ctx)
		record, err := r.config.Catalog.FindTopic(ctx, name, create)
		if err != nil {
			return nil, err
		}
		e, err := r.findOrLoad(record, owner.Epoch)
		if err != nil {
			return nil, err
		}
		if err := r.env.Sched.Wait(ctx, e.loaded); err != nil {
			return nil, err
		}
		// A load that lost the topic or ran out of time is tried again.
		err = e.loadErr
		if err != nil && errkind.Of(err) != errkind.NotOwner && !errors.Is(err, context.DeadlineExceeded) {
			return nil, err
		}
		if r.reconcile(e.Topic) {
			return e.Topic, nil
		}
		if err := r.env.Sched.Wait(ctx, e.gone); err != nil {
			return nil, err
		}
	}
}

// findOrLoad returns the entry under the record's name, or starts to load one.
func (r *Registry) findOrLoad(record *metadata.Topic, epoch uint64) (*entry, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ctx.Err() != nil {
		return nil, r.errShuttingDown()
	}
	e, found := r.topics.Get(naming.Topic(record.Name))
	if !found {
		t := topic.New(r.ctx, r.env, (*topicHost)(r), record, epoch)
		e = &entry{Topic: t, loaded: make(chan struct{}), gone: make(chan struct{})}
		r.topics.Set(t.Name(), e)
		r.enqueue(e, nextTick)
		r.spawn(func() {
			e.loadErr = t.Load()
			close(e.loaded)
		})
	}
	return e, nil
}

// Find returns the Topic that has a name, in whatever phase, or nil. It loads nothing.
func (r *Registry) Find(name naming.Topic) *topic.Topic {
	r.mu.RLock()
	defer r.mu.RUnlock()
	if e, found := r.topics.Get(name); found {
		return e.Topic
	}
	return nil
}

// all returns the topics in whatever phase, in the order of their names.
func (r *Registry) all() []*topic.Topic {
	r.mu.RLock()
	defer r.mu.RUnlock()
	topics := make([]*topic.Topic, 0, r.topics.Len())
	for _, e := range r.topics.Scan {
		topics = append(topics, e.Topic)
	}
	return topics
}

// Loaded returns the topics that this node is serving, in the order of their names.
func (r *Registry) Loaded() []*topic.Topic {
	return slices.DeleteFunc(r.all(), func(t *topic.Topic) bool { return !t.Serving() })
}

// watch keeps the loaded topics in step with metadata.
func (r *Registry) watch() {
	var seen metadata.Revisions
	for {
		changed := r.env.MetadataChanged()
		if now := r.env.State.Revisions(); now.Bundles != seen.Bundles || now.Settings != seen.Settings {
			seen = now
			for _, t := range r.all() {
				r.reconcile(t)
			}
		}
		if r.env.Sched.Wait(r.ctx, changed) != nil {
			return
		}
	}
}

// Reconcile brings one topic in step with metadata at once, if it is loaded.
func (r *Registry) Reconcile(name naming.Topic) {
	if t := r.Find(name); t != nil {
		r.reconcile(t)
	}
}

// reconcile stops a topic that was deleted or reassigned, or else brings its settings up to
// date. It reports whether the topic is serving.
func (r *Registry) reconcile(t *topic.Topic) bool {
	switch bundle, _ := r.env.State.BundleOf(string(t.Name())); {
	case t.Record() == nil:
		t.Abort(errkind.NotOwner.Errorf("topic %s was deleted", t.Name()))
	case bundle.Owner != r.config.Self || bundle.Epoch != t.Epoch():
		t.Abort(errkind.NotOwner.Errorf("topic %s has a new owner", t.Name()))
	default:
		return t.Refresh()
	}
	return false
}

// CheckUnused fails if a topic has producers or consumers on this node. It doesn't load the topic.
func (r *Registry) CheckUnused(name naming.Topic) error {
	t := r.Find(name)
	if t == nil {
		return nil
	}
	if clients := t.Usage().Clients; clients > 0 {
		return errkind.Conflict.Errorf("topic %s has %d producers and consumers; close them or force the deletion",
			name, clients)
	}
	return nil
}

// AcceptLoss gives up what no store holds any more of one log of a topic that this node owns.
// It doesn't load the topic, since that is what the loss may prevent.
func (r *Registry) AcceptLoss(ctx context.Context, name naming.Topic, kind metadata.LogKind) ([]ledger.Loss, error) {
	owner, err := r.Lookup(ctx, name)
	if err != nil {
		return nil, err
	}
	if !owner.Local {
		return nil, topic.ErrMoving(name)
	}
	record, err := r.config.Catalog.FindTopic(ctx, name, false)
	if err != nil {
		return nil, err
	}
	ref := metadata.LogRef{Topic: record.Name, Incarnation: record.Incarnation, Kind: kind}
	return r.env.Ledgers.AcceptLoss(ctx, ref, owner.Epoch)
}

// Totals describes the topics that a node is serving.
type Totals struct {
	Topics, Producers, Subscriptions, Consumers int
	// Backlog sums the unacknowledged messages of the durable subscriptions.
	Backlog int64
}

// Totals sums up the topics that this node is serving.
func (r *Registry) Totals() (totals Totals) {
	for _, t := range r.Loaded() {
		usage := t.Usage()
		totals.Topics++
		totals.Producers += usage.Producers
		totals.Subscriptions += usage.Subscriptions
		totals.Consumers += usage.Consumers
		totals.Backlog += t.Backlog()
	}
	return totals
}
