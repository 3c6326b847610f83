package history

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
)

// Recorder builds a History during a run, and tracks the outstanding answers and acks. It is safe for concurrent use.
type Recorder struct {
	start time.Time

	mu           sync.Mutex
	history      History
	acknowledged int
	unanswered   map[int]struct{}          // indexes of publishes
	unacked      map[Group]map[Message]int // what a subscription has yet to acknowledge, with those indexes
	served       map[string]time.Duration  // by topic, when its newest acknowledged message was sent
}

// NewRecorder starts the run's clock.
func NewRecorder() *Recorder {
	return &Recorder{
		start: time.Now(), unanswered: map[int]struct{}{},
		unacked: map[Group]map[Message]int{}, served: map[string]time.Duration{},
	}
}

// Now is the time since the start of the run.
func (r *Recorder) Now() time.Duration { return time.Since(r.start) }

// Subscribe declares a subscription, if it is new. Unless it is a reader, call this before the topic's first publish.
func (r *Recorder) Subscribe(s Subscription) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if slices.Contains(r.history.Subscriptions, s) {
		return
	}
	r.history.Subscriptions = append(r.history.Subscriptions, s)
	if s.Reader {
		return
	}
	r.unacked[s.Group] = map[Message]int{}
	if !s.Interrupted {
		r.served[s.Topic] = 0
	}
}

// Publish records a send, and returns the function that records its answer. Only the first answer counts.
func (r *Recorder) Publish(p Publish) (answer func(Outcome, *ID, error)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	p.Sent, p.Outcome = r.Now(), Unanswered
	index := len(r.history.Publishes)
	r.history.Publishes = append(r.history.Publishes, p)
	r.unanswered[index] = struct{}{}
	for group, unacked := range r.unacked {
		if group.Topic == p.Topic && !p.Resend {
			unacked[p.Message] = index
		}
	}
	return func(outcome Outcome, id *ID, err error) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.answer(index, outcome, id, err)
	}
}

func (r *Recorder) answer(index int, outcome Outcome, id *ID, err error) {
	p := &r.history.Publishes[index]
	if p.Outcome != Unanswered {
		return
	}
	p.Answered, p.Outcome, p.ID = r.Now(), outcome, id
	delete(r.unanswered, index)
	if err != nil {
		p.Error = err.Error()
	}
	if outcome == Acknowledged {
		r.acknowledged++
		if sent, expected := r.served[p.Topic]; expected {
			r.served[p.Topic] = max(sent, p.Sent)
		}
	} else if !p.Resend {
		for _, unacked := range r.unacked {
			delete(unacked, p.Message)
		}
	}
}

// Abandon gives a topic's unanswered publishes the outcome Unknown, because their producers have been closed.
func (r *Recorder) Abandon(topic string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for index := range r.unanswered {
		if r.history.Publishes[index].Topic == topic {
			r.answer(index, Unknown, nil, errors.New("its producer was closed"))
		}
	}
}

// Delete records that a topic is about to be deleted, and returns the function that records the answer.
// After the answer, the topic's subscriptions are no longer expected to get what was sent before.
func (r *Recorder) Delete(topic string) (answered func()) {
	return r.begin(&r.history.Deletions, topic, func() {
		for group, unacked := range r.unacked {
			if group.Topic == topic {
				clear(unacked)
			}
		}
	})
}

// Undeduplicate records that a topic's deduplication may be off from now on. It returns the function
// that records the answer to the request that turns it on.
func (r *Recorder) Undeduplicate(topic string) (turnedOn func()) {
	return r.begin(&r.history.Undeduplicated, topic, func() {})
}

// begin adds a period that lasts until end is called. end also calls onEnd, with the lock held.
func (r *Recorder) begin(periods *[]Period, topic string, onEnd func()) (end func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	index := len(*periods)
	*periods = append(*periods, Period{Topic: topic, From: r.Now(), To: Forever})
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		(*periods)[index].To = r.Now()
		onEnd()
	}
}

// Deliver records an arrival. A poison message counts as consumed from then on, since it gets no ack.
func (r *Recorder) Deliver(d Delivery) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.history.Deliveries = append(r.history.Deliveries, d)
	if index, found := r.unacked[d.Group][d.Message]; found && r.history.Publishes[index].Poisons == d.Name {
		delete(r.unacked[d.Group], d.Message)
	}
}

// Ack records that an acknowledgement is about to be sent, and returns the function that records its receipt.
func (r *Recorder) Ack(group Group, messages []Copy) (receipt func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	index := len(r.history.Acks)
	r.history.Acks = append(r.history.Acks, Ack{Group: group, Messages: messages, Sent: r.Now()})
	for _, m := range messages {
		delete(r.unacked[group], m.Message)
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

// CaughtUp returns nil once every message that was sent and due before a time has been answered, and has been consumed
// on every subscription. Unhurried subscriptions count only if unhurriedToo is set.
func (r *Recorder) CaughtUp(before time.Duration, unhurriedToo bool) error {
	return r.caughtUp(before, unhurriedToo, func(string) bool { return true })
}

// TopicCaughtUp is CaughtUp for all subscriptions of one topic.
func (r *Recorder) TopicCaughtUp(topic string, before time.Duration) error {
	return r.caughtUp(before, true, func(other string) bool { return other == topic })
}

func (r *Recorder) caughtUp(before time.Duration, unhurriedToo bool, matters func(topic string) bool) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for index := range r.unanswered {
		if p := r.history.Publishes[index]; p.Sent < before && matters(p.Topic) {
			return fmt.Errorf("%s has no answer", p.Message)
		}
	}
	for _, s := range r.history.Subscriptions {
		if s.Unhurried && !unhurriedToo || !matters(s.Topic) {
			continue
		}
		for _, index := range r.unacked[s.Group] {
			if p := &r.history.Publishes[index]; max(p.Sent, p.Due) < before {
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
	h.Deletions, h.Undeduplicated = slices.Clone(h.Deletions), slices.Clone(h.Undeduplicated)
	h.KeyOperations = slices.Clone(h.KeyOperations)
	return &h
}
