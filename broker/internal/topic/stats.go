package topic

import (
	"cmp"
	"slices"
	"time"

	"github.com/weir/weir/dispatcher"
	"github.com/weir/weir/metadata"
)

// Stats describes a topic at one moment.
type Stats struct {
	Name Name
	// First and End bound the sequences that are kept, of which Messages hold one.
	First, End, Messages int64
	In, Out              Traffic
	// StoredBytes counts one copy. BacklogBytes is an estimate, for the subscription furthest behind.
	StoredBytes, BacklogBytes int64
	Ledgers                   []metadata.Ledger
	Terminated, Deduplication bool
	ProducerEpoch             uint64
	// Blocked is why the topic takes no publishes, or nil.
	Blocked error
	// Held says that no message is removed until an operator releases the topic.
	Held             bool
	WaitingProducers int
	Producers        []ProducerStats
	Subscriptions    []SubscriptionStats
}

// ProducerStats describes a producer.
type ProducerStats struct {
	ClientInfo
	Name   string
	Access Access
	Since  time.Time
	In     Traffic
}

// SubscriptionStats describes a subscription.
type SubscriptionStats struct {
	Name    string
	Durable bool
	// Type is that of its latest consumers, or empty if it has had none since the topic was loaded.
	Type       string
	Properties map[string]string
	// Floor is the first unacknowledged sequence, and Position the one at which reading goes on.
	Floor, Position int64
	// Backlog is the exact count of unacknowledged messages; BacklogBytes is an estimate.
	Backlog, BacklogBytes int64
	// Unacked counts the messages that consumers hold, and Expired those that a policy acknowledged.
	Unacked, Expired int64
	// Delayed counts the entries that wait for their time, and EntriesRead all that were read.
	Delayed     int
	EntriesRead uint64
	Out         Traffic

	// Stall is why the dispatcher isn't delivering. Otherwise Throttled may say that a rate
	// limit holds it, or Reading how long its read in flight, or else the one before, has taken.
	Stall     dispatcher.Stall
	Throttled bool
	Reading   time.Duration

	ActiveConsumer string
	Consumers      []ConsumerStats
}

// ConsumerStats describes a consumer.
type ConsumerStats struct {
	dispatcher.ConsumerStats
	ClientInfo
	Since time.Time
	Out   Traffic
}

// Stats describes the topic. Producers and subscriptions are in the order of their names.
func (t *Topic) Stats() Stats {
	t.mu.Lock()
	defer t.mu.Unlock()
	ledgers := t.log.Ledgers()
	stats := Stats{
		Name:             t.name,
		In:               t.in.Traffic,
		Out:              t.out.Traffic,
		StoredBytes:      bytesFrom(ledgers, 0),
		BacklogBytes:     bytesFrom(ledgers, t.backlogFloor()),
		Ledgers:          ledgers,
		Terminated:       t.facts.Terminated,
		Deduplication:    t.dedup != nil,
		ProducerEpoch:    t.facts.ProducerEpoch,
		Blocked:          t.publishBlocker(time.Now()),
		Held:             t.upkeep.held,
		WaitingProducers: len(t.waitingProducers),
	}
	stats.First, stats.End = t.Bounds()
	stats.Messages = t.gaps.messages(stats.First, stats.End)
	for _, p := range t.producers {
		stats.Producers = append(stats.Producers, ProducerStats{
			ClientInfo: p.options.Info, Name: p.Name(), Access: p.options.Access, Since: p.since, In: p.in.Traffic,
		})
	}
	for _, s := range t.subscriptions {
		stats.Subscriptions = append(stats.Subscriptions, s.stats(ledgers))
	}
	slices.SortFunc(stats.Producers, func(a, b ProducerStats) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortFunc(stats.Subscriptions, func(a, b SubscriptionStats) int { return cmp.Compare(a.Name, b.Name) })
	return stats
}

func (s *subscription) stats(ledgers []metadata.Ledger) SubscriptionStats {
	first, end := s.topic.Bounds()
	floor := s.cursor.NextUnacked(first)
	stats := SubscriptionStats{
		Name:         s.name,
		Durable:      s.durable,
		Properties:   s.settings.Properties,
		Floor:        floor,
		Position:     floor,
		Backlog:      s.cursor.Unacked(floor, end),
		BacklogBytes: bytesFrom(ledgers, floor),
		Expired:      s.expired,
		Out:          s.out.Traffic,
		Throttled:    s.throttled(time.Now()) > 0,
	}
	if !s.readSince.IsZero() {
		stats.Reading = max(time.Since(s.readSince), s.lastRead)
	}
	if s.dispatcher == nil {
		if stats.Backlog > 0 {
			stats.Stall = dispatcher.StallNoConsumer
		}
		return stats
	}
	d := s.dispatcher.Stats()
	stats.Type, stats.Position, stats.Stall = s.dispatcher.Type().String(), s.dispatcher.Position(), s.dispatcher.Stall(end)
	stats.Unacked, stats.Delayed, stats.EntriesRead = d.Unacked, d.Delayed, d.EntriesRead
	for _, consumer := range d.Consumers {
		if c := s.consumers[consumer.ID]; c != nil {
			stats.Consumers = append(stats.Consumers, ConsumerStats{ConsumerStats: consumer, ClientInfo: c.info, Since: c.since, Out: c.out.Traffic})
		}
	}
	if active := s.consumers[s.active]; active != nil {
		stats.ActiveConsumer = active.name
	}
	return stats
}

// Stats describes the consumer and its subscription. The first is zero once it is closed.
func (c *Consumer) Stats() (ConsumerStats, SubscriptionStats) {
	t := c.Topic()
	t.mu.Lock()
	defer t.mu.Unlock()
	stats := c.subscription.stats(t.log.Ledgers())
	for _, consumer := range stats.Consumers {
		if consumer.ID == c.id {
			return consumer, stats
		}
	}
	return ConsumerStats{}, stats
}

// Totals describes all topics of a node together. The counts of traffic never fall.
type Totals struct {
	Topics, Producers, Subscriptions, Consumers int
	// Backlog sums the unacknowledged messages of the durable subscriptions.
	Backlog                int64
	MessagesIn, BytesIn    int64
	MessagesOut, BytesOut  int64
	EntriesRead, BytesRead int64
}

// Totals sums up the topics that this node is serving.
func (s *Service) Totals() Totals {
	totals := Totals{
		MessagesIn: s.totals.in.count.Load(), BytesIn: s.totals.in.bytes.Load(),
		MessagesOut: s.totals.out.count.Load(), BytesOut: s.totals.out.bytes.Load(),
		EntriesRead: s.totals.read.count.Load(), BytesRead: s.totals.read.bytes.Load(),
	}
	for _, t := range s.Loaded() {
		t.mu.Lock()
		first, end := t.Bounds()
		totals.Topics++
		totals.Producers += len(t.producers)
		totals.Subscriptions += len(t.subscriptions)
		for _, subscription := range t.subscriptions {
			totals.Consumers += len(subscription.consumers)
			if subscription.durable {
				totals.Backlog += subscription.cursor.Unacked(first, end)
			}
		}
		t.mu.Unlock()
	}
	return totals
}
