package balance

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/broker/internal/cluster"
	"github.com/weir/weir/broker/internal/peer"
	"github.com/weir/weir/metadata"
)

var (
	// ErrIsolated means that this node is cut off from the cluster; a client should try another.
	ErrIsolated = errors.New("this node is cut off from the rest of the cluster")
	// errClosed means that this node has stopped.
	errClosed = errors.New("this node is shutting down")
)

// Balancer is one node's part in the ownership of bundles.
type Balancer struct {
	config Config
	group  *metadata.Group
	state  *metadata.State
	syncer cluster.Syncer

	ctx     context.Context
	cancel  context.CancelFunc
	workers sync.WaitGroup
	// Each of these wakes the worker of its name.
	catchUpDue, failOverDue, evacuateDue, shedDue signal

	// recountAt is the first revision of the catalog at which a bundle may have too many topics.
	// Only runRounds uses it.
	recountAt uint64

	mu sync.RWMutex
	// changed is closed and replaced whenever liveness, a node's status or the holds change.
	changed chan struct{}
	view    view
	// stale is set while metadata may be far behind: at the start, and after isolation or a pause.
	stale    bool
	stopping bool
	holds    map[*hold]struct{}
	report   report
	parked   map[string]func() // the heartbeats that wait for an answer, by caller
	history  eventLog
	shedder  shedder
}

// signal wakes a worker without blocking. Several calls to raise may wake it only once.
type signal chan struct{}

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// New returns a Balancer that does nothing until Start.
func New(config Config) *Balancer {
	config = config.withDefaults()
	// Versions start from the clock, so that peers don't mistake a version from before a restart for a current one.
	version := uint64(time.Now().UnixNano())
	b := &Balancer{
		config: config, group: config.Group, state: config.Group.State(),
		catchUpDue: make(signal, 1), failOverDue: make(signal, 1),
		evacuateDue: make(signal, 1), shedDue: make(signal, 1),
		changed: make(chan struct{}),
		view:    view{self: config.Self, silence: int(config.Tuning.Silence / tick), links: map[string]*link{}},
		stale:   true,
		holds:   map[*hold]struct{}{},
		report:  report{Version: version},
		parked:  map[string]func(){},
		history: eventLog{Version: version},
	}
	b.ctx, b.cancel = context.WithCancel(context.Background())
	return b
}

// Start begins to exchange heartbeats and to balance.
func (b *Balancer) Start() {
	b.syncer = cluster.NewSyncer(b.config.Peers, methodSync, announceTimeout, b.group.Sync)
	b.config.Peers.Handle(methodHeartbeat, b.serveHeartbeat)
	peer.Answer(b.config.Peers, methodMove, b.serveMove)
	b.workers.Go(b.watch)
	b.workers.Go(b.runRounds)
	b.work(b.catchUpDue, b.catchUp)
	b.work(b.failOverDue, b.failOver)
	b.work(b.evacuateDue, b.evacuate)
	b.work(b.shedDue, b.shed)
}

func (b *Balancer) work(due signal, job func()) {
	b.workers.Go(func() {
		for {
			select {
			case <-due:
				job()
			case <-b.ctx.Done():
				return
			}
		}
	})
}

// Close stops the Balancer at once, and hands nothing over: that is Shutdown's job.
func (b *Balancer) Close() {
	b.cancel()
	b.workers.Wait()
}

// notify wakes all callers of waitUntil. The caller holds mu.
func (b *Balancer) notify() {
	close(b.changed)
	b.changed = make(chan struct{})
}

// waitUntil calls obstacle after each change of metadata or of this node's view, until it returns "" or an error.
// If ctx ends first, the error names the last obstacle.
func (b *Balancer) waitUntil(ctx context.Context, obstacle func() (string, error)) error {
	for {
		b.mu.RLock()
		changed := b.changed
		b.mu.RUnlock()
		committed := b.group.Changed()
		why, err := obstacle()
		if why == "" || err != nil {
			return err
		}
		select {
		case <-changed:
		case <-committed:
		case <-ctx.Done():
			return fmt.Errorf("%s: %w", why, context.Cause(ctx))
		case <-b.ctx.Done():
			return errClosed
		}
	}
}

// withTimeout returns a context that ends with ctx, with the Balancer, or after limit.
func (b *Balancer) withTimeout(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	stop := context.AfterFunc(b.ctx, cancel)
	return ctx, func() { stop(); cancel() }
}

// maxParallel bounds the moves, or the splits, that one node has under way.
const maxParallel = 32

// inParallel does a job for every item, even if some fail, and returns the first error.
func inParallel[T any](items []T, job func(T) error) error {
	var group errgroup.Group
	group.SetLimit(maxParallel)
	for _, item := range items {
		group.Go(func() error { return job(item) })
	}
	return group.Wait()
}

// refuse returns a metadata.Rejection, so that callers treat this package's refusals like those of metadata.
func refuse(reason metadata.Reason, format string, args ...any) error {
	return &metadata.Rejection{Reason: reason, Detail: fmt.Sprintf(format, args...)}
}
