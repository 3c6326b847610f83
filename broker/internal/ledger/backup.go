package ledger

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/weir/weir/broker/internal/sched"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/metadata"
)

const (
	// KeepFor is how long a store keeps ledgers for a backup that has stopped asking for it.
	KeepFor = 30 * time.Second
	// maxKeeps bounds the backups that run at once.
	maxKeeps = 8
)

// keeps are the ledgers that backups have yet to copy. They are only in memory: a backup that finds a ledger gone
// starts again from a later state.
type keeps struct {
	mu       sync.Mutex
	byBackup map[uint64]keep
}

type keep struct {
	ledgers *roaring64.Bitmap // nil for all
	until   time.Time
}

// Keep stops the local store from deleting the given ledgers for KeepFor. Nil means all ledgers, and an empty set
// ends the request. It replaces what the same backup has asked for before.
func (m *Manager) Keep(backup uint64, ledgers *roaring64.Bitmap) error {
	k, now := &m.keeps, m.cfg.Sched.Now()
	k.mu.Lock()
	defer k.mu.Unlock()
	k.expire(now)
	delete(k.byBackup, backup)
	switch {
	case ledgers != nil && ledgers.IsEmpty():
		return nil
	case len(k.byBackup) >= maxKeeps:
		return fmt.Errorf("%d backups are running already", maxKeeps)
	case k.byBackup == nil:
		k.byBackup = map[uint64]keep{}
	}
	k.byBackup[backup] = keep{ledgers, now.Add(KeepFor)}
	return nil
}

func (k *keeps) expire(now time.Time) {
	maps.DeleteFunc(k.byBackup, func(_ uint64, kept keep) bool { return now.After(kept.until) })
}

// spared returns the deleted ledgers that the local store keeps for backups, or reports that it keeps all of them.
// Serving clients matters more than a backup. So the store keeps none while it is low on disk, or while it needs a
// collection to learn which ledgers its damage has touched.
func (m *Manager) spared(index *ledgerIndex, now time.Time) (dead *roaring64.Bitmap, all bool) {
	k, dead := &m.keeps, roaring64.New()
	k.mu.Lock()
	k.expire(now)
	for _, kept := range k.byBackup {
		if all = all || kept.ledgers == nil; !all {
			dead.Or(kept.ledgers)
		}
	}
	k.mu.Unlock()
	if !all && dead.IsEmpty() {
		return dead, false
	}
	if m.doubtsAnyLedger() || m.cfg.Local.Health().LowDisk {
		return roaring64.New(), false
	}
	dead.AndNot(index.inUse())
	return dead, all
}

// ReadForBackup returns the first entries of the range of indexes [from, to), all of which the ledger must have
// confirmed. It needs no open log, fills no cache and gives way to publishes. If the ledger has left its log and
// the stores no longer have it, the error is [ErrChanged].
func (m *Manager) ReadForBackup(
	ctx context.Context, ref metadata.LogRef, ledger metadata.Ledger, from, to int64,
) ([]store.Stored, error) {
	if now := m.listing(ref, ledger.ID, from); now != nil {
		ledger = *now // Repair may have moved it.
	} else {
		// Stores may rightly lack a ledger that has left its log. A fetch reports no damage for one that is suspect.
		ledger.Suspect = true
	}
	s := m.cfg.Sched
	run, err := sched.Await(ctx, s, func(done func([]store.Stored, error)) {
		req := store.Request{By: store.ByIndex, Index: from, Limit: to, MaxBytes: maxBlockBytes}
		m.fetch(ref, ledger, req, func(entries []store.Stored) []store.Stored { return runFrom(entries, from) }, done)
	})
	if err != nil {
		// The stores may have heard of a trim before this node has. If metadata can't catch up to tell, the error is
		// not wrapped, so that the caller doesn't take it for a loss.
		if syncErr := sched.AwaitError(ctx, s, m.cfg.Metadata.Sync); syncErr != nil {
			return nil, errors.New(err.Error() + "; " + syncErr.Error())
		} else if m.listing(ref, ledger.ID, from) == nil {
			err = fmt.Errorf("%w: ledger %d of %s is gone", ErrChanged, ledger.ID, ref)
		}
		return nil, err
	}
	if now := s.Now(); m.catchUp.publishing(now) {
		var cost int64
		for _, stored := range run {
			cost += copyCost(stored.Entry)
		}
		_, paid := m.catchUp.reserve(now, cost, m.cfg.CatchUpRate)
		err = sched.Sleep(ctx, s, paid.Sub(now))
	}
	return run, err
}

// listing returns a ledger as metadata has it now, or nil if its log no longer has the entry at that index.
func (m *Manager) listing(ref metadata.LogRef, id uint64, index int64) *metadata.Ledger {
	ledger := m.ledgerOf(ref, id)
	if ledger == nil || ledger.Sealed && index >= ledger.Entries || keptIndex(ledger, index) != index {
		return nil
	}
	return ledger
}
