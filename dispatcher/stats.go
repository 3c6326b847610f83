package dispatcher

import "fmt"

// Stall is the reason why a subscription isn't delivering messages that it has.
type Stall uint8

// The reasons.
const (
	// StallNone means that messages are flowing, or that all have been delivered.
	StallNone Stall = iota
	// StallNoConsumer means that no consumer is attached, or no pull is waiting.
	StallNoConsumer
	// StallNoPermits means that the consumers haven't asked for more.
	StallNoPermits
	// StallUnackedCap means that a consumer, or a Pull subscription, is at its limit of
	// unacknowledged messages.
	StallUnackedCap
	// StallSocketFull means that a consumer isn't reading from its connection.
	StallSocketFull
	// StallKeyHeld means that a key has moved, and its former owner still holds messages of it.
	StallKeyHeld
	// StallKeyUnowned means that no consumer has claimed a key's slot.
	StallKeyUnowned
	// StallDelayed means that messages are waiting for their time.
	StallDelayed
)

// String returns the reason in a few words.
func (s Stall) String() string {
	if s > StallDelayed {
		return fmt.Sprintf("Stall(%d)", uint8(s))
	}
	return [...]string{
		"not stalled", "no consumer", "no permits", "unacknowledged cap", "socket full",
		"key held by another consumer", "key claimed by no consumer", "delayed messages",
	}[s]
}

// Stall says why NextRead has nothing to read, given that the log ends at end.
func (d *Dispatcher) Stall(end int64) Stall {
	if d.cursor.Floor() >= end {
		return StallNone
	}
	if len(d.consumers) == 0 {
		return StallNoConsumer
	}
	if _, ok := d.strategy.plan(end); ok {
		return StallNone
	}
	return d.strategy.stall(end)
}

// Stats describes a subscription at one moment.
type Stats struct {
	// Unacked counts the messages that are delivered and not yet acknowledged.
	Unacked int64
	// Delayed counts the entries that are waiting for their time.
	Delayed int
	// EntriesRead counts all entries ever given to Dispatch.
	EntriesRead uint64
	Consumers   []ConsumerStats
}

// ConsumerStats describes a consumer at one moment.
type ConsumerStats struct {
	ID   ConsumerID
	Name string
	// Permits is negative if the consumer is overdrawn.
	Permits int64
	// MessagesPerEntry is the moving average by which its reads are sized.
	MessagesPerEntry float64
	// Unacked counts the messages that it holds. A pull holds none: its subscription does.
	Unacked int64
	// Delivered counts all messages ever sent to it, and Redelivered those of them whose
	// Delivery.Redeliveries was above zero.
	Delivered, Redelivered uint64
	// Ranges are the slots that a KeyShared consumer owns.
	Ranges []SlotRange
	// Stall is what would keep it from taking a message now.
	Stall Stall
}

// Stats describes the subscription and each of its consumers.
func (d *Dispatcher) Stats() Stats {
	stats := Stats{EntriesRead: d.entriesRead, Consumers: make([]ConsumerStats, len(d.consumers))}
	d.strategy.count(&stats)
	for i, c := range d.consumers {
		stats.Consumers[i] = d.consumerStats(c)
	}
	return stats
}

func (d *Dispatcher) consumerStats(c *consumer) ConsumerStats {
	stats := ConsumerStats{
		ID: c.id, Name: c.Name, Permits: c.permits, MessagesPerEntry: c.average.get(),
		Unacked: c.unacked, Delivered: c.delivered, Redelivered: c.redelivered, Stall: d.obstacle(c),
	}
	switch s := d.strategy.(type) {
	case *single:
		if c == s.active {
			stats.Unacked = d.cursor.Unacked(0, d.position)
		}
	case *shared:
		if s.keys != nil {
			stats.Ranges = s.keys.rangesOf(c)
		}
	case *puller:
		stats.MessagesPerEntry = s.average.get()
	}
	return stats
}
