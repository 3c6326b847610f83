package topic

import (
	"sync/atomic"
	"time"

	"github.com/weir/weir/broker/internal/latency"
)

// Traffic is what has passed since a topic was loaded or a client attached, and how fast it
// passed between the last two sweeps.
type Traffic struct {
	Messages, Bytes       int64
	MessageRate, ByteRate float64
}

// meter measures Traffic under its owner's lock.
type meter struct {
	Traffic
	lastMessages, lastBytes int64
}

func (m *meter) add(messages, bytes int) {
	m.Messages += int64(messages)
	m.Bytes += int64(bytes)
}

func (m *meter) sample(elapsed time.Duration) {
	m.MessageRate = float64(m.Messages-m.lastMessages) / elapsed.Seconds()
	m.ByteRate = float64(m.Bytes-m.lastBytes) / elapsed.Seconds()
	m.lastMessages, m.lastBytes = m.Messages, m.Bytes
}

func (m *meter) idle() bool { return m.MessageRate == 0 && m.Messages == m.lastMessages }

// totals count for the whole node, and so never fall when a topic leaves.
type totals struct {
	in, out counter
	// read is what subscriptions have fetched from their logs, in entries and bytes.
	read         counter
	publishTimes latency.Histogram
	dedup        dedupCounters
}

// PublishTimes counts how long entries took from their append until a quorum had synced them.
func (s *Service) PublishTimes() *latency.Histogram { return &s.totals.publishTimes }

type counter struct{ count, bytes atomic.Int64 }

func (c *counter) add(count, bytes int) {
	c.count.Add(int64(count))
	c.bytes.Add(int64(bytes))
}
