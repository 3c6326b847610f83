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
	// Ledgers are those that may have lost entries. AnyLedger is set when it could be any of them.
	Ledgers   []uint64
	AnyLedger bool
}

// Doubts reports the ledgers that damage may have touched, and the latest cause. If all is set, any ledger
// may be touched. The next Collect turns that into a list.
func (s *Store) Doubts() (all bool, ledgers []uint64, cause string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.m.anyDoubt() {
		return false, nil, ""
	}
	return s.m.doubtAll, s.m.doubted.ToArray(), s.m.cause
}

// ClearDoubt clears the mark of a ledger that is in doubt or torn. Call it once the copy here is complete again or
// no longer matters. Damage may have destroyed a fence, so it fences the ledger. done runs once that is durable.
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

// doubt puts the ledgers that damage may have touched in doubt.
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
