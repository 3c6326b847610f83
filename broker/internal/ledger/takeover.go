package ledger

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/metadata"
)

// lateCopyTimeout is how long a takeover at cluster version 1 still listens for a copy once it has its denials.
// A store in format 1 can't say "torn", so after damage to its very last write it denies an entry that it acknowledged.
const lateCopyTimeout = 100 * time.Millisecond

// takeover is one attempt to end a ledger whose writer may still be running. The rule is that every entry which
// that writer has confirmed, or ever will, stays in the log. An entry that it never confirmed may stay or go.
//
// The steps run one after another: fence, then read until the end is found, with reserve and copy for the entries
// that it finds, and then commit. Any failure ends the attempt, and the next one starts afresh. That is safe
// because a fence is never undone, and readers see nothing of an attempt before its commit.
type takeover struct {
	m     *Manager
	ref   metadata.LogRef
	epoch uint64
	old   metadata.Ledger
	layout

	// seal ends the old ledger at the highest confirmed count heard.
	seal metadata.Seal
	// next is the index to read next.
	next int64
	// recovered is the pending ledger that takes the entries after the seal, and target its stores.
	recovered *metadata.Recovered
	target    layout
	// torn is set if no store has the next entry, but too few deny it to prove that it was never confirmed.
	torn bool

	mu sync.Mutex
	// heard are the stores that have answered the fence, in time or not.
	heard slotSet
}

// verdict is a decision about the answers to a poll. The zero value means that more answers are needed.
type verdict struct {
	// step is what the takeover does next.
	step func()
	// provisional says that the answer of another store may yet replace this verdict.
	provisional bool
}

// poll sends a request to each store in asked, and passes the answers to decide as they arrive. It calls decide
// with t.mu held, so decide can tally answers without a lock of its own. The poll ends in one of three ways:
//
//  1. decide gives a final verdict. Its step runs at once, without the remaining answers. A verdict rests on
//     a copy or on a quorum, which later answers can't disprove. Waiting for them would let one dead store
//     hold up every takeover, just when a node has died.
//  2. decide gives a provisional verdict. The poll goes on until every store that is up has answered, or for
//     lateCopyTimeout, and then runs the step of the latest verdict. Only denials at cluster version 1 are
//     provisional: there a store can deny an entry that it acknowledged, and a copy must win over the denials.
//  3. Every store has answered or timed out, and there is no verdict. The attempt fails. It must not guess,
//     since a store that is silent may hold the only remaining copy of a confirmed entry.
//
// Answers and timers race to end the poll, and only the first may do so; the variable decided sees to that.
// Otherwise two steps would run at once, and could copy an entry twice or commit while a copy is under way.
// For the same reason late answers never reach decide, which changes fields that the next step uses. They only
// add the store to t.heard, so that the new ledger can be placed on it.
func (t *takeover) poll(what string, asked slotSet, request func(slot int) store.Request,
	decide func(slot int, r store.Response) verdict,
) {
	answers, waiting, up := make([]store.Response, len(t.stores)), asked, t.m.tracker.up(t.layout)
	var current verdict
	decided := false
	unlockAndProceed := func(ready bool) {
		step, proceed := current.step, ready && !decided
		decided = decided || ready
		t.mu.Unlock()
		if proceed && step != nil {
			step()
		} else if proceed {
			t.finish(fmt.Errorf("%s: %w", what, explainAnswers(t.layout, answers, asked)))
		}
	}
	t.mu.Lock() // no answer may start the next step while requests are still being made
	defer t.mu.Unlock()
	for slot, s := range t.stores {
		if !asked.has(slot) {
			continue
		}
		t.m.call(s, request(slot), func(r store.Response) {
			t.mu.Lock()
			if r.Status != store.Failed {
				t.heard |= 1 << slot
			}
			if decided {
				t.mu.Unlock()
				return
			}
			answers[slot], waiting = r, waiting&^(1<<slot)
			if v := decide(slot, r); v.step != nil {
				current = v
				if v.provisional && waiting&up != 0 {
					t.m.cfg.Sched.AfterFunc(lateCopyTimeout, func() {
						t.mu.Lock()
						unlockAndProceed(true)
					})
				}
			}
			unlockAndProceed(waiting == 0 || (current.step != nil && (!current.provisional || waiting&up == 0)))
		})
	}
}

// fence stops the old writer. Once Qw-Qa+1 stores of every write set are fenced, at most Qa-1 stores of any write
// set still take its adds, so an entry that none of the fenced stores holds can never be confirmed.
//
// The answers also carry the confirmed counts that the writer sent with its adds. All entries below the highest
// count are on Qa stores, so the old ledger is sealed there and only later entries need a new copy.
func (t *takeover) fence() {
	t.layout = t.m.tracker.layoutOf(&t.old)
	t.seal = metadata.Seal{Ledger: t.old.ID, EndSequence: t.old.FirstSequence}
	var fenced slotSet
	var heldEntries, heldBytes int64
	request := func(int) store.Request { return store.Request{Op: store.OpFence, Ledger: t.old.ID} }
	t.poll("fence it", t.all(), request, func(slot int, r store.Response) verdict {
		if r.Status != store.OK {
			return verdict{}
		}
		t.seal.Entries = max(t.seal.Entries, r.Confirmed)
		heldEntries, heldBytes = heldEntries+r.HeldEntries, heldBytes+r.HeldBytes
		fenced |= 1 << slot
		if !t.covers(fenced, t.blockingQuorum()) {
			return verdict{}
		}
		t.seal.Bytes = int64(float64(heldBytes) / float64(max(heldEntries, 1)) * float64(t.seal.Entries))
		if t.ackQuorum < t.writeQuorum {
			t.seal.Unchecked = t.seal.Entries
		}
		// The last confirmed entry is read too, for the sequence and the time at which the ledger ends.
		t.next = max(t.seal.Entries-1, 0)
		return verdict{step: t.read}
	})
}

// read searches for the next entries. One copy shows that an entry may have been confirmed, so it is kept.
// Qw-Qa+1 denials show that it never was, since any Qa stores of its write set include one of those that deny it.
//
// The denials also show that it never will be, but only because each read fences too. The stores that deny need
// not be those that answered the fence. Without a fence of its own, such a store could deny the entry, then take
// it from the old writer, and so complete a quorum for an entry past the end of the log.
//
// A store that answers "torn" most likely never acknowledged the entry, but may have. So its answer
// counts only once every other store of the write set has answered too, and none has a copy.
func (t *takeover) read() {
	var found []store.Stored
	var denied, torn, answered slotSet
	set := t.writeSet(t.next)
	request := func(slot int) store.Request {
		return store.Request{Op: store.OpRead, Ledger: t.old.ID, Index: t.nextAt(slot, t.next),
			Fence: true, MaxBytes: t.m.cfg.BlockBytes / 2}
	}
	asked := set
	if t.next != max(t.seal.Entries-1, 0) {
		asked = t.all() // a long tail is read from all stripes at once
	}
	t.poll(fmt.Sprintf("find entry %d", t.next), asked, request, func(slot int, r store.Response) verdict {
		found = merge(found, r.Entries)
		if run := runFrom(found, t.next); run != nil {
			return verdict{step: func() { t.addFound(run) }}
		}
		if !set.has(slot) || t.next < t.seal.Entries {
			return verdict{}
		}
		switch r.Status {
		case store.Absent:
			denied, answered = denied|1<<slot, answered|1<<slot
		case store.Torn:
			torn, answered = torn|1<<slot, answered|1<<slot
		case store.Unknown, store.WrongStore: // It has no copy, and waiting won't give it one.
			answered |= 1 << slot
		default:
		}
		switch {
		case denied.count() >= t.blockingQuorum():
			return verdict{step: t.commit, provisional: t.m.storeFormat() == store.Format1}
		case answered == set && (denied|torn).count() >= t.blockingQuorum():
			t.torn = true
			return verdict{step: t.commit}
		}
		return verdict{}
	})
}

// addFound handles the entries that a read found. Those past the seal are copied to the pending ledger.
func (t *takeover) addFound(run []store.Stored) {
	t.next = run[len(run)-1].Index + 1
	if last := run[0]; last.Index < t.seal.Entries {
		t.seal.EndSequence, t.seal.LastTime = last.Entry.End(), last.Entry.Time().UnixNano()
		run = run[1:]
	}
	switch {
	case len(run) == 0:
		t.read()
	case t.recovered == nil:
		t.reserve(run)
	default:
		t.copy(run)
	}
}

// reserve lists a new ledger as pending, so that no store collects it while it is filled.
func (t *takeover) reserve(run []store.Stored) {
	c := metadata.ReserveLedger{Log: t.ref, Epoch: t.epoch, Open: t.old.ID, Token: t.m.token()}
	t.m.cfg.Metadata.Propose(c, func(err error) {
		log, _, _ := t.m.cfg.Metadata.State().Log(t.ref)
		if err == nil && (log.Token != c.Token || log.Pending == 0) {
			err = errors.New("another takeover has reserved a ledger")
		}
		if err == nil {
			t.target, err = t.m.tracker.place(t.ref.Topic, true, t.silent())
		}
		if err != nil {
			t.finish(err)
			return
		}
		opening := t.target.opening(run[0].Entry.Time().UnixNano())
		opening.Copied = t.old.Copied
		t.recovered = &metadata.Recovered{Opening: opening, Seal: metadata.Seal{Ledger: log.Pending}}
		t.copy(run)
	})
}

// silent returns the old ledger's stores that have yet to answer.
func (t *takeover) silent() (stores []*member) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for slot, s := range t.stores {
		if !t.heard.has(slot) {
			stores = append(stores, s)
		}
	}
	return stores
}

// copy writes entries to the pending ledger, each to a quorum.
func (t *takeover) copy(run []store.Stored) {
	layout, seal := t.target, &t.recovered.Seal
	base := seal.Entries
	for _, s := range run {
		seal.Entries, seal.Bytes = seal.Entries+1, seal.Bytes+int64(len(s.Entry))
		seal.EndSequence, seal.LastTime = s.Entry.End(), s.Entry.Time().UnixNano()
	}
	if layout.ackQuorum < layout.writeQuorum {
		seal.Unchecked = seal.Entries
	}
	acks, failures := make([]int, len(run)), make([]int, len(run))
	missing, decided := len(run), false
	t.mu.Lock()
	defer t.mu.Unlock()
	for i, stored := range run {
		index := base + int64(i)
		req := store.Request{Op: store.OpAdd, Ledger: seal.Ledger, Index: index, Entry: stored.Entry, Reserve: true}
		for slot, s := range layout.stores {
			if !layout.writeSet(index).has(slot) {
				continue
			}
			t.m.call(s, req, func(r store.Response) {
				if r.Status != store.OK && r.Status != store.Fenced {
					t.m.tracker.writeFailed(s, refusal(s, r))
				}
				t.mu.Lock()
				if r.Status != store.OK {
					failures[i]++
				} else {
					acks[i]++
					if acks[i] == layout.ackQuorum {
						missing--
					}
				}
				failed := failures[i] >= layout.blockingQuorum()
				deciding := !decided && (failed || missing == 0)
				decided = decided || deciding
				t.mu.Unlock()
				if deciding && failed {
					t.finish(fmt.Errorf("write ledger %d: %w", req.Ledger, refusal(s, r)))
				} else if deciding {
					t.read()
				}
			})
		}
	}
}

// commit ends the old ledger. After a torn end a message log skips every sequence that the ledger
// could have used, since a client may have been given one of them. A state log doesn't: nobody sees its
// sequences, and a gap in it would mean a loss that an operator has to look at. Nor does a mirror,
// whose sequences will name the same messages again.
func (t *takeover) commit() {
	c := metadata.CommitTakeover{Log: t.ref, Epoch: t.epoch, Seal: t.seal, Recovered: t.recovered}
	if t.torn && t.ref.Kind == metadata.MessageLog && !t.m.cfg.Metadata.State().IsMirror(t.ref) {
		c.SkipTo = t.old.FirstSequence + maxSpan
	}
	t.m.cfg.Metadata.Propose(c, func(err error) {
		// After any error but a rejection, the command may have been applied.
		if _, rejected := errors.AsType[*metadata.Rejection](err); t.torn && !rejected {
			t.reportTorn(c)
		}
		t.finish(err)
	})
}

func (t *takeover) reportTorn(c metadata.CommitTakeover) {
	t.m.counters.tornTakeovers.Add(1)
	end := c.Seal.EndSequence
	if c.Recovered != nil {
		end = c.Recovered.Seal.EndSequence
	}
	log := t.m.cfg.Log.With(logField(t.ref), zap.Uint64("ledger", t.old.ID), zap.Int64("end", end))
	if c.SkipTo == 0 {
		log.Warn("a state log or a mirror ends at a torn write, which is dropped")
		return
	}
	log.Warn("a log ends at a torn write, which is dropped; sequences are skipped so that no id is used twice",
		zap.Int64("next", max(end, c.SkipTo)))
}

func (t *takeover) finish(err error) {
	err = t.m.sealOutcome(t.ref, t.epoch, t.old.ID, err)
	if err == nil {
		t.m.counters.takeovers.Add(1)
	} else {
		err = fmt.Errorf("take over ledger %d of %s: %w", t.old.ID, t.ref, asFenced(err))
		t.m.cfg.Log.Debug("a takeover failed", zap.Error(err))
	}
	ts, key := &t.m.takeovers, takeoverKey{t.old.ID, t.epoch}
	ts.mu.Lock()
	callers := ts.callers[key]
	delete(ts.callers, key)
	ts.running--
	ts.unlockAndStartNext()
	for _, done := range callers {
		done(err)
	}
}
