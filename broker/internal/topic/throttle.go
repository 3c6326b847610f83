package topic

import (
	"time"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/metadata"
)

// throttle keeps traffic to a rate. An entry can't be cut, so it may overdraw, and whoever comes
// next waits the debt off. A nil *throttle is no limit.
type throttle struct {
	rate metadata.Rate
	// Each is the time at which all that was spent would be paid for.
	messagesPaid, bytesPaid time.Time
}

// retune returns the throttle for a policy, which is old if that has the same rate.
func retune(old *throttle, rate *metadata.Rate) *throttle {
	switch {
	case rate == nil || rate.Messages <= 0 && rate.Bytes <= 0:
		return nil
	case old != nil && old.rate == *rate:
		return old
	}
	return &throttle{rate: *rate}
}

func (t *throttle) spend(now time.Time, messages, bytes int) {
	if t != nil {
		t.messagesPaid = t.charge(t.messagesPaid, now, messages, t.rate.Messages)
		t.bytesPaid = t.charge(t.bytesPaid, now, bytes, t.rate.Bytes)
	}
}

func (t *throttle) charge(paid, now time.Time, amount int, limit int64) time.Time {
	if limit <= 0 {
		return paid
	}
	if paid.Before(now) {
		paid = now
	}
	const longestDebt = float64(365 * 24 * time.Hour) // keeps the sum from overflowing
	return paid.Add(time.Duration(min(float64(t.rate.Period)*float64(amount)/float64(limit), longestDebt)))
}

// wait returns how long the next entry must wait. One period's worth may pass as a burst.
func (t *throttle) wait(now time.Time) time.Duration {
	if t == nil {
		return 0
	}
	burst := now.Add(t.rate.Period)
	return max(0, t.messagesPaid.Sub(burst), t.bytesPaid.Sub(burst))
}

// fit returns the entries that may pass now, and always the first.
func (t *throttle) fit(now time.Time, entries []entry.Entry) []entry.Entry {
	if t == nil {
		return entries
	}
	trial := *t
	for i, e := range entries {
		if trial.spend(now, e.Count(), len(e.Body())); trial.wait(now) > 0 {
			return entries[:i+1]
		}
	}
	return entries
}
