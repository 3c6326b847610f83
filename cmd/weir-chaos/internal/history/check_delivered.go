package history

import (
	"fmt"
	"time"
)

// This file checks what was delivered, and to whom.

// acks checks that no message comes back after its ack got a receipt. It treats each stored copy separately, because
// acknowledging one copy doesn't acknowledge another.
func (c *checker) acks(r *Result) {
	type acked struct {
		Group
		Copy
	}
	receipts := map[acked]time.Duration{}
	for _, a := range c.Acks {
		for _, m := range a.Messages {
			if first, ok := receipts[acked{a.Group, m}]; a.Receipt > 0 && (!ok || a.Receipt < first) {
				receipts[acked{a.Group, m}] = a.Receipt
			}
		}
	}
	for _, d := range c.Deliveries {
		if at, ok := receipts[acked{d.Group, Copy{d.Message, d.ID}}]; ok {
			r.expect(d.At <= at+c.subscriptions[d.Group].Skew, func() string {
				return fmt.Sprintf("%s got %s at %s, though its ack had a receipt at %s", d.Group, d.Message, d.At, at)
			})
		}
	}
}

// leftovers checks what is read back from a work queue or an interest stream. A message must be there if some
// subscription never sent its ack, and must be gone if every subscription has a receipt for its ack.
func (c *checker) leftovers(r *Result) {
	confirmed := map[Group]map[Message]bool{}
	for _, s := range c.Subscriptions {
		confirmed[s.Group] = map[Message]bool{}
	}
	for _, a := range c.Acks {
		for _, m := range a.Messages {
			confirmed[a.Group][m.Message] = confirmed[a.Group][m.Message] || a.Receipt > 0
		}
	}
	c.eachExpected(func(p *Publish, reader Subscription, read deliveryState) {
		if !reader.Leftovers {
			return
		}
		needed, released := false, true
		for _, s := range c.Subscriptions {
			if s.Topic == p.Topic && !s.Reader {
				needed = needed || !c.states[s.Group][p.Message].acked
				released = released && confirmed[s.Group][p.Message]
			}
		}
		if needed {
			r.expect(read.delivered, func() string {
				return fmt.Sprintf("%s, stored as %v, is gone though a consumer never sent its ack", p.Message, p.ID)
			})
		} else if released {
			r.expect(!read.delivered, func() string {
				return fmt.Sprintf("%s, stored as %v, is there though every ack had a receipt", p.Message, p.ID)
			})
		}
	})
}

func (c *checker) phantoms(r *Result) {
	for _, d := range c.Deliveries {
		p := c.publishes[d.Message]
		r.expect(p != nil && p.Topic == d.Topic && p.Outcome != Refused, func() string {
			if p != nil && p.Outcome == Refused {
				return fmt.Sprintf("%s got %s, which was refused", d.Group, d.Message)
			}
			return fmt.Sprintf("%s got %s, which was never sent to it", d.Group, d.Message)
		})
	}
}

// keys checks Key_Shared order. A consumer's keys move when it is disconnected, and the history doesn't show when that
// happens. So the check requires only what holds in either case: before a consumer gets a message, the previous
// message of that key has reached the same consumer, or its ack has been sent.
func (c *checker) keys(r *Result) {
	type flow struct{ producer, key string }
	last, previous := map[flow]Message{}, map[Message]Message{}
	for _, p := range c.Publishes {
		if p.Key == "" || p.Resend || p.Outcome != Acknowledged {
			continue
		}
		if before, ok := last[flow{p.Producer, p.Key}]; ok {
			previous[p.Message] = before
		}
		last[flow{p.Producer, p.Key}] = p.Message
	}
	type holding struct {
		Group
		consumer string
		Message
	}
	held := map[holding]bool{}
	for _, d := range c.Deliveries {
		if c.subscriptions[d.Group].Order != KeyOrder {
			continue
		}
		held[holding{d.Group, d.Consumer, d.Message}] = true
		if before, ok := previous[d.Message]; ok {
			state := c.states[d.Group][before]
			ackedBefore := state.acked && state.ackedAt <= d.At
			r.expect(held[holding{d.Group, d.Consumer, before}] || ackedBefore, func() string {
				return fmt.Sprintf("%s of %s got %s at %s, while %s of the same key was unacknowledged elsewhere",
					d.Consumer, d.Group, d.Message, d.At, before)
			})
		}
	}
}
