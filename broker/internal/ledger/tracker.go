package ledger

import (
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/budget"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/metadata"
)

const (
	// A store with quarantineErrors errors within quarantineWindow may be quarantined, for
	// quarantineTime at first and twice as long on each repeat within quarantineMemory.
	quarantineErrors = 5
	quarantineWindow = time.Minute
	quarantineTime   = 30 * time.Second
	quarantineMemory = 30 * time.Minute
	maxDoublings     = 5
	// Errors within errorBurst count as one, since a broken connection fails all of its requests together.
	errorBurst = 100 * time.Millisecond
	probeEvery = 200 * time.Millisecond
	// briefFailure is how long a store may fail before publishers are told to wait.
	briefFailure = 2 * time.Second
)

// member is what this node knows of one store.
type member struct {
	identity string
	node     string // empty for a store that is not in the cluster

	// answers counts answered adds, which shows that a store with a long queue is moving.
	answers atomic.Uint64
	// failing is set from a failed write until a trial write passes. Writers send it nothing
	// meanwhile, which bounds its queue.
	failing atomic.Bool
	lowDisk atomic.Bool

	// The tracker's lock guards the rest.
	lag           map[*budget.Share]*atomic.Int64 // confirmed bytes that it has yet to answer
	peer          PeerHealth
	zone          string
	leaving, gone bool
	full          bool
	cause         error
	failingSince  time.Time
	downSince     time.Time
	probing       bool
	probedAt      time.Time
	errors        []time.Time
	quarantine    struct {
		until   time.Time
		boot    uint64
		repeats int
	}
}

func (s *member) String() string {
	if s.node == "" {
		return "store " + s.identity
	}
	return "the store of " + s.node
}

// up reports whether the store is expected to answer.
func (s *member) up() bool { return !s.gone && s.peer.Alive && !s.failing.Load() }

func (s *member) quarantined(now time.Time) bool { return now.Before(s.quarantine.until) }

func (s *member) low() bool { return s.peer.LowDisk || s.lowDisk.Load() || s.full }

// tracker follows the health of the cluster's stores, and places ledgers on them.
type tracker struct {
	m *Manager
	// writable is how many stores could take publishes at the last refresh.
	writable atomic.Int32

	mu       sync.Mutex
	random   *rand.Rand
	revision uint64
	members  []*member // in the order of their nodes' names
	zoning   zoning
}

func newTracker(m *Manager) *tracker {
	return &tracker{m: m, random: rand.New(rand.NewPCG(m.cfg.Seed, 1))}
}

// loadMembers brings the list of members up to date with metadata.
func (t *tracker) loadMembers() {
	state := t.m.cfg.Metadata.State()
	revision := state.Revisions().Nodes
	if revision == t.revision && t.members != nil {
		return
	}
	old := t.members
	t.revision, t.members = revision, nil
	for _, node := range state.Nodes() {
		s := &member{identity: node.Store, node: node.Name, peer: PeerHealth{Alive: true}}
		same := func(o *member) bool { return o.identity == node.Store && o.node == node.Name }
		if i := slices.IndexFunc(old, same); i >= 0 {
			s = old[i]
		}
		s.leaving, s.zone = node.State == metadata.Leaving, node.FailureDomain()
		t.members = append(t.members, s)
	}
	for _, s := range old {
		s.gone = !slices.Contains(t.members, s)
	}
	t.zoning = zoningOf(t.members)
}

// refresh updates the members from metadata and heartbeats, starts the trial writes that are due, and returns
// the current time.
func (t *tracker) refresh() time.Time {
	t.loadMembers()
	now := t.m.cfg.Sched.Now()
	writable := zoneCounts{}
	for _, s := range t.members {
		peer := PeerHealth{Alive: true}
		if s.identity == t.m.self {
			health := t.m.cfg.Local.Health()
			peer.LowDisk, peer.InDoubt = health.LowDisk, health.InDoubt
		} else {
			peer = t.m.cfg.Peers(s.node)
		}
		if s.peer.Alive && !peer.Alive {
			s.downSince = now
		}
		if peer.Boot != s.peer.Boot {
			s.errors = nil
		}
		s.peer = peer
		restarted := s.quarantined(now) && peer.Boot != s.quarantine.boot
		if peer.Alive && (s.failing.Load() || s.full || s.lowDisk.Load() || restarted) {
			t.probe(s, now)
		}
		if s.reachable(now) && !s.low() {
			writable[s.zone]++
		}
	}
	n := writable.within(len(t.members))
	if t.zoning.strict() && len(writable) == 1 {
		n = 1 // Any Qa above 1 needs stores in two zones.
	}
	t.writable.Store(int32(n))
	return now
}

// reachable reports whether publishers may count on the store. A brief failure doesn't change that.
func (s *member) reachable(now time.Time) bool {
	return s.peer.Alive && (!s.failing.Load() || now.Sub(s.failingSince) < briefFailure)
}

// probe tries a write. It travels behind the adds sent before it, so it also shows that they have drained.
func (t *tracker) probe(s *member, now time.Time) {
	if s.probing || now.Sub(s.probedAt) < probeEvery || t.m.closed.Load() {
		return
	}
	s.probing, s.probedAt = true, now
	boot := s.peer.Boot
	t.m.send(s, store.Request{Op: store.OpProbe}, func(answer store.Response) {
		t.mu.Lock()
		defer t.mu.Unlock()
		s.probing = false
		if answer.Status != store.OK && answer.Status != store.Full {
			t.writeFailedLocked(s, refusal(s, answer))
			return
		}
		s.full = answer.Status == store.Full
		s.lowDisk.Store(answer.LowDisk)
		if s.failing.Swap(false) {
			t.m.cfg.Log.Info("a store takes writes again", zap.String("node", s.node))
		}
		if now := t.m.cfg.Sched.Now(); boot != s.quarantine.boot && s.quarantined(now) {
			s.quarantine.until = now
		}
	})
}

// writeFailed keeps new ledgers off a store until it has passed a trial write.
func (t *tracker) writeFailed(s *member, cause error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.writeFailedLocked(s, cause)
}

func (t *tracker) writeFailedLocked(s *member, cause error) {
	if !s.failing.Swap(true) {
		s.failingSince = t.m.cfg.Sched.Now()
		t.m.cfg.Log.Warn("a store is failing writes", zap.String("node", s.node), zap.Error(cause))
	}
	s.cause = cause
	t.countErrorLocked(s)
}

// markLowDisk notes that a store is low on disk, or even full.
func (t *tracker) markLowDisk(s *member, full bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s.lowDisk.Store(true)
	s.full = s.full || full
	t.writable.Store(0) // makes the next publish call checkWritable
}

func (t *tracker) countError(s *member) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.countErrorLocked(s)
}

// countErrorLocked counts an error, and may quarantine the store.
func (t *tracker) countErrorLocked(s *member) {
	now, q := t.m.cfg.Sched.Now(), &s.quarantine
	if n := len(s.errors); s.quarantined(now) || (n > 0 && now.Sub(s.errors[n-1]) < errorBurst) {
		return
	}
	expired := func(at time.Time) bool { return now.Sub(at) > quarantineWindow }
	s.errors = append(slices.DeleteFunc(s.errors, expired), now)
	if len(s.errors) < quarantineErrors {
		return
	}
	s.errors = nil
	if t.random.Float64() >= t.m.cfg.QuarantineRatio {
		return
	}
	if now.Sub(q.until) > quarantineMemory {
		q.repeats = 0
	}
	length := quarantineTime << min(q.repeats, maxDoublings)
	q.until, q.boot = now.Add(length), s.peer.Boot
	q.repeats++
	t.m.counters.quarantines.Add(1)
	t.m.cfg.Log.Warn("quarantined a store", zap.String("node", s.node), zap.Duration("for", length))
}

// layoutOf finds the stores of a ledger.
func (t *tracker) layoutOf(ledger *metadata.Ledger) layout {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.loadMembers()
	stores := make([]*member, len(ledger.Stores))
	for slot, identity := range ledger.Stores {
		if i := slices.IndexFunc(t.members, func(s *member) bool { return s.identity == identity }); i >= 0 {
			stores[slot] = t.members[i]
		} else {
			stores[slot] = &member{identity: identity, gone: true}
		}
	}
	return layout{stores: stores, writeQuorum: ledger.WriteQuorum, ackQuorum: ledger.AckQuorum}
}

// lagOf returns the count of a store's lag within one share of memory.
func (t *tracker) lagOf(s *member, share *budget.Share) *atomic.Int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	if s.lag == nil {
		s.lag = map[*budget.Share]*atomic.Int64{}
	}
	if s.lag[share] == nil {
		s.lag[share] = new(atomic.Int64)
	}
	return s.lag[share]
}

// staying counts the members that aren't leaving.
func (t *tracker) staying() (n int) {
	for _, s := range t.members {
		if !s.leaving {
			n++
		}
	}
	return n
}
