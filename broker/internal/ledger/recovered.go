package ledger

import (
	"context"
	"fmt"

	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/metadata"
)

// recovering reports whether a log's open ledger dates from before a recovery of the cluster.
func (m *Manager) recovering(ref metadata.LogRef) bool {
	log, _, _ := m.cfg.Metadata.State().Log(ref)
	return log.Skip > 0
}

// sealRecovered takes the place of a takeover after a recovery. The stores may be copies made at
// different times, so a denial proves nothing. It asks every store, and keeps all that any of them
// holds. It fails with [ErrLost] if a store is not in the cluster, or entries are known to be missing.
func (m *Manager) sealRecovered(ref metadata.LogRef, epoch uint64, ledger metadata.Ledger, done func(error)) {
	go func() { // Each step has a timeout. The simulation has no recovery, so they may wait.
		err := m.sealOutcome(ref, epoch, ledger.ID, m.sealAtLastCopy(context.Background(), ref, epoch, ledger))
		if err != nil {
			err = fmt.Errorf("end ledger %d of %s after a recovery: %w", ledger.ID, ref, asFenced(err))
		}
		done(err)
	}()
}

func (m *Manager) sealAtLastCopy(ctx context.Context, ref metadata.LogRef, epoch uint64, ledger metadata.Ledger) error {
	layout := m.tracker.layoutOf(&ledger)
	answers, err := m.askEach(ctx, layout.stores, store.Request{Op: store.OpFence, Ledger: ledger.ID})
	if err != nil {
		return err
	}
	var refused slotSet
	for slot, r := range answers {
		if r.Status != store.OK {
			refused |= 1 << slot
		}
		ledger.Entries = max(ledger.Entries, r.Confirmed)
	}
	if refused != 0 {
		return explainAnswers(layout, answers, refused)
	}
	held, err := m.listHeld(ctx, &ledger)
	if err != nil {
		return err
	}
	found := int64(0)
	for _, run := range held {
		found, ledger.Entries = found+run.To-run.From, max(ledger.Entries, run.To)
	}
	if found < ledger.Entries {
		return fmt.Errorf("%w: at least %d of its entries have no copy", ErrLost, ledger.Entries-found)
	}

	seal := sealAt(&ledger, ledger.FirstSequence)
	if ledger.Entries > 0 {
		last, err := m.entryAt(ctx, ref, ledger, ledger.Entries-1)
		if err != nil {
			return err
		}
		seal.EndSequence, seal.LastTime = last.End(), last.Time().UnixNano()
		seal.Bytes = ledger.Entries * meanEntrySize(answers)
	}
	if m.cfg.Metadata.State().IsMirror(ref) {
		return m.sealMirror(ctx, ref, epoch, *seal)
	}
	// Skip one sequence. Metadata adds the recovery's gap to this one, and would drop a ledger that took no
	// sequence, and the gap with it.
	end := seal.EndSequence
	gaps := []metadata.Gap{{FromIndex: ledger.Entries, ToIndex: ledger.Entries, FromSequence: end, ToSequence: end + 1}}
	seal.EndSequence++
	c := metadata.AcceptLoss{Log: ref, Epoch: epoch, Ledger: ledger.ID, Revision: ledger.Revision,
		Seal: seal, Lost: gaps}
	return m.proposeAndWait(ctx, c)
}

// meanEntrySize estimates the size of a ledger's entries from the answers to a fence.
func meanEntrySize(answers []store.Response) int64 {
	var entries, bytes int64
	for _, r := range answers {
		entries, bytes = entries+r.HeldEntries, bytes+r.HeldBytes
	}
	return bytes / max(entries, 1)
}
