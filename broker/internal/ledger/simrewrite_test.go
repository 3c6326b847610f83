package ledger_test

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/broker/internal/simulation/world"
	"github.com/weir/weir/metadata"
)

// This file adds removals, early rolls and rewrites to the simulation's workload.

func TestRewriteSimulation(t *testing.T) {
	world.RunSeeds(t, simulateRewrites, []string{
		"rewrite", "empty rewrite", "merge", "rewrite of a rewrite", "rewrite over a gap", "replacement read",
		"refused commit", "commit of a deposed owner", "cancelled rewrite", "rewrite lost its ledgers",
		"rewrite without stores", "repair of a rewrite", "takeover", "power cut inside a write", "wipe", "removal",
	})
}

func TestRewriteSimulationReplaysExactly(t *testing.T) { world.CheckReplays(t, simulateRewrites) }

func simulateRewrites(w *world.World) { (&simulation{World: w, rewrites: true}).run() }

func (s *simulation) configureRewrites() {
	s.Ledger.RewriteRate = world.Pick[int64](s.World, 20<<10, 200<<10, 32<<20) // A slow one meets more faults.
	for _, h := range s.logs {
		h.removed, h.shrunk = map[int64]bool{}, map[int64]bool{}
	}
}

func (s *simulation) countRewrite(command metadata.Command, err error) {
	count := func(event string, happened bool) {
		if happened {
			s.Reached[event]++
		}
	}
	switch c := command.(type) {
	case metadata.CommitRewrite:
		count("rewrite", err == nil)
		count("empty rewrite", err == nil && c.Entries == 0)
		count("merge", err == nil && len(c.Old) > 1)
		count("rewrite over a gap", err == nil && len(c.GapIndexes) > 0)
		count("refused commit", metadata.Rejected(err, metadata.Conflict))
		count("commit of a deposed owner", metadata.Rejected(err, metadata.Superseded))
	case metadata.CancelRewrite:
		count("cancelled rewrite", true)
	case metadata.RepairLedger:
		log, _, _ := s.Truth.Log(c.Log)
		count("repair of a rewrite", err == nil && log.Ledger(c.Ledger).Rewritten)
	}
}

// passRemoved returns the first sequence from the one given that is not in a removed entry.
func (h *history) passRemoved(sequence int64) int64 {
	for _, e := range h.from(sequence) {
		if e.First() > sequence || !h.removed[e.First()] {
			break
		}
		sequence = e.End()
	}
	return sequence
}

// shrink returns the replacement of an entry, which keeps only its id.
func shrink(e entry.Entry) entry.Entry {
	replacement := entry.New(e.Count(), e.Body()[:8])
	replacement.Stamp(e.First(), e.Time())
	return replacement
}

// original returns the entry as it was written, if e is a replacement that was asked for.
func (h *history) original(e entry.Entry) entry.Entry {
	if h.shrunk[e.First()] {
		if written := h.from(e.First())[0]; len(e) < len(written) && bytes.Equal(shrink(written), e) {
			h.world.Reached["replacement read"]++
			return written
		}
	}
	return e
}

// reclaim runs beside the client's other work until the healing.
func (c *client) reclaim() {
	w := c.world
	if w.Healed {
		return
	}
	c.Sched.AfterFunc(w.UpTo(40*time.Millisecond), c.reclaim)
	log := c.log
	switch dice := w.Random.IntN(100); {
	case log == nil:
	case dice < 30:
		c.remove()
	case dice < 45:
		c.spawn(func(ctx context.Context) { _ = log.Seal(ctx) }) // It fails when the log dies.
	case dice < 55:
		c.spawn(func(ctx context.Context) { c.checkLast(ctx, log) })
	case !c.rewriting:
		c.rewriting = true
		c.spawn(func(ctx context.Context) {
			c.rewrite(ctx, log)
			c.rewriting = false
		})
	}
}

// spawn runs a task that waits, and that is sometimes cut short.
func (c *client) spawn(task func(context.Context)) {
	timeout := c.world.UpTo(world.Pick(c.world, 100*time.Millisecond, 2*time.Second, 2*time.Second))
	c.Sched.Spawn(func() {
		ctx, cancel := c.Sched.WithTimeout(context.Background(), timeout)
		defer cancel()
		task(ctx)
	})
}

// remove lets rewrites drop or replace a run of entries.
func (c *client) remove() {
	w := c.world
	run := c.known[w.Random.IntN(len(c.known)+1):]
	for _, e := range run[:min(len(run), world.Pick(w, 1, 1, 3, 10))] {
		if w.Chance(0.8) {
			c.removed[e.First()] = true
		} else {
			c.shrunk[e.First()] = true
		}
	}
}

func (c *client) rewrite(ctx context.Context, log *ledger.Log) {
	w := c.world
	sealed := slices.DeleteFunc(log.Ledgers(), func(l metadata.Ledger) bool { return !l.Sealed })
	if len(sealed) == 0 {
		return
	}
	run := sealed[w.Random.IntN(len(sealed)):]
	run = run[:min(len(run), world.Pick(w, 1, 2, 10))]
	r := ledger.Rewrite{Keep: func(e entry.Entry) entry.Entry {
		c.observe(e)
		switch {
		case c.removed[e.First()]:
			return nil
		case c.shrunk[e.First()]:
			return shrink(e)
		}
		return e
	}}
	if w.Chance(0.5) {
		r.Skip = c.passRemoved
	}
	for _, l := range run {
		r.Ledgers = append(r.Ledgers, l.ID)
	}
	err := log.Rewrite(ctx, r)
	w.Notef("%s rewrites %v: %v", c.Name, r.Ledgers, err)
	c.check(err)
	switch {
	case err == nil && run[0].Rewritten:
		w.Reached["rewrite of a rewrite"]++
	case errors.Is(err, ledger.ErrChanged):
		w.Reached["rewrite lost its ledgers"]++
	case errors.Is(err, ledger.ErrTooFewStores):
		w.Reached["rewrite without stores"]++
	}
}

// checkLast checks that nothing which was confirmed and is still kept comes after the last entry.
func (c *client) checkLast(ctx context.Context, log *ledger.Log) {
	_, end := log.Bounds()
	last, err := log.Last(ctx)
	c.check(err)
	if err != nil {
		return
	}
	after := int64(0)
	if last != nil {
		c.observe(last)
		after = last.End()
	}
	if next := c.kept(after); next < end {
		c.world.Failf("the last entry of %s ends at %d, but %d is kept", c.ref, after, next)
	}
}
