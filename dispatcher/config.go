package dispatcher

import (
	"fmt"
	"time"

	"github.com/weir/weir/cursor"
)

// Type is the way in which a subscription shares messages among its consumers.
type Type uint8

// The subscription types.
const (
	// Exclusive admits one consumer, which gets everything in order.
	Exclusive Type = iota
	// Shared deals entries in rotation among the consumers of the best priority that can take one.
	Shared
	// Failover sends everything, in order, to one active consumer while the others stand by.
	Failover
	// KeyShared sends the entries of each key, in order, to the consumer that owns its slot.
	KeyShared
	// Pull serves requests for a number of messages, first come first served. Each request is a
	// consumer, and what it took stays out until it is acknowledged or its time runs out.
	Pull
)

// String returns the name that Pulsar gives the type, or "Pull".
func (t Type) String() string {
	if t > Pull {
		return fmt.Sprintf("Type(%d)", uint8(t))
	}
	return [...]string{"Exclusive", "Shared", "Failover", "Key_Shared", "Pull"}[t]
}

// Config describes a subscription. A limit that is zero or negative takes its default.
type Config struct {
	Type Type
	// Cursor is required. While the dispatcher is in use, change the cursor only through it.
	Cursor *cursor.Cursor
	// Partition is the topic's index among its partitions, if it is one. Failover uses it to
	// spread partitions over consumers.
	Partition int

	// MaxReadEntries caps one read. The default is 500.
	MaxReadEntries int
	// MaxUnacked is the number of unacknowledged messages at which a Shared or KeyShared
	// consumer gets no more. The default is 50,000.
	MaxUnacked int
	// LookAhead is the number of entries that may wait for a particular consumer or key, at about
	// 100 bytes each. At the limit nothing new is read until some have gone. The default is 100,000.
	LookAhead int
	// MaxDelayed is the number of entries that may wait for their time, at about 20 bytes each.
	// At the limit nothing new is read until some are due. The default is 2,000,000.
	MaxDelayed int
	// ImpreciseReads asks for one entry for each permit, whatever entries hold. It exists to
	// measure what precise sizing saves.
	ImpreciseReads bool

	// Pull applies to that type only.
	Pull PullConfig
}

func (c Config) withDefaults() Config {
	c.Partition = max(c.Partition, 0)
	c.MaxReadEntries = positiveOr(c.MaxReadEntries, 500)
	c.MaxUnacked = positiveOr(c.MaxUnacked, 50_000)
	c.LookAhead = positiveOr(c.LookAhead, 100_000)
	c.MaxDelayed = positiveOr(c.MaxDelayed, 2_000_000)
	return c
}

// AckPolicy says what an acknowledgement means to a Pull subscription.
type AckPolicy uint8

// The acknowledgement policies.
const (
	// AckExplicit needs an acknowledgement for each message.
	AckExplicit AckPolicy = iota
	// AckAll lets an acknowledgement cover every earlier message too.
	AckAll
	// AckNone counts a message as acknowledged once it is delivered.
	AckNone
)

// PullConfig describes a Pull subscription. A limit that is zero or negative takes its default.
type PullConfig struct {
	AckPolicy AckPolicy
	// AckWait is how long a message stays out before it is delivered again. The default is 30 s.
	AckWait time.Duration
	// MaxDeliver is the number of deliveries after which a message that comes back is given up
	// and counts as acknowledged. The default is no limit.
	MaxDeliver int
	// MaxAckPending is the number of unacknowledged messages at which only redeliveries go out.
	// The default is 1,000,000.
	MaxAckPending int
	// LastConsumerSeq is the last consumer sequence already used, for a subscription that resumes.
	LastConsumerSeq int64
}

func (c PullConfig) withDefaults() PullConfig {
	c.AckWait = min(positiveOr(c.AckWait, 30*time.Second), maxWait)
	c.MaxAckPending = positiveOr(c.MaxAckPending, 1_000_000)
	return c
}

func positiveOr[T int | time.Duration](value, fallback T) T {
	if value > 0 {
		return value
	}
	return fallback
}
