package jetstream

import (
	"context"
	"time"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/dispatcher"
	"github.com/weir/weir/metadata"
)

// This file makes a consumer the topic.Sink of its subscription.

func (c *consumer) Clients() int { return c.pulls.Len() }

// DispatchTime is not the time of day, since ack waits are durations.
func (c *consumer) DispatchTime(now time.Time) time.Time { return now }

// NothingToRead ends the pulls that don't wait.
func (c *consumer) NothingToRead() {
	var finished []*Pull
	for _, pull := range c.pulls.Scan {
		if pull.NoWait && !pull.blocked && (pull.served || pull.Expires == 0) {
			finished = append(finished, pull)
		}
	}
	for _, pull := range finished {
		pull.end(PullDry)
	}
}

// Tick lets go of what only a busy consumer needs, and deletes one that has been idle too long.
func (c *consumer) Tick(time.Duration) {
	idle := c.now().Sub(c.usedAt)
	if c.Clients() > 0 || c.Pumping() || idle < topic.TickInterval {
		return
	}
	c.releaseCaches()
	if c.dispatcher.PullInfo().AckPending > 0 {
		idle -= min(idle, c.config().AckWait) // Its client may be at work on them.
	}
	if limit := c.config().IdleLimit; limit > 0 && idle > limit {
		c.Remove()
	}
}

// needsTicks reports whether Tick may yet release something, or delete the consumer.
func (c *consumer) needsTicks() bool {
	recent := c.now().Sub(c.usedAt) < 2*topic.TickInterval
	return recent || c.config().IdleLimit > 0
}

func (c *consumer) Evict(metadata.Node) {
	reason := PullInterrupted
	if t := c.stream.handle.topic; c.Clients() > 0 && configOf(t.Env(), t.Name()) == nil {
		reason = PullConsumerDeleted
	}
	c.endPulls(reason)
}

func (c *consumer) Removed() {
	c.endPulls(PullConsumerDeleted)
	c.stream.handle.countDeletedConsumer(c.stream.topic, c.saved)
}

func (c *consumer) endPulls(reason PullEnd) {
	for _, pull := range c.pulls.Values() {
		pull.end(reason)
	}
	c.ahead = nil
	c.releaseCaches()
}

func (c *consumer) releaseCaches() {
	c.Unfollow()
	if !c.Pumping() {
		c.cut = nil
	}
}

// Prepare unpacks the entries, and counts ahead for a filter. It runs without the lock.
func (c *consumer) Prepare(ctx context.Context, entries []entry.Entry) func(dispatcher.Read) {
	var u unpacker
	var filtered bool
	var all []*unpacked
	h := c.stream.handle
	err := h.with(func(s *lockedStream) error {
		u, filtered = s.unpacker(), len(c.filters) > 0
		return nil
	})
	if err == nil {
		all = u.all(entries, c.cut)
	}
	if filtered {
		h.countAhead(ctx, c, all, readsAhead)
	}
	return func(read dispatcher.Read) { c.deliver(read, all) }
}

// deliver gives the waiting pulls what they can take of entries.
func (c *consumer) deliver(read dispatcher.Read, entries []*unpacked) {
	c.blockFull()
	now := c.now()
	deliveries := c.dispatcher.Dispatch(read, c.describe(now, entries), now)
	pending := c.pending()
	for _, d := range deliveries {
		if d.Redeliveries == 0 {
			pending += int64(d.Messages)
		}
	}
	messages, bytes := 0, 0
	for _, d := range deliveries {
		pull, _ := c.pulls.Get(d.Consumer)
		e := entries[d.Index]
		if d.Redeliveries == 0 {
			pending -= int64(d.Messages)
		}
		pull.served, c.delivered = true, c.delivered.with(e.Time().UnixNano())
		run := Run{
			Messages: e.messages[d.First-e.First():][:d.Messages], Sequence: d.First, ConsumerSequence: d.ConsumerSeq,
			Deliveries: d.Redeliveries + 1, Time: e.Time(), Pending: pending, Mark: c.mark,
		}
		if !pull.Client.Deliver(run) {
			pull.blocked = true
			c.dispatcher.SetWritable(pull.id, false)
		}
		messages, bytes = messages+d.Messages, bytes+len(e.Body())*d.Messages/e.Count()
		c.cut = nil
		if d.First+int64(d.Messages) < e.End() {
			c.cut = e
		}
	}
	for _, f := range c.dispatcher.Finished() {
		if pull, _ := c.pulls.Get(f.Consumer); f.OutOfBytes {
			pull.end(PullOutOfBytes)
		} else {
			pull.end(PullFilled)
		}
	}
	c.Sent(now, messages, bytes)
}

// describe adds to the subscription's description what a filter excludes, and the sizes if a pull limits its bytes.
func (c *consumer) describe(now time.Time, entries []*unpacked) []dispatcher.Entry {
	var sizer PullClient
	for _, pull := range c.pulls.Scan {
		if pull.MaxBytes > 0 {
			sizer = pull.Client
		}
	}
	stored := make([]entry.Entry, len(entries))
	for i, e := range entries {
		stored[i] = e.Entry
	}
	described := c.Describe(now, stored)
	for i := range described {
		described[i].Excluded = c.excluded(entries[i])
		if sizer == nil {
			continue
		}
		described[i].Sizes = make([]int32, described[i].Count)
		for j := range entries[i].messages {
			described[i].Sizes[j] = int32(sizer.Size(&entries[i].messages[j]))
		}
	}
	return described
}
