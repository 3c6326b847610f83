package ledger

import (
	"context"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/metadata"
)

const (
	// fenceTimeout is how long FenceDeleted waits for the stores that a fence needs. If the topic's owner is cut
	// off along with those stores, it has closed its topics by then, since it has heard nothing for 3 s.
	fenceTimeout = 4 * time.Second
	fenceRetry   = 100 * time.Millisecond
	// maxParallelFences is high because a store syncs all that have arrived together.
	maxParallelFences = 1024
)

// FenceDeleted fences the open ledgers of topics that have been deleted, so that a writer that
// hasn't heard of the deletion confirms nothing more. Stores that don't answer are given up with a
// warning, since a topic must be deletable without them. It fails only if ctx ends.
//
// Unlike the rest of the package it waits, on real time, so the simulation doesn't run it.
func (m *Manager) FenceDeleted(ctx context.Context, topics []*metadata.Topic) error {
	f := deletionFence{m: m}
	var fences errgroup.Group
	fences.SetLimit(maxParallelFences)
	for ref, ledger := range ledgersOf(topics) {
		if !ledger.Sealed {
			fences.Go(func() error { return f.fence(ctx, ref, ledger) })
		}
	}
	return fences.Wait()
}

// deletionFence is one call of FenceDeleted.
type deletionFence struct {
	m *Manager
	// givenUp holds the identities of the stores that timed out for one ledger. Other ledgers don't wait for them.
	givenUp sync.Map
}

// fence returns once no write set of a ledger has enough stores left that would take an add.
func (f *deletionFence) fence(ctx context.Context, ref metadata.LogRef, ledger *metadata.Ledger) error {
	asking, cancel := context.WithTimeout(ctx, fenceTimeout)
	defer cancel()
	layout := f.m.tracker.layoutOf(ledger)
	refusing := make(chan int, len(layout.stores))
	var fenced, skipped slotSet
	for slot, s := range layout.stores {
		if _, skip := f.givenUp.Load(s.identity); skip {
			skipped |= 1 << slot
		} else {
			f.ask(asking, s, ledger.ID, func() { refusing <- slot })
		}
	}
	for !layout.covers(fenced, layout.blockingQuorum()) && fenced|skipped != layout.all() {
		select {
		case slot := <-refusing:
			fenced |= 1 << slot
		case <-asking.Done():
			if ctx.Err() == nil {
				f.giveUp(ref, layout, fenced)
			}
			return ctx.Err()
		}
	}
	return nil
}

// ask repeats a fence until ctx ends, or the store answers that it takes no adds: it has fenced the
// ledger, is in doubt about it, or is no longer the store that held it.
func (f *deletionFence) ask(ctx context.Context, s *member, ledger uint64, refuses func()) {
	f.m.send(s, store.Request{Op: store.OpFence, Ledger: ledger}, func(r store.Response) {
		if r.Status != store.Failed && r.Status != store.Full {
			refuses()
		} else if ctx.Err() == nil {
			f.m.cfg.Sched.AfterFunc(fenceRetry, func() { f.ask(ctx, s, ledger, refuses) })
		}
	})
}

func (f *deletionFence) giveUp(ref metadata.LogRef, layout layout, fenced slotSet) {
	for slot, s := range layout.stores {
		if fenced.has(slot) {
			continue
		}
		if _, known := f.givenUp.LoadOrStore(s.identity, true); !known {
			f.m.cfg.Log.Warn("could not fence a deleted topic on a store", logField(ref), zap.String("node", s.node))
		}
	}
}
