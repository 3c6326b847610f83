package topic

import (
	"context"
	"math"
	"sort"
	"time"

	"github.com/weir/weir/cursor"
	"github.com/weir/weir/metadata"
)

// A stream's limits, retention and purges all do one thing: they move the topic's start up, which
// acknowledges what lies below for every subscription. The log is trimmed once that is durable.

// queueName is the subscription in which a work queue records what its consumers have
// acknowledged. Their own cursors can't say: those also pass what is filtered out or given up.
// No consumer can have a name with a dot.
const queueName = "$JS.workqueue"

var errQueueRecord = errorf(InvalidRequest, "subscription %s is the work queue's record of what is done, and can't be deleted or moved", queueName)

// queue returns a work queue's record of what is done, or nil for any other topic.
func (t *Topic) queue() *subscription {
	if t.stream == nil || t.stream.Retention != metadata.KeepUntilDone {
		return nil
	}
	s := t.subscriptions[queueName]
	if s == nil {
		first, _ := t.Bounds()
		s = t.addSubscription(queueName, subscriptionSettings{Stream: t.stream.ID}, cursor.New(first), true)
		t.state.subscriptionChanged(s)
	}
	return s
}

// usage returns what the stream holds below a sequence.
func (t *Topic) usage(end int64) (messages, bytes int64) {
	first, _ := t.Bounds()
	messages, bytes = t.gaps.messages(first, end), t.stream.sizes.offset(end)-t.stream.sizes.offset(first)
	if q := t.queue(); q != nil && messages > 0 {
		left := q.cursor.Unacked(first, end)
		if limit := t.stream.MaxBytes; limit > 0 && bytes > limit { // an average could be on the wrong side of it
			_, bytes = t.stream.sizes.newest(q.cursor, end, math.MaxInt64)
			return left, bytes
		}
		return left, scale(bytes, left, messages)
	}
	return messages, bytes
}

// checkRoom says why the stream can't grow to that size, or returns nil.
func (s *stream) checkRoom(messages, bytes int64) error {
	switch {
	case s.Discard != metadata.DiscardNew:
	case s.MaxMessages > 0 && messages > s.MaxMessages:
		return Refusef(StreamFull, "maximum messages exceeded")
	case s.MaxBytes > 0 && bytes > s.MaxBytes:
		return Refusef(StreamFull, "maximum bytes exceeded")
	}
	return nil
}

// streamFull holds Pulsar producers while a stream that discards new messages has no room.
func (t *Topic) streamFull() error {
	if t.stream == nil || t.stream.Discard != metadata.DiscardNew {
		return nil
	}
	messages, bytes := t.usage(t.stream.sizes.end())
	if err := t.stream.checkRoom(messages+1, bytes+1); err != nil {
		return errorf(QuotaHeld, "stream %s is full: %v", t.stream.Name, err)
	}
	return nil
}

// applyLimits lets go of what retention doesn't keep, and of what is over the count or the size.
func (t *Topic) applyLimits() {
	s := t.stream
	if s == nil || t.stopped != nil || t.upkeep.held {
		return
	}
	_, end := t.Bounds()
	q := t.queue()
	if s.Retention != metadata.KeepWithinLimits {
		wanted := end
		for _, sub := range t.subscriptions {
			if q == nil || sub.durable && sub.pull == nil {
				wanted = min(wanted, sub.cursor.Floor())
			}
		}
		t.startAt(wanted)
	}
	if s.Discard != metadata.DiscardOld || s.MaxMessages <= 0 && s.MaxBytes <= 0 {
		return
	}
	messages, bytes := t.usage(end)
	if s.MaxMessages > 0 && messages > s.MaxMessages {
		t.startAt(t.startOfLastMessages(s.MaxMessages, end))
		_, bytes = t.usage(end)
	}
	if s.MaxBytes <= 0 || bytes <= s.MaxBytes {
		return
	}
	var keep int64
	if q != nil {
		keep, _ = s.sizes.newest(q.cursor, end, s.MaxBytes)
	} else {
		keep = t.gaps.messages(s.sizes.sequence(s.sizes.offset(end)-s.MaxBytes), end)
	}
	// Sizes are guesses within the ledger that has yet to be measured, but all of it may go.
	if start := t.startOfLastMessages(keep, end); start >= s.sizes.rough {
		t.startAt(start)
	}
}

// startOfLastMessages returns the sequence from which that many messages are left below end.
func (t *Topic) startOfLastMessages(count, end int64) int64 {
	q, counted := t.queue(), t.gaps.messages
	if q != nil { // what is done doesn't count
		counted = q.cursor.Unacked
	} else if len(t.gaps.runs) == 0 {
		return end - count
	}
	first, _ := t.Bounds()
	return first + int64(sort.Search(int(end-first), func(i int) bool { return counted(first+int64(i), end) <= count }))
}

// startAt makes a sequence the first that anyone can read, unless the topic is held.
func (t *Topic) startAt(sequence int64) {
	if first, _ := t.Bounds(); sequence <= first || t.upkeep.held {
		return
	}
	t.start.Store(sequence)
	t.facts.Start = sequence
	t.state.factsChanged()
	t.stream.sizes.dropBelow(sequence)
	for _, s := range t.subscriptions {
		s.expireBelow(sequence)
	}
}

// streamNeedsUpkeep reports whether measuring or trimming could find something to do.
func (t *Topic) streamNeedsUpkeep() bool {
	if t.stream == nil {
		return false
	}
	stored, _ := t.log.Bounds()
	first, _ := t.Bounds()
	return stored < first || t.stream.MaxBytes > 0 && t.stream.sizes.rough > 0
}

// sweepStream is the part of the sweep that needs no waiting.
func (t *Topic) sweepStream(now time.Time) {
	if t.stream == nil {
		return
	}
	for _, s := range t.subscriptions {
		if s.pull != nil {
			s.pull.sweep(now)
		}
	}
	t.stream.ids.forget(t.service.config.Clock.Uptime() - t.stream.DuplicateWindow)
	t.applyLimits()
}

// limitStreamAge applies a stream's max_age.
func (t *Topic) limitStreamAge(ctx context.Context) error {
	t.mu.Lock()
	s := t.stream
	if s == nil || s.MaxAge <= 0 {
		t.mu.Unlock()
		return nil
	}
	config := s.Stream
	t.mu.Unlock()

	first, _ := t.Bounds()
	start, err := t.firstYounger(ctx, first, config.MaxAge, &s.oldest)
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.stopped == nil && t.stream == s && s.Stream == config {
		t.startAt(start)
	}
	return err
}

// measureStream reads the sizes that max_bytes needs after a load, and applies the limits.
func (t *Topic) measureStream(ctx context.Context) error {
	t.mu.Lock()
	s := t.stream
	if s == nil || s.MaxBytes <= 0 || s.sizes.rough == 0 {
		t.mu.Unlock()
		return nil
	}
	rough := s.sizes.rough
	t.mu.Unlock()

	first, _ := t.Bounds()
	measured, err := t.measure(ctx, first, rough)
	t.mu.Lock()
	defer t.mu.Unlock()
	if err == nil && t.stream == s {
		s.sizes.refine(measured)
		t.applyLimits()
	}
	return err
}

// Purge says which messages to drop.
type Purge struct {
	// Keep, if it is positive, is how many of the newest stay. Otherwise those below Before go.
	Before, Keep int64
	// Filter must take every subject, the stream's former ones too, since a log has no holes.
	Filter string
}

// PurgeStream drops messages for every subscription, durably, and returns their number.
func (t *Topic) PurgeStream(ctx context.Context, p Purge) (purged int64, err error) {
	if err := t.catchUp(ctx); err != nil {
		return 0, err
	}
	err = t.update(ctx, func() error {
		switch {
		case t.stream == nil:
			return errNoStream
		case t.stream.DenyPurge:
			return Refusef(PurgeDenied, "stream purge not permitted")
		case t.upkeep.held:
			return Refusef(PurgeDenied, "%s", HoldNotice(t.name))
		case p.Filter != "" && p.Filter != ">":
			return Refusef(Unsupported, "purging by subject is not supported")
		}
		_, end := t.Bounds()
		before, _ := t.usage(end)
		if p.Keep > 0 {
			t.startAt(t.startOfLastMessages(p.Keep, end))
		} else {
			t.startAt(min(p.Before, end))
		}
		t.applyLimits()
		after, _ := t.usage(end)
		purged = before - after
		return nil
	})
	return purged, err
}

// scale returns value*part/whole, rounded down, without overflow.
func scale(value, part, whole int64) int64 {
	return int64(math.Floor(float64(value) * float64(part) / float64(whole)))
}
