package ledger

import (
	"cmp"
	"errors"
	"iter"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/weir/weir/broker/internal/sched"
	"github.com/weir/weir/metadata"
)

const (
	// The pause after a scan is scanPause for each topic that is still watched, which keeps the cost of scans to a
	// small part of a core. After a scan that found nothing to do, it is idlePause for each.
	scanPause = 50 * time.Microsecond
	idlePause = 250 * time.Microsecond
	// collectSweeps is the fewest sweeps between collections, each of which costs a Raft entry.
	collectSweeps = 4
	// While the local store takes over busyRate bytes a second, dead ledgers pile up quickly. Then sweeps come
	// busySpeedup times as often, and so do collections.
	busyRate    = 16 << 20
	busySpeedup = 5
	// stuckPause is the wait before retrying a job that can't succeed until the stores change. It is long
	// because each attempt reads the ledger.
	stuckPause = time.Hour
	// maxSeals bounds the ledgers that one sweep seals, and maxJobs the repairs under way.
	maxSeals = 4000
	maxJobs  = 16
	// maxQueuedJobs bounds the repairs that one scan queues, and the reports of damage that wait for it.
	maxQueuedJobs = 10_000
	maxLostShown  = 100
)

// sweeper does a node's background work on ledgers.
type sweeper struct {
	m *Manager
	// Only the sweep, of which one runs at a time, uses these.
	index ledgerIndex
	// scanAt is the earliest time of the next scan, and scanAllAt that of the next scan of all topics.
	scanAt, scanAllAt time.Time
	// seen and doubts are the stores, and the ledgers that the local one doubts, as of the last scan.
	seen   []storeStatus
	doubts *roaring64.Bitmap
	// changes counts the changes among the stores. After one, work that failed may succeed.
	changes uint64
	// added is what the local store had taken at addedAt, and pause is the time between sweeps since then.
	added   uint64
	addedAt time.Time
	pause   time.Duration

	mu    sync.Mutex
	timer sched.Timer
	// caughtUp says that the replica has been synced since the start. Before that it may be old.
	caughtUp, collecting bool
	// synced says that the replica has been synced for the collection that is under way.
	synced bool
	// collected is how many ledger ids were dead at the last collection.
	collected uint64
	collectAt time.Time
	suspects  map[uint64]bool
	queued    []job
	running   map[uint64]bool
	backoffs  map[uint64]jobBackoff
	// nextStepAt is the earliest time at which the repair rate allows the next step.
	nextStepAt               time.Time
	ledgers, underReplicated int
	// scanned is closed after the first scan.
	scanned chan struct{}
}

func (s *sweeper) start(m *Manager) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.m, s.suspects, s.running, s.backoffs = m, map[uint64]bool{}, map[uint64]bool{}, map[uint64]jobBackoff{}
	s.scanned = make(chan struct{})
	s.index.feed, s.doubts = m.cfg.Metadata.State().Follow(metadata.TopicLogs|metadata.TopicSettings), roaring64.New()
	s.timer = m.cfg.Sched.AfterFunc(0, s.sweep)
}

// Scanned returns a channel that is closed after the first scan of the cluster's ledgers.
func (m *Manager) Scanned() <-chan struct{} { return m.sweeper.scanned }

func (s *sweeper) hasScanned() bool {
	select {
	case <-s.scanned:
		return true
	default:
		return false
	}
}

func (s *sweeper) stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.timer.Stop()
	s.index.feed.Close()
	s.queued = nil
}

func (s *sweeper) sweep() {
	m := s.m
	if m.closed.Load() {
		return
	}
	m.cfg.Local.Raise(m.storeFormat())
	v, now := m.tracker.view(), m.cfg.Sched.Now()
	if !slices.Equal(v.stores, s.seen) {
		s.seen, s.scanAt, s.scanAllAt, s.index.watchAll = v.stores, time.Time{}, time.Time{}, true
		s.changes++
	}
	s.setPause(now)
	caughtUp := s.followAndCollect(now)
	if !now.Before(s.scanAt) {
		busy := s.sealDueLedgers(v, now) > 0
		if caughtUp && s.scan(v, now) {
			busy = true
		}
		pause := idlePause
		if busy {
			pause = scanPause
		}
		s.scanAt = now.Add(time.Duration(len(s.index.watched)) * pause)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.timer = m.cfg.Sched.AfterFunc(s.pause, s.sweep)
}

// setPause sets the time between sweeps, which is shorter while the local store is written quickly.
func (s *sweeper) setPause(now time.Time) {
	cfg, elapsed := &s.m.cfg, now.Sub(s.addedAt)
	if elapsed < cfg.SweepEvery {
		return
	}
	added := cfg.Local.Stats().AddedBytes
	s.pause = cfg.SweepEvery
	if float64(added-s.added) > busyRate*elapsed.Seconds() {
		s.pause /= busySpeedup
	}
	s.added, s.addedAt = added, now
}

// sealDueLedgers starts to seal this node's open ledgers that are due for it, and returns their number.
func (s *sweeper) sealDueLedgers(v view, now time.Time) (seals int) {
	m := s.m
	m.mu.Lock()
	writing := maps.Clone(m.writing)
	m.mu.Unlock()
	for _, id := range slices.Sorted(maps.Keys(writing)) {
		l := writing[id]
		l.sealIf(func(w *writer) bool {
			if l.roll.wanted || !l.shouldSeal(w, v, now) {
				return false
			}
			seals++
			return true
		}, nil)
		if seals == maxSeals {
			break
		}
	}
	return seals
}

// ledgersOf yields the ledgers of topics.
func ledgersOf(topics []*metadata.Topic) iter.Seq2[metadata.LogRef, *metadata.Ledger] {
	return func(yield func(metadata.LogRef, *metadata.Ledger) bool) {
		for _, t := range topics {
			for _, kind := range [...]metadata.LogKind{metadata.MessageLog, metadata.StateLog} {
				ledgers := t.Log(kind).Ledgers
				for i := range ledgers {
					if !yield(metadata.LogRef{Topic: t.Name, Incarnation: t.Incarnation, Kind: kind}, &ledgers[i]) {
						return
					}
				}
			}
		}
	}
}

// liveLedgers yields the ids that stores must keep.
func liveLedgers(topics []*metadata.Topic) iter.Seq[uint64] {
	return func(yield func(uint64) bool) {
		for _, ledger := range ledgersOf(topics) {
			if !yield(ledger.ID) {
				return
			}
		}
		for _, t := range topics {
			for _, id := range [...]uint64{t.Messages.Pending, t.State.Pending} {
				if id != 0 && !yield(id) {
					return
				}
			}
		}
	}
}

func slotOf(ledger *metadata.Ledger, identity string) int {
	return slices.Index(ledger.Stores, identity)
}

// scan goes through the ledgers of the watched topics, and queues the jobs that are this node's. It reports whether
// there is repair to be done.
//
// Only the stores' state, a policy of replication or damage can give work to a topic that hasn't changed. Then a
// scan goes through all topics, since nothing leads from a store or a ledger's id to its topics.
func (s *sweeper) scan(v view, now time.Time) (busy bool) {
	m := s.m
	_, doubtList, _ := m.cfg.Local.Doubts()
	_, tornList := m.cfg.Local.Torn()
	// A torn ledger needs the same work as one in doubt: it is sealed, and the local copy is checked.
	doubts := roaring64.BitmapOf(slices.Concat(doubtList, tornList)...)
	newDoubts := !roaring64.AndNot(doubts, s.doubts).IsEmpty()
	s.doubts = doubts

	s.mu.Lock()
	s.index.watchAll = s.index.watchAll || newDoubts || len(s.suspects) > 0
	all := s.index.watchAll && !now.Before(s.scanAllAt)
	var suspects map[uint64]bool
	if all {
		suspects, s.suspects = s.suspects, map[uint64]bool{}
	}
	s.mu.Unlock()
	topics := s.index.takeWatched(m.cfg.Metadata.State(), all)
	if all {
		s.scanAllAt = now.Add(time.Duration(len(topics)) * scanPause)
	}

	var jobs []job
	underReplicated := 0
	for ref, ledger := range ledgersOf(topics) {
		lacking := m.lacksCopies(ref.Topic, ledger, v)
		if lacking {
			underReplicated++
		}
		found := findings{lacking: lacking, suspected: suspects[ledger.ID], doubted: doubts.Contains(ledger.ID)}
		if !ledger.Sealed || found != (findings{}) {
			s.index.watched[ref.Topic] = struct{}{}
		}
		if run := m.workOn(ref, ledger, v, found); run != nil {
			jobs = append(jobs, job{ref, ledger.ID, ledger.Revision, s.changes, run})
		}
	}
	slices.SortFunc(jobs, func(a, b job) int { return cmp.Compare(a.ledger, b.ledger) })

	s.mu.Lock()
	s.ledgers, s.underReplicated = s.index.ledgers, underReplicated
	if !s.hasScanned() {
		close(s.scanned)
	}
	backoffs := map[uint64]jobBackoff{}
	jobs = slices.DeleteFunc(jobs, func(j job) bool {
		b, failed := s.backoffs[j.ledger]
		failed = failed && b.revision == j.revision
		if failed {
			backoffs[j.ledger] = b
		}
		return s.running[j.ledger] || (failed && b.changes == j.changes && now.Before(b.retryAt))
	})
	s.backoffs, s.queued = backoffs, slices.Clone(jobs[:min(len(jobs), maxQueuedJobs)])
	busy = len(jobs)+len(s.running)+underReplicated > 0
	s.mu.Unlock()
	s.runJobs()
	return busy
}

// suspect notes that a read found a copy of a ledger damaged or missing.
func (s *sweeper) suspect(ledger uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.suspects) < maxQueuedJobs {
		s.suspects[ledger] = true
	}
}

// pace runs a step of a repair as soon as the repair rate allows, and delays later steps by its bytes.
func (s *sweeper) pace(bytes int64, step func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.m.cfg.Sched.Now()
	if s.nextStepAt.Before(now) {
		s.nextStepAt = now
	}
	s.m.cfg.Sched.AfterFunc(s.nextStepAt.Sub(now), step)
	s.nextStepAt = s.nextStepAt.Add(time.Duration(float64(bytes) / float64(s.m.cfg.RepairRate) * float64(time.Second)))
}

func (s *sweeper) health() Health {
	s.mu.Lock()
	defer s.mu.Unlock()
	h := Health{Scanned: s.hasScanned(), Ledgers: s.ledgers, UnderReplicated: s.underReplicated}
	for _, id := range slices.Sorted(maps.Keys(s.backoffs)) {
		if b := s.backoffs[id]; errors.Is(b.err, ErrLost) && len(h.Lost) < maxLostShown {
			h.Lost = append(h.Lost, LostLedger{Topic: b.topic, Ledger: id, Cause: b.err.Error()})
		}
	}
	return h
}
