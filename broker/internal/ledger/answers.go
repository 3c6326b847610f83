package ledger

import (
	"fmt"
	"sync"

	"github.com/weir/weir/broker/internal/ring"
	"github.com/weir/weir/broker/internal/store"
)

// answer is what a store has said to one add.
type answer struct {
	writer *writer
	slot   int
	index  int64
	// refusal is nil if the store has synced the entry.
	refusal *store.Response
}

// inbox gathers the stores' answers to the adds of all logs, and one task works through them. A store answers a
// whole group of its journal at once. With the inbox, the store doesn't wait for the logs before it writes its next
// group, and each log confirms its part of the group in one step.
type inbox struct {
	mu      sync.Mutex
	answers ring.Queue[answer]
	working bool
}

// answered takes a store's response to an add.
func (w *writer) answered(slot int, index int64, r store.Response) {
	m, s, a := w.log.m, w.stores[slot], answer{writer: w, slot: slot, index: index}
	s.answers.Add(1)
	if r.LowDisk && !s.lowDisk.Load() {
		m.tracker.markLowDisk(s, false)
	}
	if r.Status != store.OK {
		a.refusal = new(r)
	}
	m.inbox.mu.Lock()
	defer m.inbox.mu.Unlock()
	m.inbox.answers.Push(a)
	if !m.inbox.working {
		m.inbox.working = true
		m.cfg.Sched.Go(m.inbox.work)
	}
}

func (in *inbox) work() {
	var writers ring.Queue[*writer]
	for {
		in.mu.Lock()
		answers := in.answers
		in.answers, in.working = ring.Queue[answer]{}, answers.Len() > 0
		in.mu.Unlock()
		if answers.Len() == 0 {
			return
		}
		for answers.Len() > 0 {
			a := answers.Pop()
			if a.writer.answers.Len() == 0 {
				writers.Push(a.writer)
			}
			a.writer.answers.Push(a)
		}
		for writers.Len() > 0 {
			w := writers.Pop()
			w.log.takeAnswers(w)
		}
	}
}

// takeAnswers acts on the answers that the inbox has sorted out for a ledger.
func (l *Log) takeAnswers(w *writer) {
	l.mu.Lock()
	defer l.unlockAndDeliver()
	for w.answers.Len() > 0 {
		a := w.answers.Pop()
		if a.refusal != nil {
			l.settle(w) // What was synced before a refusal is confirmed before it takes effect.
		}
		switch {
		case w.dropped.has(a.slot) || a.index >= w.nextIndex():
		case a.refusal != nil:
			l.refused(w, a.slot, *a.refusal)
		default:
			add := w.window.At(int(a.index - w.base))
			add.acks++
			w.forget(add, a.slot, a.index)
		}
	}
	l.settle(w)
	l.advance()
}

// settle confirms what has its quorum, unless the node is paused, and releases what all stores have answered.
func (l *Log) settle(w *writer) {
	if !w.retired && !l.m.pause.holds(l) {
		l.confirm(w)
	}
	l.release(w)
}

func (l *Log) refused(w *writer, slot int, r store.Response) {
	switch s := w.stores[slot]; {
	case r.Status == store.Fenced && !w.retired:
		l.die(fmt.Errorf("%w: %s has fenced ledger %d", ErrFenced, s, w.id))
	case r.Status == store.Fenced:
		l.drop(w, slot)
	case r.Status == store.Full && !l.opts.Reserve:
		l.m.tracker.markLowDisk(s, true)
		l.drop(w, slot)
	default:
		l.m.tracker.writeFailed(s, refusal(s, r))
		l.drop(w, slot)
	}
}
