package ledger

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/sched"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/metadata"
)

// gapsPerCommand keeps a command small. A striped ledger that loses stores has a gap every few entries.
const gapsPerCommand = 20_000

// Loss is a run of sequences that was given up.
type Loss struct {
	Ledger uint64
	// From and To bound the sequences that are skipped. In a rewritten ledger some may have been removed earlier.
	From, To int64
	// Entries is how many entries are known to be gone.
	Entries int64
	// OpenEnded says that the ledger's end is unknown: it may have held any number of these sequences, or none.
	OpenEnded bool
}

// AcceptLoss gives up the entries of a log of which no store has a copy, and returns them. It
// keeps all else, and skips enough sequences that none is used twice. It fails rather than give
// up what a member that doesn't answer might hold. If anything was lost, an open Log of ref dies.
//
// Only the owner of the log's bundle may call it. It reads all of the log.
func (m *Manager) AcceptLoss(ctx context.Context, ref metadata.LogRef, epoch uint64) (losses []Loss, err error) {
	err = sched.AwaitError(ctx, m.cfg.Sched, func(done func(error)) {
		if l := m.loaded(ref); l != nil {
			l.sealIf(func(*writer) bool { return true }, done)
		} else {
			m.sealAbandoned(ref, epoch, done)
		}
	})
	// Even if the open ledger must wait for stores, the losses in the sealed ones can be accepted.
	endUnknown, sealErr := errors.Is(err, ErrLost), err
	if err != nil && !endUnknown && !errors.Is(err, ErrTooFewStores) {
		return nil, err
	}
	log, _, err := m.logAt(ref, epoch)
	if err != nil {
		return nil, err
	}
	defer func() {
		if l := m.loaded(ref); l != nil && len(losses) > 0 {
			l.fail(fmt.Errorf("%w: a loss in %s was accepted", ErrFenced, ref))
		}
	}()
	for _, ledger := range log.Ledgers {
		if !ledger.Sealed && !endUnknown {
			return losses, sealErr
		}
		found, err := m.giveUpLost(ctx, ref, epoch, ledger)
		losses = append(losses, found...)
		if err != nil {
			return losses, fmt.Errorf("check ledger %d of %s: %w", ledger.ID, ref, err)
		}
	}
	return losses, nil
}

// giveUpLost records as lost the entries of one ledger that no store holds. It also seals the ledger if that is open.
func (m *Manager) giveUpLost(ctx context.Context, ref metadata.LogRef, epoch uint64,
	ledger metadata.Ledger,
) ([]Loss, error) {
	held, err := m.listHeld(ctx, &ledger)
	if err != nil {
		return nil, err
	}
	c := metadata.AcceptLoss{Log: ref, Epoch: epoch, Ledger: ledger.ID, Revision: ledger.Revision}
	if !ledger.Sealed {
		if len(held) > 0 {
			ledger.Entries = held[len(held)-1].To
		}
		if ledger.EndSequence = ledger.FirstSequence; !m.cfg.Metadata.State().IsMirror(ref) {
			ledger.EndSequence += maxSpan
		}
		c.Seal = sealAt(&ledger, ledger.EndSequence)
	}

	// A gap lies before each run of entries that is left, and after the last.
	var losses []Loss
	var gaps []metadata.Gap
	gap := metadata.Gap{FromSequence: ledger.FirstSequence}
	closeGap := func(index, sequence int64, openEnded bool) {
		gap.ToIndex, gap.ToSequence = index, sequence
		missing := keptSequence(&ledger, gap.FromSequence) < sequence
		if ledger.Skips() && !openEnded { // Its entries skip sequences, so only an index can be missing.
			missing = keptIndex(&ledger, gap.FromIndex) < index
		}
		if missing {
			gaps = append(gaps, gap)
			losses = append(losses, Loss{Ledger: ledger.ID, From: gap.FromSequence, To: sequence,
				Entries: index - gap.FromIndex, OpenEnded: openEnded})
		}
	}
	for _, run := range held {
		first, err := m.entryAt(ctx, ref, ledger, run.From)
		if err != nil {
			return nil, err
		}
		last, err := m.entryAt(ctx, ref, ledger, run.To-1)
		if err != nil {
			return nil, err
		}
		closeGap(run.From, first.First(), false)
		gap = metadata.Gap{FromIndex: run.To, FromSequence: last.End()}
		if c.Seal != nil {
			c.Seal.LastTime, c.Seal.EndSequence = last.Time().UnixNano(), max(ledger.EndSequence, last.End())
			c.Seal.Bytes += (run.To - run.From) * int64(len(first)+len(last)) / 2
		}
	}
	closeGap(ledger.Entries, ledger.EndSequence, !ledger.Sealed)
	if end := gap.FromSequence; !ledger.Sealed && end >= ledger.EndSequence { // A mirror skips no sequences.
		losses = append(losses, Loss{Ledger: ledger.ID, From: end, To: end, OpenEnded: true})
		if end == ledger.FirstSequence { // The seal drops such a ledger.
			return losses, m.sealMirror(ctx, ref, epoch, *c.Seal)
		}
	}
	for done := 0; done < len(gaps) || c.Seal != nil; done, c.Seal = done+len(c.Lost), nil {
		c.Lost = gaps[done:min(done+gapsPerCommand, len(gaps))]
		if c.Revision, err = m.commitLoss(ctx, c); err != nil {
			return losses[:done], err
		}
	}
	return losses, nil
}

// sealAt returns a seal of a ledger at its count of entries. The caller fills in what it learns from them.
func sealAt(ledger *metadata.Ledger, end int64) *metadata.Seal {
	return &metadata.Seal{Ledger: ledger.ID, Entries: ledger.Entries, EndSequence: end, LastTime: ledger.FirstTime}
}

func (m *Manager) entryAt(ctx context.Context, ref metadata.LogRef, ledger metadata.Ledger,
	index int64,
) (entry.Entry, error) {
	fetch := func(done func([]store.Stored, error)) { m.fetchIndex(ref, ledger, index, index+1, done) }
	run, err := sched.Await(ctx, m.cfg.Sched, fetch)
	if err != nil {
		return nil, err
	}
	return run[0].Entry, nil
}

// askEach is callEach for a caller that waits.
func (m *Manager) askEach(ctx context.Context, stores []*member, req store.Request) ([]store.Response, error) {
	return sched.Await(ctx, m.cfg.Sched, func(done func([]store.Response, error)) {
		m.callEach(stores, req, func(answers []store.Response) { done(answers, nil) })
	})
}

// commitLoss records a loss in metadata, and returns the ledger's new revision.
func (m *Manager) commitLoss(ctx context.Context, c metadata.AcceptLoss) (uint64, error) {
	err := m.proposeAndWait(ctx, c)
	// A command that is applied twice is rejected the second time, so only the state says whether it took effect.
	ledger := m.ledgerOf(c.Log, c.Ledger)
	unrecorded := func(gap metadata.Gap) bool { return keptSequence(ledger, gap.FromSequence) < gap.ToSequence }
	if ledger == nil || !ledger.Sealed || slices.ContainsFunc(c.Lost, unrecorded) {
		return 0, err
	}
	m.cfg.Log.Warn("accepted a loss", logField(c.Log), zap.Uint64("ledger", c.Ledger), zap.Int("gaps", len(c.Lost)),
		zap.Any("first", c.Lost[:min(len(c.Lost), 10)]))
	return ledger.Revision, nil
}

// listHeld returns the indexes of a ledger that any store holds intact, less those given up before.
func (m *Manager) listHeld(ctx context.Context, ledger *metadata.Ledger) ([]store.Range, error) {
	layout := m.tracker.layoutOf(ledger)
	ask := func(req store.Request) ([]store.Response, error) {
		answers, err := m.askEach(ctx, layout.stores, req)
		for slot, r := range answers {
			s := layout.stores[slot]
			switch r.Status {
			case store.Failed:
				return nil, fmt.Errorf("%w; bring the node back, or if it is dead for good, "+
					"first run `weir cluster remove %s --abandon`", refusal(s, r), s.node)
			case store.Full:
				return nil, fmt.Errorf("%w; free some of its disk first", refusal(s, r))
			default:
			}
		}
		return answers, err
	}
	var requests []store.Request
	if ledger.Sealed {
		page, _ := m.pageOf(ledger)
		for from := int64(0); from < ledger.Entries; from += page {
			limit := min(from+page, ledger.Entries)
			requests = append(requests, store.Request{Op: store.OpList, Ledger: ledger.ID, Index: from, Limit: limit})
		}
	} else {
		requests = []store.Request{{Op: store.OpFence, Ledger: ledger.ID}, {Op: store.OpList, Ledger: ledger.ID}}
	}
	var all, held []store.Range
	for _, req := range requests {
		answers, err := ask(req)
		if err != nil {
			return nil, err
		}
		for _, r := range answers {
			all = append(all, r.Held...)
		}
	}
	slices.SortFunc(all, func(a, b store.Range) int { return cmp.Compare(a.From, b.From) })
	next := int64(0)
	for _, r := range all {
		for next = keptIndex(ledger, max(next, r.From)); next < r.To; next = keptIndex(ledger, next+1) {
			if n := len(held); n > 0 && held[n-1].To == next {
				held[n-1].To++
			} else {
				held = append(held, store.Range{From: next, To: next + 1})
			}
		}
	}
	return held, nil
}
