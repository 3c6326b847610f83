package ledger

import (
	"sync"

	"github.com/weir/weir/broker/internal/ring"
	"github.com/weir/weir/metadata"
)

// maxTakeovers bounds the takeovers under way, each of which holds a block from each store.
const maxTakeovers = 256

// takeovers limits how many takeovers run at once. Callers that ask for the same one share it.
type takeovers struct {
	mu      sync.Mutex
	callers map[takeoverKey][]func(error)
	running int
	waiting ring.Queue[*takeover]
}

type takeoverKey struct{ ledger, epoch uint64 }

// takeOver makes one attempt to seal an open ledger without losing what its writer confirmed.
func (m *Manager) takeOver(ref metadata.LogRef, epoch uint64, ledger metadata.Ledger, done func(error)) {
	if m.recovering(ref) {
		m.sealRecovered(ref, epoch, ledger, done)
		return
	}
	ts, key := &m.takeovers, takeoverKey{ledger.ID, epoch}
	ts.mu.Lock()
	if ts.callers == nil {
		ts.callers = map[takeoverKey][]func(error){}
	}
	ts.callers[key] = append(ts.callers[key], done)
	if len(ts.callers[key]) == 1 {
		ts.waiting.Push(&takeover{m: m, ref: ref, epoch: epoch, old: ledger})
	}
	ts.unlockAndStartNext()
}

func (ts *takeovers) unlockAndStartNext() {
	if ts.running == maxTakeovers || ts.waiting.Len() == 0 {
		ts.mu.Unlock()
		return
	}
	t := ts.waiting.Pop()
	ts.running++
	ts.mu.Unlock()
	t.fence()
}
