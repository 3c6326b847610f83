package history

import (
	"fmt"
	"slices"
	"time"
)

const maxExamples = 5

// Result is what one check found.
type Result struct {
	Name, Claim string
	// Checked counts the cases that the check looked at, and Violations those that break its claim.
	Checked, Violations int
	Examples            []string
}

// expect counts one case. The description is made only for the first few violations.
func (r *Result) expect(holds bool, describe func() string) {
	r.Checked++
	if holds {
		return
	}
	if r.Violations++; len(r.Examples) < maxExamples {
		r.Examples = append(r.Examples, describe())
	}
}

// Verdict is the results of all checks, with the counts of a run.
type Verdict struct {
	Results                              []Result
	Sent, Acknowledged, Refused, Unknown int
	Deliveries, Redeliveries             int
	LongestWait                          time.Duration // for a receipt, faults included
}

// Passed reports whether every check held, and had something to hold for.
func (v Verdict) Passed() bool {
	return v.Acknowledged > 0 && !slices.ContainsFunc(v.Results, func(r Result) bool { return r.Violations > 0 })
}

// fate is what became of one message on one subscription.
type fate struct {
	delivered, acked, confirmed       bool
	deliveredAt, ackedAt, confirmedAt time.Duration // the first of each
}

type checker struct {
	*History
	patience      time.Duration
	publishes     map[Message]*Publish
	subscriptions map[Group]Subscription
	fates         map[Group]map[Message]fate
}

// Check judges a history. While no fault is in effect, nothing may wait for longer than patience.
func Check(h *History, patience time.Duration) Verdict {
	c := &checker{History: h, patience: patience}
	v := c.index()
	for _, check := range []struct {
		name, claim string
		run         func(*Result)
	}{
		{"loss", "all that was acknowledged is delivered to every subscription", c.loss},
		{"ids", "an id names one payload, the one in its receipt", c.ids},
		{"order", "each producer's order holds", c.order},
		{"duplicates", "no message is stored twice", c.duplicates},
		{"acks", "an ack with a receipt never comes back", c.acks},
		{"phantoms", "nothing appears that was never sent or was refused", c.phantoms},
		{"keys", "a key's messages come in order, at one consumer at a time", c.keys},
		{"delays", "a delayed message is never early", c.delays},
		{"progress", fmt.Sprintf("outside faults, nothing waits over %s", patience), c.progress},
		{"faults", "every fault took effect, and the cluster recovered", c.faults},
		{"crashes", "no node panics or stops by itself", c.crashes},
	} {
		result := Result{Name: check.name, Claim: check.claim}
		check.run(&result)
		v.Results = append(v.Results, result)
	}
	return v
}

func (c *checker) index() Verdict {
	v := Verdict{Sent: len(c.Publishes), Deliveries: len(c.Deliveries)}
	c.publishes, c.subscriptions, c.fates = map[Message]*Publish{}, map[Group]Subscription{}, map[Group]map[Message]fate{}
	for i := range c.Publishes {
		p := &c.Publishes[i]
		c.publishes[p.Message] = p
		switch p.Outcome {
		case Acknowledged:
			v.Acknowledged++
			v.LongestWait = max(v.LongestWait, p.Answered-p.Sent)
		case Refused:
			v.Refused++
		default:
			v.Unknown++
		}
	}
	for _, s := range c.Subscriptions {
		c.subscriptions[s.Group], c.fates[s.Group] = s, map[Message]fate{}
	}
	for _, d := range c.Deliveries {
		if c.fates[d.Group][d.Message].delivered {
			v.Redeliveries++
		} else {
			c.fates[d.Group][d.Message] = fate{delivered: true, deliveredAt: d.At}
		}
	}
	for _, a := range c.Acks {
		for _, m := range a.Messages {
			f := c.fates[a.Group][m]
			if !f.acked {
				f.acked, f.ackedAt = true, a.Sent
			}
			if a.Receipt > 0 && (!f.confirmed || a.Receipt < f.confirmedAt) {
				f.confirmed, f.confirmedAt = true, a.Receipt
			}
			c.fates[a.Group][m] = f
		}
	}
	return v
}

// eachOwed visits every acknowledged message on every subscription of its topic.
func (c *checker) eachOwed(visit func(*Publish, Subscription, fate)) {
	for _, s := range c.Subscriptions {
		fates := c.fates[s.Group]
		for i := range c.Publishes {
			if p := &c.Publishes[i]; p.Topic == s.Topic && p.Outcome == Acknowledged {
				visit(p, s, fates[p.Message])
			}
		}
	}
}

// loss asks for the consumer's ack too, since what a client drops unseen must come again.
func (c *checker) loss(r *Result) {
	c.eachOwed(func(p *Publish, s Subscription, f fate) {
		r.expect(f.delivered && (f.acked || s.Reader), func() string {
			if f.delivered {
				return fmt.Sprintf("%s was dropped by a client of %s, and never came again", p.Message, s.Group)
			}
			return fmt.Sprintf("%s, acknowledged at %s as %v, never reached %s", p.Message, p.Answered, p.ID, s.Group)
		})
	})
}

// eachNaming visits every receipt and delivery that ties a message to an id.
func (c *checker) eachNaming(visit func(topic string, m Message, id ID)) {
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
	c.eachNaming(func(topic string, m Message, id ID) {
		first, seen := named[place{topic, id}]
		if !seen {
			named[place{topic, id}] = m
		}
		r.expect(!seen || first == m, func() string { return fmt.Sprintf("id %s of %s names both %s and %s", id, topic, first, m) })
	})
}

func (c *checker) duplicates(r *Result) {
	ids := map[Message]ID{}
	c.eachNaming(func(_ string, m Message, id ID) {
		first, seen := ids[m]
		if !seen {
			ids[m] = id
		}
		r.expect(!seen || first == id, func() string { return fmt.Sprintf("%s is both %s and %s", m, first, id) })
	})
}

// order holds in the log, which ids show, and in first deliveries where the subscription promises it.
func (c *checker) order(r *Result) {
	ids := map[Message]ID{}
	c.eachNaming(func(_ string, m Message, id ID) {
		if first, seen := ids[m]; !seen || id.compare(first) < 0 {
			ids[m] = id
		}
	})
	previous := map[string]Message{}
	for _, p := range c.Publishes {
		id, stored := ids[p.Message]
		if !stored {
			continue
		}
		if before, ok := previous[p.Producer]; ok {
			r.expect(ids[before].compare(id) <= 0, func() string {
				return fmt.Sprintf("%s is stored at %s, before %s at %s", p.Message, id, before, ids[before])
			})
		}
		previous[p.Producer] = p.Message
	}
	type flow struct {
		Group
		producer string
	}
	highest := map[flow]int{}
	for _, d := range c.Deliveries {
		if c.subscriptions[d.Group].Order != TotalOrder || c.fates[d.Group][d.Message].deliveredAt != d.At {
			continue
		}
		ahead := highest[flow{d.Group, d.Producer}]
		r.expect(d.Number >= ahead, func() string { return fmt.Sprintf("%s got %s after #%d", d.Group, d.Message, ahead) })
		highest[flow{d.Group, d.Producer}] = max(ahead, d.Number)
	}
}

func (c *checker) acks(r *Result) {
	for _, d := range c.Deliveries {
		if f := c.fates[d.Group][d.Message]; f.confirmed {
			r.expect(d.At <= f.confirmedAt+c.subscriptions[d.Group].Skew, func() string {
				return fmt.Sprintf("%s got %s at %s, though its ack had a receipt at %s", d.Group, d.Message, d.At, f.confirmedAt)
			})
		}
	}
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

// keys can't see when a consumer was disconnected, which frees its keys. So it demands what holds
// either way: before a consumer gets a message, the key's previous one has reached that same
// consumer or is being acknowledged.
func (c *checker) keys(r *Result) {
	type flow struct{ producer, key string }
	last, previous := map[flow]Message{}, map[Message]Message{}
	for _, p := range c.Publishes {
		if p.Key == "" || p.Outcome != Acknowledged {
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
			f := c.fates[d.Group][before]
			r.expect(held[holding{d.Group, d.Consumer, before}] || f.acked && f.ackedAt <= d.At, func() string {
				return fmt.Sprintf("%s of %s got %s at %s, while %s of the same key was unacknowledged elsewhere", d.Consumer, d.Group, d.Message, d.At, before)
			})
		}
	}
}

// delays leaves readers out, which get delayed messages at once.
func (c *checker) delays(r *Result) {
	for _, d := range c.Deliveries {
		if p := c.publishes[d.Message]; p != nil && p.Due > 0 && !c.subscriptions[d.Group].Reader {
			r.expect(d.At >= p.Due, func() string { return fmt.Sprintf("%s got %s %s early", d.Group, d.Message, p.Due-d.At) })
		}
	}
}

func (c *checker) progress(r *Result) {
	for _, p := range c.Publishes {
		if p.Outcome == Unanswered {
			p.Answered = c.End
		}
		r.expect(c.prompt(p.Sent, p.Answered), func() string {
			return fmt.Sprintf("%s, sent at %s, waited %s for an answer", p.Message, p.Sent, p.Answered-p.Sent)
		})
	}
	c.eachOwed(func(p *Publish, s Subscription, f fate) {
		if from := max(p.Answered, p.Due); f.delivered && !s.Unhurried && !s.Reader {
			r.expect(c.prompt(from, f.deliveredAt), func() string {
				return fmt.Sprintf("%s, acknowledged at %s, took %s to reach %s", p.Message, p.Answered, f.deliveredAt-from, s.Group)
			})
		}
	})
}

// prompt reports whether a wait, less the time in which faults were in effect, is within patience.
func (c *checker) prompt(from, to time.Duration) bool {
	wait := to - from
	for i := 0; i < len(c.Faults) && wait > c.patience; i++ {
		if f := c.Faults[i]; !f.Operation {
			wait -= max(0, min(to, f.To)-max(from, f.From))
		}
	}
	return wait <= c.patience
}

func (c *checker) faults(r *Result) {
	for _, f := range c.Faults {
		r.expect(f.Error == "", func() string { return fmt.Sprintf("%s (%s): %s", f.Kind, f.Detail, f.Error) })
	}
}

func (c *checker) crashes(r *Result) {
	r.expect(len(c.Crashes) == 0, func() string { return fmt.Sprint(c.Crashes) })
}
