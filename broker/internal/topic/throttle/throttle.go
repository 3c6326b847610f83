// Package throttle keeps a flow of entries to a rate of messages and of bytes. It has no clock of its own.
//
// Invariant: an entry is never cut or refused. It may overdraw the rate, and whoever comes next waits the debt off.
package throttle

import (
	"time"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/metadata"
)

// Throttle is one limit. A nil *Throttle is no limit.
type Throttle struct {
	rate metadata.Rate
	// Each is the time at which all that was spent would be paid for.
	messagesPaid, bytesPaid time.Time
}

// Retune returns the throttle for a policy, which is old if that has the same rate.
func Retune(old *Throttle, rate *metadata.Rate) *Throttle {
	switch {
	case rate == nil || rate.Messages <= 0 && rate.Bytes <= 0:
		return nil
	case old != nil && old.rate == *rate:
		return old
	}
	return &Throttle{rate: *rate}
}

// Spend counts what has passed.
func (t *Throttle) Spend(now time.Time, messages, bytes int) {
	if t != nil {
		t.messagesPaid = t.charge(t.messagesPaid, now, messages, t.rate.Messages)
		t.bytesPaid = t.charge(t.bytesPaid, now, bytes, t.rate.Bytes)
	}
}

func (t *Throttle) charge(paid, now time.Time, amount int, limit int64) time.Time {
	if limit <= 0 {
		return paid
	}
	if paid.Before(now) {
		paid = now
	}
	const longestDebt = float64(365 * 24 * time.Hour) // keeps the sum from overflowing
	return paid.Add(time.Duration(min(float64(t.rate.Period)*float64(amount)/float64(limit), longestDebt)))
}

// Wait returns how long the next entry must wait. One period's worth may pass as a burst.
func (t *Throttle) Wait(now time.Time) time.Duration {
	if t == nil {
		return 0
	}
	burst := now.Add(t.rate.Period)
	return max(0, t.messagesPaid.Sub(burst), t.bytesPaid.Sub(burst))
}

// Fit returns the entries that may pass now, and always the first.
func (t *Throttle) Fit(now time.Time, entries []entry.Entry) []entry.Entry {
	if t == nil {
		return entries
	}
	trial := *t
	for i, e := range entries {
		trial.Spend(now, e.Count(), len(e.Body()))
		if trial.Wait(now) > 0 {
			return entries[:i+1]
		}
	}
	return entries
}
