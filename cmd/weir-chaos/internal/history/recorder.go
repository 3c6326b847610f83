package history

import (
	"fmt"
	"slices"
	"sync"
	"time"
)

// Recorder builds a History as it happens, and knows what is still owed. It is safe for concurrent use.
type Recorder struct {
	start time.Time

	mu           sync.Mutex
	history      History
	acknowledged int
	unanswered   map[int]struct{}          // indexes of publishes
	owed         map[Group]map[Message]int // what a subscription has yet to acknowledge, with those indexes
	served       map[string]time.Duration  // by topic, when its newest acknowledged message was sent
}

// NewRecorder starts the run's clock.
func NewRecorder() *Recorder {
	return &Recorder{start: time.Now(), unanswered: map[int]struct{}{}, owed: map[Group]map[Message]int{}, served: map[string]time.Duration{}}
}

// Now is the time since the start of the run.
func (r *Recorder) Now() time.Duration { return time.Since(r.start) }

// Subscribe declares a subscription. All but readers come before the topic's first publish.
func (r *Recorder) Subscribe(s Subscription) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.history.Subscriptions = append(r.history.Subscriptions, s)
	if !s.Reader {
		r.owed[s.Group], r.served[s.Topic] = map[Message]int{}, 0
	}
}

// Publish records a send, and returns the function that records its answer.
func (r *Recorder) Publish(p Publish) (answer func(Outcome, *ID, error)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	p.Sent, p.Outcome = r.Now(), Unanswered
	index := len(r.history.Publishes)
	r.history.Publishes = append(r.history.Publishes, p)
	r.unanswered[index] = struct{}{}
	for group, owed := range r.owed {
		if group.Topic == p.Topic {
			owed[p.Message] = index
		}
	}
	return func(outcome Outcome, id *ID, err error) {
		r.mu.Lock()
		defer r.mu.Unlock()
		p := &r.history.Publishes[index]
		p.Answered, p.Outcome, p.ID = r.Now(), outcome, id
		delete(r.unanswered, index)
		if err != nil {
			p.Error = err.Error()
		}
		if outcome == Acknowledged {
			r.acknowledged++
			r.served[p.Topic] = max(r.served[p.Topic], p.Sent)
			return
		}
		for _, owed := range r.owed {
			delete(owed, p.Message)
		}
	}
}

// Deliver records an arrival.
func (r *Recorder) Deliver(d Delivery) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.history.Deliveries = append(r.history.Deliveries, d)
}

// Ack records that an acknowledgement is about to be sent, and returns the function that records its receipt.
func (r *Recorder) Ack(group Group, messages []Message) (receipt func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	index := len(r.history.Acks)
	r.history.Acks = append(r.history.Acks, Ack{Group: group, Messages: messages, Sent: r.Now()})
	for _, m := range messages {
		delete(r.owed[group], m)
	}
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.history.Acks[index].Receipt = r.Now()
	}
}

// Fault records a fault that is over.
func (r *Recorder) Fault(f Fault) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.history.Faults = append(r.history.Faults, f)
}

// Counts returns how many messages have been acknowledged, and how many wait for an answer.
func (r *Recorder) Counts() (acknowledged, unanswered int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.acknowledged, len(r.unanswered)
}

// ServedSince returns nil once every topic has acknowledged a message that was sent after a time.
func (r *Recorder) ServedSince(since time.Duration) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for topic, sent := range r.served {
		if sent <= since {
			return fmt.Errorf("topic %s takes no writes", topic)
		}
	}
	return nil
}

// CaughtUp returns nil once all that was sent and due before a time is answered, and is consumed
// on every subscription, the unhurried ones only if asked.
func (r *Recorder) CaughtUp(before time.Duration, unhurriedToo bool) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for index := range r.unanswered {
		if p := r.history.Publishes[index]; p.Sent < before {
			return fmt.Errorf("%s has no answer", p.Message)
		}
	}
	for _, s := range r.history.Subscriptions {
		for _, index := range r.owed[s.Group] {
			if p := &r.history.Publishes[index]; max(p.Sent, p.Due) < before && (unhurriedToo || !s.Unhurried) {
				return fmt.Errorf("%s has not consumed %s", s.Group, p.Message)
			}
		}
	}
	return nil
}

// History returns what has been recorded, which later events leave unchanged.
func (r *Recorder) History() *History {
	r.mu.Lock()
	defer r.mu.Unlock()
	h := r.history
	h.Publishes, h.Acks, h.End = slices.Clone(h.Publishes), slices.Clone(h.Acks), r.Now()
	return &h
}
