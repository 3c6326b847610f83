package history

import (
	"fmt"
	"slices"
	"time"
)

const (
	maxExamples = 5
	// policyLag is how long, outside faults, a topic's owner may take to apply a policy after the request succeeds.
	policyLag = time.Second
	// toleratedSkew bounds how early one wrong clock can make a delayed message. It also bounds how long that effect
	// lasts after the clock is corrected.
	toleratedSkew = 5 * time.Second
)

// Limits bound the waits of a run.
type Limits struct {
	// Timeout bounds the part of a wait in which no fault was in effect.
	Timeout time.Duration
	// Stall bounds a whole wait, faults included. Zero is no limit.
	Stall time.Duration
}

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
	r.Violations++
	if len(r.Examples) < maxExamples {
		r.Examples = append(r.Examples, describe())
	}
}

// Verdict is the results of all checks, with the counts of a run.
type Verdict struct {
	Results                              []Result
	Sent, Acknowledged, Refused, Unknown int
	Deliveries, Redeliveries             int
	// These are the longest waits for a receipt, and from a receipt to a delivery, faults included.
	LongestWait, LongestDelivery time.Duration
}

// Passed reports whether every check held and at least one message was acknowledged.
func (v Verdict) Passed() bool {
	return v.Acknowledged > 0 && !slices.ContainsFunc(v.Results, func(r Result) bool { return r.Violations > 0 })
}

// deliveryState is what happened to one message on one subscription.
type deliveryState struct {
	delivered, acked     bool
	deliveredAt, ackedAt time.Duration // the first of each
}

type checker struct {
	*History
	Limits
	publishes     map[Message]*Publish // the first of each message
	subscriptions map[Group]Subscription
	states        map[Group]map[Message]deliveryState
}

// Check judges a history.
func Check(h *History, limits Limits) Verdict {
	c := &checker{History: h, Limits: limits}
	v := c.index()
	type check struct {
		name, claim string
		run         func(*Result)
	}
	checks := []check{
		{"loss", "all that was acknowledged is delivered to every subscription", c.loss},
		{"ids", "an id names one payload, the one in its receipt", c.ids},
		{"order", "each sender's order holds", c.order},
		{"duplicates", "with deduplication, no message is stored twice", c.duplicates},
		{"deletions", "a deleted topic gives no more receipts", c.deletions},
		{"acks", "an ack with a receipt never comes back", c.acks},
		{"leftovers", "a queue holds all that is unacknowledged, and nothing else", c.leftovers},
		{"phantoms", "nothing appears that was never sent or was refused", c.phantoms},
		{"keys", "a key's messages come in order, at one consumer at a time", c.keys},
		{"tables", "a compacted topic has the last message of each key, and no deleted key", c.tables},
		{"transactions", "nothing aborted is read, and no commit is half done", c.transactions},
		{"key-value", "the gets, puts and compare-and-sets of a key are linearizable", c.linearizability},
		{"expiries", "a key lasts for its TTL, and then goes", c.expiries},
		{"objects", "an object reads back as it was last put, and stays deleted", c.objects},
		{"counts", "delivery counts go on across owners, up to max_deliver", c.counts},
		{"numbers", "no consumer sequence is used twice", c.consumerSequences},
		{"delays", "a delayed message is never early", c.delays},
		{"progress", fmt.Sprintf("outside faults, nothing waits over %s", c.Timeout), c.progress},
		{"faults", "every fault and operation took effect, and the cluster recovered", c.faults},
		{"crashes", "no node panics or stops by itself", c.crashes},
	}
	if c.Stall > 0 {
		claim := fmt.Sprintf("nothing waits over %s, faults included", c.Stall)
		checks = append(checks, check{"stalls", claim, c.stalls})
	}
	for _, check := range checks {
		result := Result{Name: check.name, Claim: check.claim}
		check.run(&result)
		v.Results = append(v.Results, result)
	}
	return v
}

func (c *checker) index() Verdict {
	v := Verdict{Deliveries: len(c.Deliveries)}
	c.publishes, c.subscriptions = map[Message]*Publish{}, map[Group]Subscription{}
	c.states = map[Group]map[Message]deliveryState{}
	for i := range c.Publishes {
		p := &c.Publishes[i]
		if p.Resend {
			continue
		}
		c.publishes[p.Message] = p
		v.Sent++
		switch p.Outcome {
		case Acknowledged:
			v.Acknowledged++
		case Refused:
			v.Refused++
		default:
			v.Unknown++
		}
	}
	for _, o := range c.KeyOperations {
		if o.isStoredWrite() {
			v.Acknowledged++
		}
	}
	for _, o := range c.ObjectOperations {
		if o.isStoredWrite() {
			v.Acknowledged++
		}
	}
	for _, s := range c.Subscriptions {
		c.subscriptions[s.Group], c.states[s.Group] = s, map[Message]deliveryState{}
	}
	for _, d := range c.Deliveries {
		if c.states[d.Group][d.Message].delivered {
			v.Redeliveries++
		} else {
			c.states[d.Group][d.Message] = deliveryState{delivered: true, deliveredAt: d.At}
		}
	}
	for _, a := range c.Acks {
		for _, m := range a.Messages {
			if state := c.states[a.Group][m.Message]; !state.acked {
				state.acked, state.ackedAt = true, a.Sent
				c.states[a.Group][m.Message] = state
			}
		}
	}
	c.eachWait(func(w wait) {
		if w.group == nil {
			v.LongestWait = max(v.LongestWait, w.to-w.from)
		} else {
			v.LongestDelivery = max(v.LongestDelivery, w.to-w.from)
		}
	})
	return v
}

// eachExpected visits every acknowledged message on every subscription of its topic.
func (c *checker) eachExpected(visit func(*Publish, Subscription, deliveryState)) {
	for _, s := range c.Subscriptions {
		states := c.states[s.Group]
		for i := range c.Publishes {
			if p := &c.Publishes[i]; p.Topic == s.Topic && p.Outcome == Acknowledged {
				visit(p, s, states[p.Message])
			}
		}
	}
}

func (c *checker) faults(r *Result) {
	for _, f := range c.Faults {
		r.expect(f.Error == "", func() string { return fmt.Sprintf("%s (%s): %s", f.Kind, f.Detail, f.Error) })
	}
}

func (c *checker) crashes(r *Result) {
	r.expect(len(c.Crashes) == 0, func() string { return fmt.Sprint(c.Crashes) })
}
