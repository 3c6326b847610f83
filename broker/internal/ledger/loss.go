package ledger

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/metadata"
)

// Loss is a run of sequences that was given up.
type Loss struct {
	Ledger uint64
	// From and To bound the sequences that are skipped.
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
	err = waitFor(ctx, func(done func(error)) {
		if l := m.loaded(ref); l != nil {
			l.sealIf(func(*writer) bool { return true }, done)
		} else {
			m.sealAbandoned(ref, epoch, done)
		}
	})
	endless := errors.Is(err, ErrLost)
	if err != nil && !endless {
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
	for _, g := range log.Ledgers {
		if !g.Sealed && !endless {
			break
		}
		found, err := m.giveUpLost(ctx, ref, epoch, g)
		if losses = append(losses, found...); err != nil {
			return losses, fmt.Errorf("check ledger %d of %s: %w", g.ID, ref, err)
		}
	}
	return losses, nil
}

func (m *Manager) giveUpLost(ctx context.Context, ref metadata.LogRef, epoch uint64, g metadata.Ledger) ([]Loss, error) {
	held, err := m.survey(ctx, &g)
	if err != nil {
		return nil, err
	}
	c := metadata.AcceptLoss{Log: ref, Epoch: epoch, Ledger: g.ID, Revision: g.Revision}
	if !g.Sealed {
		if len(held) > 0 {
			g.Entries = held[len(held)-1].To
		}
		g.EndSequence = g.FirstSequence + maxSpan
		c.Seal = &metadata.Seal{Ledger: g.ID, Entries: g.Entries, EndSequence: g.EndSequence, LastTime: g.FirstTime}
	}
	entryAt := func(index int64) (entry.Entry, error) {
		run, err := await(ctx, func(done func([]store.Stored, error)) { m.fetchIndex(ref, g, index, index+1, done) })
		if err != nil {
			return nil, err
		}
		return run[0].Entry, nil
	}

	// A gap lies before each run of entries that is left, and after the last.
	var losses []Loss
	gap := metadata.Gap{FromSequence: g.FirstSequence}
	closeGap := func(index, sequence int64, openEnded bool) {
		if gap.ToIndex, gap.ToSequence = index, sequence; gap.FromSequence >= sequence {
			return
		}
		if c.Lost = append(c.Lost, gap); !slices.Contains(g.Lost, gap) {
			losses = append(losses, Loss{Ledger: g.ID, From: gap.FromSequence, To: sequence, Entries: index - gap.FromIndex, OpenEnded: openEnded})
		}
	}
	for _, run := range held {
		first, err := entryAt(run.From)
		if err != nil {
			return nil, err
		}
		last, err := entryAt(run.To - 1)
		if err != nil {
			return nil, err
		}
		closeGap(run.From, first.First(), false)
		gap = metadata.Gap{FromIndex: run.To, FromSequence: last.End()}
		if c.Seal != nil {
			c.Seal.LastTime, c.Seal.EndSequence = last.Time().UnixNano(), max(g.EndSequence, last.End())
			c.Seal.Bytes += (run.To - run.From) * int64(len(first)+len(last)) / 2
		}
	}
	closeGap(g.Entries, g.EndSequence, !g.Sealed)
	if len(losses) == 0 && g.Sealed {
		return nil, nil
	}
	if err := waitFor(ctx, func(done func(error)) { m.cfg.Metadata.Propose(c, done) }); err != nil {
		// A repeat of the command is a conflict, so the state says whether it was applied.
		log, _, _ := m.cfg.Metadata.State().Log(ref)
		if now := log.Ledger(g.ID); now == nil || !now.Sealed || !slices.Equal(now.Lost, c.Lost) {
			return nil, err
		}
	}
	for _, loss := range losses {
		m.cfg.Log.Warn("accepted a loss", logField(ref), zap.Any("loss", loss))
	}
	return losses, nil
}

// survey returns the indexes of a ledger that any store holds intact, less those given up before.
func (m *Manager) survey(ctx context.Context, g *metadata.Ledger) ([]store.Range, error) {
	y := m.roster.layoutOf(g)
	ask := func(req store.Request) ([]store.Response, error) {
		answers, err := await(ctx, func(done func([]store.Response, error)) {
			m.callEach(y.stores, req, func(answers []store.Response) { done(answers, nil) })
		})
		for slot, r := range answers {
			if r.Status == store.Failed || r.Status == store.Full {
				return nil, fmt.Errorf("%w; bring the node back, or remove it from the cluster", refusal(y.stores[slot], r))
			}
		}
		return answers, err
	}
	var requests []store.Request
	if g.Sealed {
		page, _ := m.pageOf(g)
		for from := int64(0); from < g.Entries; from += page {
			requests = append(requests, store.Request{Op: store.OpList, Ledger: g.ID, Index: from, Limit: min(from+page, g.Entries)})
		}
	} else {
		requests = []store.Request{{Op: store.OpFence, Ledger: g.ID}, {Op: store.OpList, Ledger: g.ID}}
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
		for next = keptIndex(g, max(next, r.From)); next < r.To; next = keptIndex(g, next+1) {
			if n := len(held); n > 0 && held[n-1].To == next {
				held[n-1].To++
			} else {
				held = append(held, store.Range{From: next, To: next + 1})
			}
		}
	}
	return held, nil
}
