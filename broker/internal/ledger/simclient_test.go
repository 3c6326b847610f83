package ledger_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sort"
	"time"

	"github.com/weir/weir/broker/internal/budget"
	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/broker/internal/simulation/world"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/metadata"
)

// This file has the simulation's workload, and its checks of safety.

// history is all that any client has been told of one log.
type history struct {
	world *world.World
	ref   metadata.LogRef
	// known holds the entries that were confirmed or read, in order.
	known   []entry.Entry
	written map[uint64]entry.Entry
	trims   bool
	trimmed int64
	// skips are the sequences that takeovers skipped after a torn end, in order.
	skips []store.Range
	// removed has the first sequences of the entries that a rewrite may drop, and shrunk of those that it may replace.
	removed, shrunk map[int64]bool
	// verified is set once a client has confirmed an entry and read the whole log after the healing.
	verified bool
}

func (h *history) end() int64 {
	if len(h.known) == 0 {
		return 0
	}
	return h.known[len(h.known)-1].End()
}

// from returns the known entries that end after a sequence.
func (h *history) from(sequence int64) []entry.Entry {
	return h.known[sort.Search(len(h.known), func(i int) bool { return h.known[i].End() > sequence }):]
}

func (h *history) noteSkip(c metadata.CommitTakeover) {
	if c.SkipTo == 0 {
		return
	}
	if h.ref.Kind == metadata.StateLog {
		h.world.Failf("%s skips sequences", h.ref)
	}
	end := c.Seal.EndSequence
	if c.Recovered != nil {
		end = c.Recovered.Seal.EndSequence
	}
	h.world.Reached["skip"]++
	h.skips = append(h.skips, store.Range{From: end, To: c.SkipTo})
}

// kept returns the first sequence from the one given that was not trimmed, skipped or removed.
func (h *history) kept(sequence int64) int64 {
	for {
		next := h.passRemoved(h.passSkips(max(sequence, h.trimmed)))
		if next == sequence {
			return sequence
		}
		sequence = next
	}
}

func (h *history) passSkips(sequence int64) int64 {
	for _, skip := range h.skips {
		if skip.From <= sequence && sequence < skip.To {
			sequence = skip.To
		}
	}
	return sequence
}

// observe checks that an entry was written, that its sequences name nothing else, and that time doesn't fall.
func (h *history) observe(e entry.Entry) {
	w, e := h.world, h.original(e)
	if e.Verify() != nil || !bytes.Equal(h.written[binary.LittleEndian.Uint64(e.Body())], e) {
		w.Failf("%s has an entry at %d that was never appended", h.ref, e.First())
	}
	rest := h.from(e.First())
	i := len(h.known) - len(rest)
	if len(rest) > 0 && rest[0].First() < e.End() {
		if !bytes.Equal(rest[0], e) {
			w.Failf("%s has two entries at sequence %d", h.ref, e.First())
		}
		return
	}
	if (i > 0 && h.known[i-1].Time().After(e.Time())) || (len(rest) > 0 && rest[0].Time().Before(e.Time())) {
		w.Failf("time falls at sequence %d of %s", e.First(), h.ref)
	}
	h.known = slices.Insert(h.known, i, e)
	h.checkMetadata()
}

func (h *history) checkMetadata() {
	for _, skip := range h.skips {
		if rest := h.from(skip.From); len(rest) > 0 && rest[0].First() < skip.To {
			h.world.Failf("%s skips from %d, but %d was confirmed", h.ref, skip.From, rest[0].First())
		}
	}
	log, _, err := h.world.Truth.Log(h.ref)
	switch {
	case err != nil:
		h.world.Failf("%v", err)
	case log.Open() == nil && log.Next < h.end():
		h.world.Failf("%s is sealed at %d, but %d was confirmed", h.ref, log.Next, h.end())
	case ledger.FirstOf(log) > h.trimmed:
		h.world.Failf("%s starts at %d, but was trimmed to %d", h.ref, ledger.FirstOf(log), h.trimmed)
	}
}

// client uses one log on one node whenever that node believes that it is the owner.
type client struct {
	*world.Process
	*history
	log      *ledger.Log
	follower *ledger.Follower
	// busy is set while it opens, closes or verifies.
	busy      bool
	rewriting bool
}

func (c *client) share() *budget.Share {
	if c.ref.Kind == metadata.StateLog {
		return c.Memory.State
	}
	return c.Memory.Publishes
}

func (c *client) act() {
	w := c.world
	pause := 25 * time.Millisecond
	if c.log == nil || w.Healed {
		pause *= 3
	}
	c.Sched.AfterFunc(w.UpTo(pause), c.act)
	switch dice := w.Random.IntN(100); {
	case c.busy || c.Quiet:
	case c.log == nil:
		c.open()
	case w.Healed:
		c.verify()
	case dice < 55:
		for range world.Pick(w, 1, 1, 2, 5) {
			c.Append(func() {})
		}
	case dice < 80:
		first, end := c.log.Bounds()
		c.read(world.Pick(w, first+w.Random.Int64N(end-first+1), c.follower.Position()), func([]entry.Entry) {})
	case dice < 88:
		c.findTime()
	case dice < 94 && c.trims:
		_, end := c.log.Bounds()
		below := world.Pick(w, end, w.Random.Int64N(end+1))
		c.trimmed = max(c.trimmed, below)
		ledger.StartTrim(c.log, below, func(error) {})
	case dice == 98:
		c.busy = true
		ledger.StartClose(c.log, func(error) { c.busy, c.log = false, nil })
	case dice == 99:
		c.log.Abandon()
		c.log = nil
	}
}

// check fails the run on an error that the faults can't excuse.
func (c *client) check(err error) {
	if errors.Is(err, ledger.ErrLost) {
		// A replica that is behind may send a read to stores that were replaced, or that have collected the ledger.
		mine, _, _ := c.State().Log(c.ref)
		truth, _, _ := c.world.Truth.Log(c.ref)
		if fmt.Sprint(mine) == fmt.Sprint(truth) {
			c.world.Failf("%s: %v", c.Name, err)
		}
	}
}

func (c *client) open() {
	bundle, _ := c.State().BundleOf(c.ref.Topic)
	if bundle.Owner != c.Name {
		return
	}
	c.busy = true
	ledger.SealAbandoned(c.Ledgers, c.ref, bundle.Epoch, func(err error) {
		c.busy = false
		c.check(err)
		var log *ledger.Log
		options := ledger.Options{Share: c.share(), Reserve: c.ref.Kind == metadata.StateLog, OnFail: func(error) {
			if c.log == log {
				c.log, c.busy = nil, false
			}
		}}
		log, err = ledger.Attach(c.Ledgers, c.ref, bundle.Epoch, options)
		if err != nil {
			return
		}
		c.log, c.follower = log, log.Follow()
		_, end := log.Bounds()
		c.world.Notef("%s opens %s at %d", c.Name, c.ref, end)
		if _, epoch, _ := c.world.Truth.Log(c.ref); epoch == bundle.Epoch && end < c.end() {
			c.world.Failf("%s opened at %d, but %d was confirmed", c.ref, end, c.end())
		}
		if c.world.Chance(0.7) {
			c.follower.MoveTo(end)
		}
	})
}

// Ready implements world.Writer.
func (c *client) Ready() bool { return c.log != nil && !c.busy }

// Append implements world.Writer.
func (c *client) Append(confirmed func()) bool {
	w, log := c.world, c.log
	e := entry.Alloc(8 + w.Random.IntN(world.Pick(w, 8, 100, 100, 1500)))
	if log.Writable() != nil || !c.share().TryAcquire(int64(len(e))) {
		return false
	}
	id := uint64(len(c.written))
	binary.LittleEndian.PutUint64(e.Body(), id)
	e.SetCount(world.Pick(w, 1, 1, 2, 50))
	c.written[id] = e
	log.Append(e, func(err error) {
		if err != nil {
			return
		}
		w.Notef("%s confirms %d of %s", c.Name, e.First(), c.ref)
		w.Reached["confirmed"]++
		if _, epoch, _ := w.Truth.Log(c.ref); epoch != log.Epoch() {
			w.Reached["confirmed by a deposed owner"]++
		}
		c.observe(e)
		confirmed()
	})
	return true
}

// read checks one read, and passes on its entries, or nil after an error.
func (c *client) read(from int64, done func([]entry.Entry)) {
	w, log, follower := c.world, c.log, c.follower
	_, end := log.Bounds()
	maxEntries, maxBytes := world.Pick(w, 1, 3, 100), world.Pick(w, 1, 300, 1<<20)
	log.StartRead(from, maxEntries, maxBytes, func(entries []entry.Entry, err error) {
		c.check(err)
		if err != nil {
			done(nil)
			return
		}
		if len(entries) == 0 && c.kept(from) < end {
			w.Failf("a read of %s at %d gave nothing, though it ends at %d", c.ref, from, end)
		}
		for i, e := range entries {
			_, end := log.Bounds()
			follows := e.End() > from && e.First() <= c.kept(from)
			if i > 0 {
				after := entries[i-1].End()
				follows = e.First() == after || c.removed != nil && e.First() > after && e.First() <= c.kept(after)
			}
			if !follows || e.End() > end {
				w.Failf("a read of %s at %d gave [%d, %d) in place %d; it ends at %d",
					c.ref, from, e.First(), e.End(), i, end)
			}
			c.observe(e)
			follower.MoveTo(e.End())
		}
		done(entries)
	})
}

func (c *client) findTime() {
	w := c.world
	if len(c.known) == 0 {
		return
	}
	t := world.Pick(w, c.known...).Time().Add(world.Pick(w, -1, 0, time.Duration(1)))
	_, end := c.log.Bounds()
	ledger.StartFindTime(c.log, t.UnixNano(), func(found int64, err error) {
		c.check(err)
		if err != nil {
			return
		}
		for _, e := range c.from(c.trimmed) {
			early := e.Time().Before(t)
			missed := e.First() < found && !early && !c.removed[e.First()]
			if missed || (e.First() >= found && e.First() < end && early) {
				w.Failf("a search of %s by time gave %d, on the wrong side of %d", c.ref, found, e.First())
			}
		}
	})
}

// verify shows progress by a new entry, and then reads all of the log from the stores.
func (c *client) verify() {
	log := c.log
	var readFrom func(int64)
	readFrom = func(from int64) {
		if c.log != log {
			return
		}
		if from >= c.end() {
			c.verified, c.busy = true, false
			c.follower.Close()
			return
		}
		log.ForgetCachedBlocks()
		c.read(from, func(entries []entry.Entry) {
			if c.log != log {
				return
			}
			c.busy = len(entries) > 0
			if c.busy {
				c.Sched.Go(func() { readFrom(entries[len(entries)-1].End()) })
			}
		})
	}
	c.follower.Close()
	if !c.verified {
		c.busy = c.Append(func() { readFrom(0) })
	}
}
