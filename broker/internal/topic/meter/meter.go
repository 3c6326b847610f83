// Package meter counts the messages that pass a topic, a client or a node.
//
// Invariant: counts never fall.
package meter

import (
	"sync/atomic"
	"time"

	"github.com/weir/weir/broker/internal/latency"
)

// Traffic is what has passed since a topic was loaded or a client attached, and how fast it
// passed between the last two ticks.
type Traffic struct {
	Messages, Bytes       int64
	MessageRate, ByteRate float64
}

// Meter measures Traffic under its owner's lock.
type Meter struct {
	Traffic
	lastMessages, lastBytes int64
}

// Add counts what has passed.
func (m *Meter) Add(messages, bytes int) {
	m.Messages += int64(messages)
	m.Bytes += int64(bytes)
}

// Sample sets the rates from what has passed since the last call.
func (m *Meter) Sample(elapsed time.Duration) {
	m.MessageRate = float64(m.Messages-m.lastMessages) / elapsed.Seconds()
	m.ByteRate = float64(m.Bytes-m.lastBytes) / elapsed.Seconds()
	m.lastMessages, m.lastBytes = m.Messages, m.Bytes
}

// Idle reports whether nothing has passed since the call of Sample before the last.
func (m *Meter) Idle() bool { return m.MessageRate == 0 && m.Messages == m.lastMessages }

// Counters count for all the topics of a node, and never fall when a topic leaves.
type Counters struct {
	// In and Out count messages. Read counts the entries that subscriptions have read from their logs.
	In, Out, Read Counter
	// PublishTimes counts how long entries took from their append until a quorum had synced them.
	PublishTimes latency.Histogram
}

// Counter counts things and their bytes.
type Counter struct{ Count, Bytes atomic.Int64 }

// Add counts more.
func (c *Counter) Add(count, bytes int) {
	c.Count.Add(int64(count))
	c.Bytes.Add(int64(bytes))
}
