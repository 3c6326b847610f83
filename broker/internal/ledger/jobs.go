package ledger

import (
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/metadata"
)

// job is work on one ledger.
type job struct {
	ref    metadata.LogRef
	ledger uint64
	// revision and changes are the ledger's and the sweeper's when the job was planned.
	revision, changes uint64
	run               func(done func(error))
}

// jobBackoff records a job's last failure and when to retry. It is dropped when the ledger changes.
type jobBackoff struct {
	revision, changes uint64
	topic             string
	err               error
	failures          int
	retryAt           time.Time
}

// findings are what a scan knows of a ledger.
type findings struct {
	lacking   bool // it is under-replicated
	suspected bool // a read saw damage
	doubted   bool // the local store is in doubt about it
}

// workOn returns the work that a ledger needs from this node, or nil.
func (m *Manager) workOn(ref metadata.LogRef, ledger *metadata.Ledger, v view, f findings) func(done func(error)) {
	if ledger.Sealed && f == (findings{}) {
		return nil
	}
	held := slotOf(ledger, m.self) >= 0
	if !ledger.Suspect && (f.suspected || (f.doubted && held && !ledger.Sealed)) {
		return func(done func(error)) {
			m.cfg.Metadata.Propose(metadata.SuspectLedger{Log: ref, Ledger: ledger.ID}, done)
		}
	}
	bundle, _ := m.cfg.Metadata.State().BundleOf(ref.Topic)
	repairOwner := v.repairOwner(bundle.Owner, ledger.ID)
	mine := repairOwner != nil && repairOwner.identity == m.self
	if !ledger.Sealed && mine && (bundle.Owner == "" || bundle.Owner == repairOwner.node) {
		switch l := m.loaded(ref); {
		case l == nil:
			return func(done func(error)) {
				if m.loaded(ref) != nil {
					done(nil)
					return
				}
				m.takeOver(ref, bundle.Epoch, *ledger, done)
			}
		case ledger.Suspect:
			return func(done func(error)) {
				l.sealIf(func(w *writer) bool { return w.id == ledger.ID }, nil)
				done(nil)
			}
		}
	}
	if f.lacking && mine {
		if r := m.planRepair(ref, ledger, v); r != nil {
			// A repair that is stuck on another store must not keep this one in doubt.
			if !f.doubted || !held {
				return r.run
			}
			return func(done func(error)) { m.restoreLocalCopy(ref, ledger, func(error) { r.run(done) }) }
		}
	}
	// While a ledger that doesn't name this store lacks copies, repair may be adding the store. So the doubt stays.
	if f.doubted && ((held && ledger.Sealed) || (!held && !f.lacking)) {
		return func(done func(error)) { m.restoreLocalCopy(ref, ledger, done) }
	}
	return nil
}

// repairOwner returns the store of the node that seals and repairs a ledger: the owner of its bundle if that
// is up, or else one that the ledger's id picks. If two nodes pick themselves, they waste work but do no harm.
func (v view) repairOwner(owner string, ledger uint64) *member {
	for _, st := range v.stores {
		if st.node == owner && !st.down {
			return st.member
		}
	}
	for i := range v.stores {
		if st := v.stores[(ledger+uint64(i))%uint64(len(v.stores))]; !st.down {
			return st.member
		}
	}
	return nil
}

func (s *sweeper) runJobs() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.running) < maxJobs && len(s.queued) > 0 && !s.m.closed.Load() {
		j := s.queued[0]
		s.queued[0], s.queued = job{}, s.queued[1:]
		s.running[j.ledger] = true
		s.m.cfg.Sched.Go(func() { j.run(func(err error) { s.checkLoss(j, err) }) })
	}
}

// checkLoss finishes a job. Before it reports data loss, it syncs metadata and checks that the ledger still exists
// unchanged. A node whose metadata is behind may have searched for a ledger that was deleted or moved.
func (s *sweeper) checkLoss(j job, err error) {
	if !errors.Is(err, ErrLost) {
		s.finished(j, err)
		return
	}
	s.m.cfg.Metadata.Sync(func(behind error) {
		if ledger := s.m.ledgerOf(j.ref, j.ledger); behind != nil || ledger == nil || ledger.Revision != j.revision {
			err = behind
		}
		s.finished(j, err)
	})
}

// finished notes how a job ended. A job that failed waits longer before each retry.
func (s *sweeper) finished(j job, err error) {
	s.mu.Lock()
	b := s.backoffs[j.ledger]
	delete(s.running, j.ledger)
	delete(s.backoffs, j.ledger)
	if err != nil {
		if errors.Is(err, ErrLost) && !errors.Is(b.err, ErrLost) {
			s.m.cfg.Log.Error("a ledger may have lost data", logField(j.ref),
				zap.Uint64("ledger", j.ledger), zap.Error(err))
		}
		pause := s.m.cfg.SweepEvery << min(b.failures, 6)
		if errors.Is(err, errDown) || (errors.Is(err, ErrLost) && b.failures > 2) {
			pause = stuckPause
		}
		s.backoffs[j.ledger] = jobBackoff{revision: j.revision, changes: j.changes, topic: j.ref.Topic, err: err,
			failures: b.failures + 1, retryAt: s.m.cfg.Sched.Now().Add(pause)}
	}
	s.mu.Unlock()
	s.runJobs()
}
