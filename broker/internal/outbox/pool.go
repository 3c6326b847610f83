package outbox

import (
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/budget"
)

// Pool is what the outboxes of one node share, whatever their protocol.
type Pool struct {
	memory *budget.Plan
	log    *zap.Logger
	spill  spillFile

	// shortAt is when a queue last found room neither in memory nor in the spill file.
	shortAt atomic.Pointer[time.Time]
	stalled atomic.Int64
	evicted atomic.Uint64
}

// NewPool returns a pool that counts queued bytes in the Reads and Stalled shares of memory.
func NewPool(memory *budget.Plan, log *zap.Logger) *Pool {
	return &Pool{memory: memory, log: log, spill: spillFile{log: log}}
}

// SpillTo gives the pool a spill file in dir. It must come before any use. spare returns the free bytes of that
// disk that storage doesn't keep in reserve.
func (p *Pool) SpillTo(dir string, spare func() int64) { p.spill.dir, p.spill.spare = dir, spare }

// Stats describes the slow clients.
type Stats struct {
	// Stalled is the number of connections whose client has taken nothing for a second.
	Stalled int
	// Evicted is the number that have been closed for what they left unread.
	Evicted uint64
	// SpillBytes is the size of the spill file.
	SpillBytes int64
}

// Stats returns the current figures.
func (p *Pool) Stats() Stats {
	return Stats{Stalled: int(p.stalled.Load()), Evicted: p.evicted.Load(), SpillBytes: p.spill.size.Load()}
}

// shortOfRoom reports whether some queue is waiting to be set aside.
func (p *Pool) shortOfRoom() bool {
	at := p.shortAt.Load()
	return at != nil && time.Since(*at) < checkInterval
}
