package history

import (
	"fmt"
	"time"
)

// This file checks that nothing comes early or waits too long.

// delays checks that no delayed message is early. It skips the subscriptions that ignore delays.
func (c *checker) delays(r *Result) {
	for _, d := range c.Deliveries {
		if p := c.publishes[d.Message]; p != nil && p.Due > 0 && c.subscriptions[d.Group].Order != TotalOrder {
			r.expect(d.At >= p.Due-c.clockError(d.At), func() string {
				return fmt.Sprintf("%s got %s %s early, at %s", d.Group, d.Message, p.Due-d.At, d.At)
			})
		}
	}
}

// clockError is how far ahead a node's time may be at a given moment. A clock that was behind counts too, because it
// jumps ahead when it is corrected.
func (c *checker) clockError(at time.Duration) (ahead time.Duration) {
	for _, f := range c.Faults {
		if f.From <= at && at <= f.To+toleratedSkew {
			ahead = max(ahead, min(f.ClockSkew.Abs(), toleratedSkew))
		}
	}
	return ahead
}

// wait is the time that a message took to be answered, or then to reach a subscription.
type wait struct {
	Message
	group    *Group // nil for the wait for an answer
	from, to time.Duration
}

func (w wait) String() string {
	if w.group == nil {
		return fmt.Sprintf("%s, sent at %s, waited %s for an answer", w.Message, w.from, w.to-w.from)
	}
	return fmt.Sprintf("%s, ready at %s, took %s to reach %s", w.Message, w.from, w.to-w.from, w.group)
}

func (c *checker) answered(p *Publish) time.Duration {
	if p.Outcome == Unanswered {
		return c.End
	}
	return p.Answered
}

func (c *checker) eachWait(visit func(wait)) {
	for i := range c.Publishes {
		p := &c.Publishes[i]
		visit(wait{p.Message, nil, p.Sent, c.answered(p)})
	}
	c.eachExpected(func(p *Publish, s Subscription, state deliveryState) {
		if state.delivered && !s.Unhurried && !s.Reader {
			visit(wait{p.Message, &s.Group, max(p.Answered, p.Due), state.deliveredAt})
		}
	})
}

func (c *checker) progress(r *Result) {
	c.eachWait(func(w wait) { r.expect(c.within(c.Timeout, w.from, w.to), w.String) })
	c.keyWaits(r)
	c.objectWaits(r)
}

func (c *checker) stalls(r *Result) {
	c.eachWait(func(w wait) { r.expect(w.to-w.from <= c.Stall, w.String) })
}

// within reports whether the time from from to to, not counting faults, is at most limit.
func (c *checker) within(limit, from, to time.Duration) bool {
	length := to - from
	for i := 0; i < len(c.Faults) && length > limit; i++ {
		if f := c.Faults[i]; !f.Operation {
			length -= max(0, min(to, f.To)-max(from, f.From))
		}
	}
	return length <= limit
}
