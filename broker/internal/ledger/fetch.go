package ledger

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weir/weir/broker/internal/sched"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/metadata"
)

// hedgeAfter is how long a read waits for a store before it asks another as well.
const hedgeAfter = 150 * time.Millisecond

// fetch reads from a ledger's stores until it has what it looks for. It starts with the fewest
// stores that hold every entry between them, and asks one more whenever one fails or is slow.
type fetch struct {
	m      *Manager
	ref    metadata.LogRef
	ledger metadata.Ledger
	layout
	req store.Request
	// pick returns what is wanted out of the entries so far, or nil.
	pick func([]store.Stored) []store.Stored
	done func([]store.Stored, error)

	mu       sync.Mutex
	unasked  []int
	waiting  int
	entries  []store.Stored // in index order
	answers  []store.Response
	answered slotSet
	hedge    sched.Timer
	finished bool
}

// fetch starts a fetch. It reads only below the ledger's count of entries, which must be above 0.
func (m *Manager) fetch(ref metadata.LogRef, ledger metadata.Ledger, req store.Request,
	pick func([]store.Stored) []store.Stored, done func([]store.Stored, error),
) {
	req.Op, req.Ledger, req.Limit = store.OpRead, ledger.ID, cmp.Or(req.Limit, ledger.Entries)
	f := &fetch{m: m, ref: ref, ledger: ledger, layout: m.tracker.layoutOf(&ledger), req: req, pick: pick, done: done}
	f.unasked, f.answers = m.tracker.readOrder(f.layout, ledger.ID), make([]store.Response, len(ledger.Stores))
	f.mu.Lock()
	defer f.mu.Unlock()
	for asked := slotSet(0); !f.covers(asked, 1); f.askNext() {
		asked |= 1 << f.unasked[0]
	}
}

// fetchIndex reads consecutive entries, starting at an index.
func (m *Manager) fetchIndex(ref metadata.LogRef, ledger metadata.Ledger, from, to int64,
	done func([]store.Stored, error),
) {
	req := store.Request{By: store.ByIndex, Index: from, Limit: to, MaxBytes: m.cfg.BlockBytes}
	m.fetch(ref, ledger, req, func(entries []store.Stored) []store.Stored { return runFrom(entries, from) }, done)
}

func (f *fetch) askNext() {
	slot, req := f.unasked[0], f.req
	f.unasked = f.unasked[1:]
	if req.By == store.ByIndex {
		req.Index = f.nextAt(slot, req.Index)
	}
	f.waiting++
	f.m.call(f.stores[slot], req, func(r store.Response) {
		f.step(func() bool {
			f.waiting--
			f.answers[slot], f.answered = r, f.answered|1<<slot
			f.entries = merge(f.entries, r.Entries)
			return false
		})
	})
	if f.hedge != nil {
		f.hedge.Stop()
	}
	if len(f.stores) > 1 {
		f.hedge = f.m.cfg.Sched.AfterFunc(hedgeAfter, func() { f.step(func() bool { return true }) })
	}
}

// step handles one event, which is an answer or the hedge timer, and then finishes or asks another store. The
// event runs under the lock, and reports whether the stores asked so far are overdue.
func (f *fetch) step(event func() (overdue bool)) {
	f.mu.Lock()
	if f.finished {
		f.mu.Unlock()
		return
	}
	overdue := event()
	picked := f.pick(f.entries)
	switch {
	case picked != nil:
		// In a striped ledger each store has only some of the entries, so one answer gives only a short run.
		// Wait until the answers cover every write set, unless they are overdue.
		f.finished = overdue || f.waiting == 0 || f.covers(f.answered, 1)
	case len(f.unasked) == 0:
		f.finished = f.waiting == 0
	case overdue || f.waiting == 0 || f.covers(f.answered, 1):
		f.askNext()
	}
	finished := f.finished
	f.mu.Unlock()
	if !finished {
		return
	}
	if f.hedge != nil {
		f.hedge.Stop()
	}
	if f.sawDamage(picked) {
		f.m.sweeper.suspect(f.ledger.ID)
	}
	if picked == nil {
		f.fail()
		return
	}
	f.done(picked, nil)
}

// fail ends a fetch that found nothing. While the log is being rewritten, the stores may have learnt of the commit
// before this node, and have deleted the ledger. So metadata must catch up before that counts as a loss.
func (f *fetch) fail() {
	meta := f.m.cfg.Metadata
	// This is read before the failure is judged, since the commit may arrive in between and end the rewrite.
	_, _, rewriting := meta.State().RewriteOf(f.ref)
	if err := f.failure(); !rewriting || !errors.Is(err, ErrLost) {
		f.done(nil, err)
		return
	}
	meta.Sync(func(err error) { f.done(nil, cmp.Or(err, f.failure())) })
}

// sawDamage reports whether a store lacks an entry that it should hold according to metadata.
func (f *fetch) sawDamage(picked []store.Stored) bool {
	ledger := &f.ledger
	if ledger.Suspect {
		return false
	}
	if picked == nil && ledger.Sealed && errors.Is(explainAnswers(f.layout, f.answers, f.all()), ErrLost) {
		return true // every store has answered, and none has what was confirmed
	}
	for slot, r := range f.answers {
		if !f.answered.has(slot) || r.Status == store.Failed || r.Status == store.WrongStore {
			continue
		}
		if picked == nil {
			if r.Status == store.Unknown {
				return true
			}
			continue
		}
		index := picked[0].Index
		promised := r.Status == store.Unknown || (ledger.Sealed && index < ledger.Entries-ledger.Unchecked)
		hasEntry := slices.ContainsFunc(r.Entries, func(s store.Stored) bool { return s.Index == index })
		if promised && f.writeSet(index).has(slot) && !hasEntry {
			return true
		}
	}
	return false
}

func (f *fetch) failure() error {
	err := explainAnswers(f.layout, f.answers, f.all())
	// Repair may have moved the ledger, or a trim or a rewrite dropped it. Then another try goes elsewhere.
	now := f.m.ledgerOf(f.ref, f.ledger.ID)
	if now == nil || now.Revision != f.ledger.Revision || now.Sealed != f.ledger.Sealed {
		return fmt.Errorf("ledger %d changed while it was read", f.ledger.ID)
	}
	return fmt.Errorf("read ledger %d of %s: %w", f.ledger.ID, f.ref, err)
}

// explainAnswers explains why the answers of some stores were not enough. It is [ErrLost] if asking
// again can't help.
func explainAnswers(layout layout, answers []store.Response, asked slotSet) error {
	kind := ErrLost
	var causes []string
	for slot, r := range answers {
		if !asked.has(slot) {
			continue
		}
		if r.Status == store.Failed || r.Status == store.Full {
			kind = ErrTooFewStores
		}
		causes = append(causes, refusal(layout.stores[slot], r).Error())
	}
	return fmt.Errorf("%w (%s)", kind, strings.Join(causes, "; "))
}

// merge joins two lists that are in index order, and changes neither.
func merge(a, b []store.Stored) []store.Stored {
	if len(a) == 0 {
		return b
	}
	merged := slices.Concat(a, b)
	slices.SortStableFunc(merged, func(x, y store.Stored) int { return cmp.Compare(x.Index, y.Index) })
	return slices.CompactFunc(merged, func(x, y store.Stored) bool { return x.Index == y.Index })
}

// runFrom returns the consecutive entries that start at an index, or nil.
func runFrom(entries []store.Stored, index int64) []store.Stored {
	return runAt(entries, func(s store.Stored) bool { return s.Index == index })
}

// runAt returns the consecutive entries that start with the first one to pass a test, or nil.
func runAt(entries []store.Stored, test func(store.Stored) bool) []store.Stored {
	start := slices.IndexFunc(entries, test)
	if start < 0 {
		return nil
	}
	end := start + 1
	for end < len(entries) && entries[end].Index == entries[end-1].Index+1 {
		end++
	}
	return entries[start:end]
}
