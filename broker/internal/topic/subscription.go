package topic

import (
	"maps"
	"time"

	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/cursor"
	"github.com/weir/weir/dispatcher"
	"github.com/weir/weir/metadata"
)

const (
	// maxSubscriptions bounds the subscriptions of a topic, readers included.
	maxSubscriptions = 10_000
	// readerGrace is how long a reader's cursor waits for the reader to come back after a seek.
	readerGrace = time.Minute
)

// subscription is a cursor, with the consumers and the dispatcher that move it. It is guarded by
// the topic's lock.
type subscription struct {
	topic    *Topic
	name     string
	settings subscriptionSettings
	cursor   *cursor.Cursor

	durable bool
	// saved says that the state log has been given the subscription, and changed that it is on
	// the list for the next commit. durableFloor is the floor that a crash would bring back.
	saved, changed bool
	durableFloor   int64
	// keepUntil lets a subscription that isn't durable outlive its last consumer.
	keepUntil time.Time

	// The dispatcher is nil until the first consumer comes.
	dispatcher *dispatcher.Dispatcher
	consumers  map[dispatcher.ConsumerID]*Consumer
	lastID     dispatcher.ConsumerID
	active     dispatcher.ConsumerID
	// pull is set, from the start, if JetStream pulls take the place of consumers.
	pull *pullConsumer

	follower  *ledger.Follower // while there are consumers, on a persistent topic
	rate      *throttle
	pumping   bool
	readSince time.Time     // when the read in flight began
	lastRead  time.Duration // how long the one before took
	timer     *time.Timer
	wakeAt    time.Time

	out     meter
	expired int64
}

// subscriptionSettings are what the state log keeps of a subscription besides its cursor.
type subscriptionSettings struct {
	Properties map[string]string `json:"properties,omitempty"`
	// Stream is the id of the stream that the subscription belongs to, if it isn't Pulsar's.
	Stream uint64        `json:"stream,omitempty"`
	Pull   *pullSettings `json:"pull,omitempty"`
}

// audience counts who is there to take messages.
func (s *subscription) audience() int { return len(s.consumers) + s.pull.waiting() }

func (t *Topic) addSubscription(name string, settings subscriptionSettings, c *cursor.Cursor, durable bool) *subscription {
	// A stored cursor may lie below the log, if a recovery skipped sequences or a loss rewound it.
	first, _ := t.Bounds()
	c.AckBelow(first)
	s := &subscription{
		topic:        t,
		name:         name,
		settings:     settings,
		cursor:       c,
		durable:      durable,
		durableFloor: c.Floor(),
		rate:         retune(nil, t.policies.SubscriptionRate),
	}
	t.subscriptions[name] = s
	s.ackGaps()
	return s
}

// ackGaps keeps the sequences that were skipped for an accepted loss out of the backlog.
func (s *subscription) ackGaps() {
	for _, gap := range s.topic.gaps.runs {
		if s.dispatcher != nil && s.pull == nil { // a pull consumer's ack may cover all before it
			s.dispatcher.Ack(gap.FromSequence, gap.ToSequence)
		} else {
			s.cursor.Ack(gap.FromSequence, gap.ToSequence)
		}
	}
}

// createSubscription makes a subscription that starts at a sequence, or at the first that is kept.
func (t *Topic) createSubscription(name string, settings subscriptionSettings, start int64, durable bool) (*subscription, error) {
	if err := checkName(InvalidRequest, "subscription", name); err != nil {
		return nil, err
	}
	if name == queueName { // A work queue made later would take it for its own.
		return nil, errorf(InvalidRequest, "the subscription name %s is kept for work queues; choose another", name)
	}
	if err := checkProperties(settings.Properties); err != nil {
		return nil, err
	}
	if len(t.subscriptions) >= maxSubscriptions {
		return nil, errorf(InvalidRequest, "topic %s has the most subscriptions allowed, %d", t.name, maxSubscriptions)
	}
	first, _ := t.Bounds()
	s := t.addSubscription(name, settings, cursor.New(max(start, first)), durable)
	t.state.subscriptionChanged(s)
	return s, nil
}

// whenDurable calls answer once the state log has the subscription as it is now, or at once if
// the subscription isn't stored.
func (s *subscription) whenDurable(answer func(error)) {
	if s.durable {
		s.topic.state.whenDurable(answer)
	} else {
		answer(nil)
	}
}

// follow tells the log that the subscription has an audience, so that the tail cache keeps
// entries for it.
func (s *subscription) follow() {
	if log, persistent := s.topic.log.(*ledger.Log); persistent && s.follower == nil {
		s.follower = log.Follow()
	}
}

// rest lets go of what only a subscription with an audience needs.
func (s *subscription) rest() {
	s.stopTimer()
	if s.follower != nil {
		s.follower.Close()
		s.follower = nil
	}
	if s.pull != nil && !s.pumping {
		s.pull.cut = nil
	}
}

func (s *subscription) remove() {
	s.pull.endPulls(PullConsumerDeleted)
	s.evictConsumers(metadata.Node{})
	s.stopTimer()
	if s.topic.subscriptions[s.name] == s {
		delete(s.topic.subscriptions, s.name)
		s.topic.state.subscriptionRemoved(s)
		s.topic.countDeletedConsumer(s)
	}
}

func (s *subscription) evictConsumers(next metadata.Node) {
	s.pull.endPulls(PullInterrupted)
	consumers := maps.Clone(s.consumers)
	clear(s.consumers) // so that none is told that it has become the active one
	for _, c := range consumers {
		c.detach()
		c.client.Closed(next)
	}
}

func (t *Topic) dropAbandonedReaders(now time.Time) {
	for _, s := range t.subscriptions {
		if !s.durable && s.pull == nil && len(s.consumers) == 0 && now.After(s.keepUntil) {
			s.remove()
		}
	}
}

// seek closes the consumers, which is how their clients learn to drop what they have queued.
func (s *subscription) seek(sequence int64) {
	s.keepUntil = time.Now().Add(readerGrace)
	s.evictConsumers(metadata.Node{})
	first, _ := s.topic.Bounds()
	if sequence = max(sequence, first); s.dispatcher != nil {
		s.dispatcher.SeekTo(sequence)
	} else {
		s.cursor.Reset(sequence)
	}
	s.ackGaps()
	s.topic.state.subscriptionChanged(s)
}

func (t *Topic) findSubscription(name string) (*subscription, error) {
	if s := t.subscriptions[name]; s != nil {
		return s, nil
	}
	return nil, errorf(SubscriptionNotFound, "topic %s has no subscription %q", t.name, name)
}
