package ledger

import (
	"cmp"
	"container/list"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/sched"
	"github.com/weir/weir/metadata"
)

// Manager opens a node's logs. Its background sweep seals, repairs and deletes ledgers.
type Manager struct {
	cfg       Config
	self      string // the local store's identity
	tracker   *tracker
	inbox     inbox
	catchUp   catchUp
	tail      *tailCache
	blocks    *blockCache
	takeovers takeovers
	rewrites  rewrites
	sweeper   sweeper
	pause     pause
	keeps     keeps
	counters  counters
	closed    atomic.Bool
	// atLatestFormat is set once the cluster's version allows the newest format of the store.
	atLatestFormat atomic.Bool

	mu      sync.Mutex
	random  *rand.Rand
	logs    map[metadata.LogRef]*Log
	writing map[uint64]*Log // by the id of the open ledger
}

// NewManager returns a manager whose sweep is running.
func NewManager(cfg Config) *Manager {
	cfg = cfg.withDefaults()
	recentLimit := cfg.Memory.ReadCache / recentShare
	var shared sharedCache
	if cfg.KeepBlock != nil {
		shared = &mapCache{keep: cfg.KeepBlock, blocks: map[blockKey]*block{}}
	} else {
		shared = newRistretto(cfg.Memory.ReadCache - recentLimit)
	}
	m := &Manager{
		cfg:     cfg,
		self:    cfg.Local.Identity(),
		tail:    &tailCache{limit: cfg.Memory.TailCache, activeEntries: int64(cfg.ActiveEntries)},
		blocks:  &blockCache{shared: shared, recentLimit: recentLimit, recent: map[blockKey]*list.Element{}},
		random:  rand.New(rand.NewPCG(cfg.Seed, 0)),
		logs:    map[metadata.LogRef]*Log{},
		writing: map[uint64]*Log{},
	}
	m.tracker, m.catchUp.began = newTracker(m), cfg.Sched.Now()
	m.rewrites.start(m)
	m.sweeper.start(m)
	return m
}

// Close stops the sweep and abandons the logs that are still open.
func (m *Manager) Close() {
	if m.closed.Swap(true) {
		return
	}
	m.sweeper.stop()
	m.cfg.Local.Raise(m.storeFormat()) // in case the version rose after the last sweep
	for _, l := range m.openLogs() {
		l.Abandon()
	}
	m.blocks.shared.close()
}

// Open takes a log over under the epoch of its bundle, and retries until ctx ends. It fails at
// once with [ErrFenced] or [ErrLost]. If this manager already has ref open, that older Log dies.
func (m *Manager) Open(ctx context.Context, ref metadata.LogRef, epoch uint64, opts Options) (*Log, error) {
	return retry(ctx, m.cfg.Sched, func() (*Log, error) {
		if l, err := m.attach(ref, epoch, opts); !errors.Is(err, errNotSealed) {
			return l, err
		}
		seal := func(done func(error)) { m.sealAbandoned(ref, epoch, done) }
		if err := sched.AwaitError(ctx, m.cfg.Sched, seal); err != nil {
			return nil, err
		}
		return m.attach(ref, epoch, opts)
	})
}

var errNotSealed = errors.New("the log has yet to be taken over")

// logAt returns a log, or ErrFenced if its bundle is past the given epoch. It also reports whether the local
// replica of metadata has reached that epoch.
func (m *Manager) logAt(ref metadata.LogRef, epoch uint64) (log metadata.Log, current bool, err error) {
	log, now, err := m.cfg.Metadata.State().Log(ref)
	switch {
	case m.closed.Load():
		return log, false, ErrClosed
	case err != nil:
		return log, false, fmt.Errorf("%w: %w", ErrFenced, err)
	case now > epoch:
		return log, false, fmt.Errorf("%w: %s is at epoch %d, not %d", ErrFenced, ref, now, epoch)
	}
	return log, now == epoch, nil
}

// ledgerOf returns a ledger as the local replica of metadata has it now, or nil.
func (m *Manager) ledgerOf(ref metadata.LogRef, id uint64) *metadata.Ledger {
	log, _, _ := m.cfg.Metadata.State().Log(ref)
	return log.Ledger(id)
}

// sealOutcome returns the result of an attempt to seal a ledger. The attempt's own error counts only if the
// ledger is still open, since another attempt, or a proposal that timed out, may have sealed it.
func (m *Manager) sealOutcome(ref metadata.LogRef, epoch, ledger uint64, err error) error {
	log, _, gone := m.logAt(ref, epoch)
	if open := log.Open(); gone != nil || open == nil || open.ID != ledger {
		return gone
	}
	return err
}

// attach makes a Log if no ledger is open. A replica that shows the epoch also shows all that
// earlier owners will ever commit, so this needs no Raft command.
func (m *Manager) attach(ref metadata.LogRef, epoch uint64, opts Options) (*Log, error) {
	if _, _, err := m.logAt(ref, epoch); err != nil {
		return nil, err
	}
	if old := m.loaded(ref); old != nil {
		old.fail(fmt.Errorf("%w: %s was opened again", ErrFenced, ref))
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	log, current, err := m.logAt(ref, epoch)
	if err != nil {
		return nil, err
	}
	if !current || log.Open() != nil || m.logs[ref] != nil {
		return nil, errNotSealed
	}
	l := newLog(m, ref, epoch, log, opts)
	m.logs[ref] = l
	return l, nil
}

// sealAbandoned makes one attempt to end the open ledger of a log that has no writer here.
func (m *Manager) sealAbandoned(ref metadata.LogRef, epoch uint64, done func(error)) {
	switch log, current, err := m.logAt(ref, epoch); {
	case err != nil:
		done(err)
	case !current:
		m.cfg.Metadata.Sync(done)
	case log.Open() == nil:
		done(nil)
	default:
		m.takeOver(ref, epoch, *log.Open(), done)
	}
}

func (m *Manager) loaded(ref metadata.LogRef) *Log {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.logs[ref]
}

// unsortedLogs returns the open logs in no particular order.
func (m *Manager) unsortedLogs() []*Log {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.AppendSeq(make([]*Log, 0, len(m.logs)), maps.Values(m.logs))
}

// openLogs returns the open logs in a fixed order, so that a simulation can be replayed.
func (m *Manager) openLogs() []*Log {
	logs := m.unsortedLogs()
	slices.SortFunc(logs, func(a, b *Log) int {
		return cmp.Or(cmp.Compare(a.ref.Incarnation, b.ref.Incarnation), cmp.Compare(a.ref.Kind, b.ref.Kind))
	})
	return logs
}

// proposeAndWait is Metadata.Propose for a caller that waits.
func (m *Manager) proposeAndWait(ctx context.Context, c metadata.Command) error {
	return sched.AwaitError(ctx, m.cfg.Sched, func(done func(error)) { m.cfg.Metadata.Propose(c, done) })
}

// token returns a random number other than 0.
func (m *Manager) token() uint64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.random.Uint64() | 1
}

// replication returns the policy in force for a topic, given the number of members that are staying.
func (m *Manager) replication(topic string, members int) metadata.Replication {
	if r := m.cfg.Metadata.State().PoliciesOf(topic).Replication; r != nil {
		return *r
	}
	if m.cfg.Replication != (metadata.Replication{}) {
		return m.cfg.Replication
	}
	n := min(max(members, 1), 3)
	return metadata.Replication{Ensemble: n, WriteQuorum: n, AckQuorum: min(n, 2)}
}

func logField(ref metadata.LogRef) zap.Field {
	return zap.Dict("log", zap.String("topic", ref.Topic), zap.String("kind", string(ref.Kind)))
}
