package outbox

import (
	"container/list"
	"errors"
	"sync"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/budget"
)

// ErrStalled is why a connection that had stopped reading was closed.
var ErrStalled = errors.New("the client stopped reading, and the memory for such clients ran out")

// Pool is what the outboxes of one node share, whatever their protocol.
type Pool struct {
	memory *budget.Plan
	log    *zap.Logger

	mu      sync.Mutex // taken after an Outbox's, never before
	stalled list.List  // of *Outbox, longest stalled first
	evicted uint64
}

// NewPool returns a pool that counts queued bytes in the Reads and Stalled shares of memory.
func NewPool(memory *budget.Plan, log *zap.Logger) *Pool {
	return &Pool{memory: memory, log: log}
}

// Stats describes the clients that don't read.
type Stats struct {
	// Stalled is the number of connections whose socket is not accepting writes.
	Stalled int
	// Evicted is the number that have been closed for it.
	Evicted uint64
}

// Stats returns the current figures.
func (p *Pool) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	return Stats{Stalled: p.stalled.Len(), Evicted: p.evicted}
}

func (p *Pool) addStalled(o *Outbox) *list.Element {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stalled.PushBack(o)
}

func (p *Pool) removeStalled(e *list.Element) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stalled.Remove(e)
}

// evict closes connections until Stalled is within its limit.
func (p *Pool) evict() {
	for {
		p.mu.Lock()
		if p.stalled.Len() == 0 || p.memory.Stalled.Used() <= p.memory.Stalled.Limit() {
			p.mu.Unlock()
			return
		}
		oldest, alone := p.stalled.Front().Value.(*Outbox), p.stalled.Len() == 1
		p.mu.Unlock()
		if spared := oldest.evict(alone); spared {
			return
		}
	}
}
