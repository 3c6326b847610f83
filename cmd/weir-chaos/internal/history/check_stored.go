package history

import (
	"fmt"
	"slices"
	"time"
)

// This file checks what was stored: that it is all there, once, in order and under its own id.

// loss checks that every acknowledged message reached every subscription. It also requires the consumer's ack,
// because a message that the client dropped before the application saw it must be delivered again.
//
// A deletion may destroy any message that was sent before the deletion was answered. That hides few losses, because
// the workload deletes a topic only once its subscription has consumed all that was sent until just before.
func (c *checker) loss(r *Result) {
	lastDeleted := map[string]time.Duration{}
	for _, d := range c.Deletions {
		lastDeleted[d.Topic] = max(lastDeleted[d.Topic], d.To)
	}
	c.eachExpected(func(p *Publish, s Subscription, state deliveryState) {
		if s.Leftovers {
			return
		}
		consumed := state.delivered && (state.acked || s.Reader || p.Poisons == s.Name)
		r.expect(consumed || p.Sent < lastDeleted[p.Topic], func() string {
			if state.delivered {
				return fmt.Sprintf("%s was dropped by a client of %s, and never came again", p.Message, s.Group)
			}
			return fmt.Sprintf("%s, acknowledged at %s as %v, never reached %s", p.Message, p.Answered, p.ID, s.Group)
		})
	})
}

// eachID visits every receipt and delivery that ties a message to an id.
func (c *checker) eachID(visit func(topic string, m Message, id ID)) {
	for _, p := range c.Publishes {
		if p.ID != nil {
			visit(p.Topic, p.Message, *p.ID)
		}
	}
	for _, d := range c.Deliveries {
		visit(d.Topic, d.Message, d.ID)
	}
}

func (c *checker) ids(r *Result) {
	type place struct {
		topic string
		id    ID
	}
	named := map[place]Message{}
	c.eachID(func(topic string, m Message, id ID) {
		first, seen := named[place{topic, id}]
		if !seen {
			named[place{topic, id}] = m
		}
		r.expect(!seen || first == m, func() string {
			return fmt.Sprintf("id %s of %s names both %s and %s", id, topic, first, m)
		})
	})
}

// duplicates allows a second copy only if deduplication was off at some time between a message's
// first send and its last answer.
func (c *checker) duplicates(r *Result) {
	lastAnswer := map[Message]time.Duration{}
	for i := range c.Publishes {
		p := &c.Publishes[i]
		lastAnswer[p.Message] = max(lastAnswer[p.Message], c.answered(p))
	}
	mayRepeat := func(p *Publish) bool {
		return p != nil && slices.ContainsFunc(c.Undeduplicated, func(off Period) bool {
			return off.Topic == p.Topic && off.From <= lastAnswer[p.Message] && c.within(policyLag, off.To, p.Sent)
		})
	}
	ids := map[Message]ID{}
	c.eachID(func(_ string, m Message, id ID) {
		first, seen := ids[m]
		if !seen {
			ids[m] = id
		}
		r.expect(!seen || first == id || mayRepeat(c.publishes[m]), func() string {
			return fmt.Sprintf("%s is both %s and %s", m, first, id)
		})
	})
}

// deletions checks that a deleted incarnation of a topic gives no more receipts. An incarnation counts as deleted
// when a deletion is answered, if a client had seen the incarnation before that deletion began. A receipt for an
// earlier send may still be in transit at that time, so only later sends are checked.
func (c *checker) deletions(r *Result) {
	type incarnation struct {
		topic     string
		partition int
		ledger    int64
	}
	deleted := map[incarnation]time.Duration{}
	seen := func(topic string, id ID, at time.Duration) {
		i := incarnation{topic, id.Partition, id.Ledger}
		for _, d := range c.Deletions {
			if known, ok := deleted[i]; d.Topic == topic && at < d.From && (!ok || d.To < known) {
				deleted[i] = d.To
			}
		}
	}
	for _, p := range c.Publishes {
		if p.ID != nil {
			seen(p.Topic, *p.ID, p.Answered)
		}
	}
	for _, p := range c.Publishes {
		if p.ID == nil {
			continue
		}
		if at, ok := deleted[incarnation{p.Topic, p.ID.Partition, p.ID.Ledger}]; ok {
			r.expect(p.Sent <= at, func() string {
				return fmt.Sprintf("%s, sent at %s, got the receipt %s from a topic whose deletion was answered at %s",
					p.Message, p.Sent, p.ID, at)
			})
		}
	}
}

// order checks that the messages of one sender and lane (see Publish.Lane) keep their order. It checks the log, going
// by each message's first copy, and the first deliveries of each subscription that promises total order.
func (c *checker) order(r *Result) {
	ids := map[Message]ID{}
	c.eachID(func(_ string, m Message, id ID) {
		if first, seen := ids[m]; !seen || id.compare(first) < 0 {
			ids[m] = id
		}
	})
	type lane struct{ sender, name string }
	previous := map[lane]Message{}
	for _, p := range c.Publishes {
		id, stored := ids[p.Message]
		if !stored || p.Resend {
			continue
		}
		if before, ok := previous[lane{p.Producer, p.Lane}]; ok {
			r.expect(ids[before].compare(id) <= 0, func() string {
				return fmt.Sprintf("%s is stored at %s, before %s at %s", p.Message, id, before, ids[before])
			})
		}
		previous[lane{p.Producer, p.Lane}] = p.Message
	}
	type flow struct {
		Group
		lane
	}
	highest := map[flow]int{}
	for _, d := range c.Deliveries {
		p := c.publishes[d.Message]
		isFirst := c.states[d.Group][d.Message].deliveredAt == d.At
		if p == nil || c.subscriptions[d.Group].Order != TotalOrder || !isFirst {
			continue
		}
		f := flow{d.Group, lane{p.Producer, p.Lane}}
		ahead := highest[f]
		r.expect(d.Number >= ahead, func() string {
			return fmt.Sprintf("%s got %s after #%d", d.Group, d.Message, ahead)
		})
		highest[f] = max(ahead, d.Number)
	}
}
