package ledger

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sort"
	"time"

	"github.com/weir/weir/broker/internal/budget"
	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/metadata"
)

// This file is the simulation's workload, and its checks of safety.

// history is all that any client has been told of one log.
type history struct {
	world *world
	ref   metadata.LogRef
	// known holds the entries that were confirmed or read, in order.
	known   []entry.Entry
	written map[uint64]entry.Entry
	trims   bool
	trimmed int64
	// skips are the sequences that takeovers skipped after a torn end, in order.
	skips []store.Range
	// verified is set once a client has confirmed an entry and read the whole log after the healing.
	verified bool
}

func describe(c metadata.Command) string {
	text, _ := json.Marshal(c)
	return fmt.Sprintf("%T%s", c, text)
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
		h.world.failf("%s skips sequences", h.ref)
	}
	end := c.Seal.EndSequence
	if c.Recovered != nil {
		end = c.Recovered.Seal.EndSequence
	}
	h.world.reached["skip"]++
	h.skips = append(h.skips, store.Range{From: end, To: c.SkipTo})
}

// kept returns the first sequence from the one given that was neither trimmed nor skipped.
func (h *history) kept(sequence int64) int64 {
	sequence = max(sequence, h.trimmed)
	for _, skip := range h.skips {
		if skip.From <= sequence && sequence < skip.To {
			sequence = skip.To
		}
	}
	return sequence
}

// observe checks that an entry was written, that its sequences name nothing else, and that time doesn't fall.
func (h *history) observe(e entry.Entry) {
	w := h.world
	if e.Verify() != nil || !bytes.Equal(h.written[binary.LittleEndian.Uint64(e.Body())], e) {
		w.failf("%s has an entry at %d that was never appended", h.ref, e.First())
	}
	rest := h.from(e.First())
	i := len(h.known) - len(rest)
	if len(rest) > 0 && rest[0].First() < e.End() {
		if !bytes.Equal(rest[0], e) {
			w.failf("%s has two entries at sequence %d", h.ref, e.First())
		}
		return
	}
	if (i > 0 && h.known[i-1].Time().After(e.Time())) || (len(rest) > 0 && rest[0].Time().Before(e.Time())) {
		w.failf("time falls at sequence %d of %s", e.First(), h.ref)
	}
	h.known = slices.Insert(h.known, i, e)
	h.checkMetadata()
}

func (h *history) checkMetadata() {
	for _, skip := range h.skips {
		if rest := h.from(skip.From); len(rest) > 0 && rest[0].First() < skip.To {
			h.world.failf("%s skips from %d, but %d was confirmed", h.ref, skip.From, rest[0].First())
		}
	}
	log, _, err := h.world.truth.Log(h.ref)
	switch {
	case err != nil:
		h.world.failf("%v", err)
	case log.Open() == nil && log.Next < h.end():
		h.world.failf("%s is sealed at %d, but %d was confirmed", h.ref, log.Next, h.end())
	case firstOf(log) > h.trimmed:
		h.world.failf("%s starts at %d, but was trimmed to %d", h.ref, firstOf(log), h.trimmed)
	}
}

// client uses one log on one node whenever that node believes that it is the owner.
type client struct {
	*simProcess
	*history
	log      *Log
	follower *Follower
	// busy is set while it opens, closes or verifies.
	busy bool
}

func (c *client) share() *budget.Share {
	if c.ref.Kind == metadata.StateLog {
		return c.memory.State
	}
	return c.memory.Publishes
}

func (c *client) act() {
	w := c.world
	pause := 25 * time.Millisecond
	if c.log == nil || w.healed {
		pause *= 3
	}
	c.sched.AfterFunc(w.upTo(pause), c.act)
	switch dice := w.random.IntN(100); {
	case c.busy || c.quiet:
	case c.log == nil:
		c.open()
	case w.healed:
		c.verify()
	case dice < 55:
		for range pick(w, 1, 1, 2, 5) {
			c.append(func() {})
		}
	case dice < 80:
		first, end := c.log.Bounds()
		c.read(pick(w, first+w.random.Int64N(end-first+1), c.follower.position), func([]entry.Entry) {})
	case dice < 88:
		c.findTime()
	case dice < 94 && c.trims:
		_, end := c.log.Bounds()
		below := pick(w, end, w.random.Int64N(end+1))
		c.trimmed = max(c.trimmed, below)
		c.log.trim(below, func(error) {})
	case dice == 98:
		c.busy = true
		c.log.close(func(error) { c.busy, c.log = false, nil })
	case dice == 99:
		c.log.Abandon()
		c.log = nil
	}
}

// check fails the run on an error that the faults can't excuse.
func (c *client) check(err error) {
	if errors.Is(err, ErrLost) {
		// A replica that is behind may send a read to stores that were replaced, or that have collected the ledger.
		mine, _, _ := c.replica.Log(c.ref)
		truth, _, _ := c.world.truth.Log(c.ref)
		if fmt.Sprint(mine) == fmt.Sprint(truth) {
			c.world.failf("%s: %v", c.name, err)
		}
	}
}

func (c *client) open() {
	bundle, _ := c.replica.BundleOf(c.ref.Topic)
	if bundle.Owner != c.name {
		return
	}
	c.busy = true
	c.manager.sealAbandoned(c.ref, bundle.Epoch, func(err error) {
		c.busy = false
		c.check(err)
		var log *Log
		log, err = c.manager.attach(c.ref, bundle.Epoch, Options{Share: c.share(), Reserve: c.ref.Kind == metadata.StateLog, OnFail: func(error) {
			if c.log == log {
				c.log, c.busy = nil, false
			}
		}})
		if err != nil {
			return
		}
		c.log, c.follower = log, log.Follow()
		_, end := log.Bounds()
		c.world.note("%s opens %s at %d", c.name, c.ref, end)
		if _, epoch, _ := c.world.truth.Log(c.ref); epoch == bundle.Epoch && end < c.end() {
			c.world.failf("%s opened at %d, but %d was confirmed", c.ref, end, c.end())
		}
		if c.world.chance(0.7) {
			c.follower.MoveTo(end)
		}
	})
}

func (c *client) append(confirmed func()) bool {
	w, log := c.world, c.log
	e := entry.Alloc(8 + w.random.IntN(pick(w, 8, 100, 100, 1500)))
	if log.Writable() != nil || !c.share().TryAcquire(int64(len(e))) {
		return false
	}
	id := uint64(len(c.written))
	binary.LittleEndian.PutUint64(e.Body(), id)
	e.SetCount(pick(w, 1, 1, 2, 50))
	c.written[id] = e
	log.Append(e, func(err error) {
		if err != nil {
			return
		}
		w.note("%s confirms %d of %s", c.name, e.First(), c.ref)
		w.reached["confirmed"]++
		if _, epoch, _ := w.truth.Log(c.ref); epoch != log.epoch {
			w.reached["confirmed by a deposed owner"]++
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
	limits := readLimits{entries: pick(w, 1, 3, 100), bytes: pick(w, 1, 300, 1<<20)}
	check := func(entries []entry.Entry, err error) {
		if c.check(err); err != nil {
			done(nil)
			return
		}
		if len(entries) == 0 && c.kept(from) < end {
			w.failf("a read of %s at %d gave nothing, though it ends at %d", c.ref, from, end)
		}
		for i, e := range entries {
			_, end := log.Bounds()
			if (i == 0 && (e.End() <= from || e.First() > c.kept(from))) || (i > 0 && e.First() != entries[i-1].End()) || e.End() > end {
				w.failf("a read of %s at %d gave [%d, %d) in place %d; it ends at %d", c.ref, from, e.First(), e.End(), i, end)
			}
			c.observe(e)
			follower.MoveTo(e.End())
		}
		done(entries)
	}
	if entries, ok := log.readCached(from, limits); ok {
		check(entries, nil)
	} else {
		log.readStored(from, limits, check)
	}
}

func (c *client) findTime() {
	w := c.world
	if len(c.known) == 0 {
		return
	}
	t := pick(w, c.known...).Time().Add(pick(w, -1, 0, time.Duration(1)))
	_, end := c.log.Bounds()
	c.log.findTime(t.UnixNano(), func(found int64, err error) {
		if c.check(err); err != nil {
			return
		}
		for _, e := range c.from(c.trimmed) {
			if early := e.Time().Before(t); (e.First() < found && !early) || (e.First() >= found && e.First() < end && early) {
				w.failf("a search of %s by time gave %d, on the wrong side of %d", c.ref, found, e.First())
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
		log.blocks.spans = nil
		c.read(from, func(entries []entry.Entry) {
			if c.log != log {
				return
			}
			if c.busy = len(entries) > 0; c.busy {
				c.sched.Go(func() { readFrom(entries[len(entries)-1].End()) })
			}
		})
	}
	if c.follower.Close(); !c.verified {
		c.busy = c.append(func() { readFrom(0) })
	}
}
