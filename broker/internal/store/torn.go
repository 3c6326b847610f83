package store

import (
	"fmt"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
	"go.uber.org/zap"
)

// A ledger is torn if a bad record in the journal's last group could have been its own. As a rule a
// power cut interrupted that write, and nobody was told of the record. But damage to a record that
// was acknowledged looks the same, so the store no longer denies the ledger's entries, and refuses its
// writer in case the record was a fence. Format 1 has no place to record this.

// Torn reports the ledgers that are torn. If all is set, any ledger may be, until the next Collect turns
// that into a list. ClearDoubt clears a ledger.
func (s *Store) Torn() (all bool, ledgers []uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.m.tornAll, s.m.torn.ToArray()
}

// noteTornTail reports the bad records of the journal's last group, and marks their ledgers if the format allows.
func (s *Store) noteTornTail(d Damage) {
	ledgers := s.m.liveAmong(roaring64.BitmapOf(d.Ledgers...))
	if ledgers.IsEmpty() && !d.AnyLedger {
		return
	}
	fields := []zap.Field{
		zap.String("cause", d.Cause), zap.Bool("anyLedger", d.AnyLedger),
		zap.Uint64("ledgers", ledgers.GetCardinality()),
	}
	if s.m.format == Format1 {
		s.cfg.Log.Warn("The journal's last write is torn or damaged, and its bad records are dropped. "+
			"If they were acknowledged and have no other copy, their ids will be used again; "+
			"`weir cluster upgrade` prevents that in future", fields...)
		return
	}
	s.cfg.Log.Warn("The journal's last write is torn or damaged, and its bad records are dropped. "+
		"Their ledgers will be sealed and checked", fields...)
	s.m.torn.Or(ledgers)
	s.m.tornAll, s.m.tornCause = s.m.tornAll || d.AnyLedger, d.Cause
}

func (s *Store) tornError() error {
	return fmt.Errorf("the ledger may have lost its last records: %s", s.m.tornCause)
}
