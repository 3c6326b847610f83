package ledger

import (
	"sync"
	"time"

	"github.com/weir/weir/broker/internal/entry"
)

const (
	// entryCost is what an entry counts toward a rate beside its bytes, since small ones cost more CPU than disk.
	entryCost = 256
	// paceSlack is how far a pacer may fall behind its rate and catch up, since timers are late.
	paceSlack = time.Millisecond
)

// copyCost is what reading or writing an entry counts toward a rate.
func copyCost(e entry.Entry) int64 { return int64(len(e)) + entryCost }

// pacer spaces out steps to keep to a rate.
type pacer struct {
	mu         sync.Mutex
	nextStepAt time.Time
}

// reserve returns when a step of some cost may start and when it is paid for, and delays later steps until then.
func (p *pacer) reserve(now time.Time, cost, rate int64) (start, end time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	start = now.Add(-paceSlack)
	if p.nextStepAt.After(start) {
		start = p.nextStepAt
	}
	p.nextStepAt = start.Add(time.Duration(float64(cost) / float64(rate) * float64(time.Second)))
	return start, p.nextStepAt
}
