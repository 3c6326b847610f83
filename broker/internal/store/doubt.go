package store

import (
	"errors"
	"fmt"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
	"go.uber.org/zap"
)

// Damage is something wrong with a store's files.
type Damage struct {
	// Cause names the file and the fault.
	Cause string
	// Ledgers are those that may have lost entries. AnyLedger is set when there is no telling.
	Ledgers   []uint64
	AnyLedger bool
}

// Doubts reports the ledgers that damage may have touched, and the latest cause. While all is set
// they can't be told from the rest, until the next Collect.
func (s *Store) Doubts() (all bool, ledgers []uint64, cause string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.m.anyDoubt() {
		return false, nil, ""
	}
	return s.m.doubtAll, s.m.doubted.ToArray(), s.m.cause
}

// ClearDoubt clears a ledger that is in doubt or torn, once its copy here is whole again or no longer matters.
// Damage may have taken a fence, so the ledger is fenced from now on. done runs once that is durable.
func (s *Store) ClearDoubt(ledger uint64, done func(error)) {
	s.Do(Request{Op: OpFence, Store: s.identity, Ledger: ledger, Repair: true}, func(r Response) {
		s.mu.Lock()
		err := r.Err
		if err == nil {
			err = s.stopped()
		}
		if err == nil && (s.m.doubtAll || s.m.tornAll) {
			err = errors.New("the store is in doubt about any ledger until it has seen the cluster's metadata")
		}
		if err == nil {
			s.unsaved = s.m.doubted.CheckedRemove(ledger) || s.unsaved
			s.unsaved = s.m.torn.CheckedRemove(ledger) || s.unsaved
			s.afterSave(done)
		}
		s.mu.Unlock()
		if err != nil {
			done(err)
		}
	})
}

// doubt takes note of damage.
func (s *Store) doubt(d Damage) {
	ledgers := s.m.liveAmong(roaring64.BitmapOf(d.Ledgers...))
	if ledgers.IsEmpty() && !d.AnyLedger {
		return
	}
	s.cfg.Log.Error("The store is damaged, and in doubt until it is repaired", zap.String("cause", d.Cause),
		zap.Bool("anyLedger", d.AnyLedger), zap.Uint64("ledgers", ledgers.GetCardinality()))
	s.m.doubted.Or(ledgers)
	s.m.doubtAll, s.m.cause, s.unsaved = s.m.doubtAll || d.AnyLedger, d.Cause, true
}

func (s *Store) doubtError() error { return fmt.Errorf("the store is in doubt: %s", s.m.cause) }
