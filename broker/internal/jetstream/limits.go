package jetstream

import (
	"context"
	"math"
	"sort"

	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/metadata"
)

// A stream's limits, retention and purges all do one thing: they move the topic's start up, which
// acknowledges what lies below for every subscription. The log is trimmed once that is durable.

// queueName is the subscription in which a work queue records what its consumers have
// acknowledged. Their own cursors can't say: those also pass what is filtered out or given up.
// No consumer can have a name with a dot.
const queueName = "$JS.workqueue"

// queue returns a work queue's record of what is done, or nil for any other stream.
func (s *lockedStream) queue() *topic.Subscription {
	if s.Retention != metadata.KeepUntilDone {
		return nil
	}
	q := s.topic.Subscriptions.Get(queueName)
	if q == nil {
		q = s.topic.Subscriptions.Add(queueName, 0, true)
		q.Extra.Fields = &subscriptionFields{Stream: s.ID}
	}
	return q
}

// usage returns what the stream holds below a sequence.
func (s *lockedStream) usage(end int64) (messages, bytes int64) {
	first, _ := s.view.Bounds()
	messages, bytes = s.view.Count(first, end), s.sizes.offset(end)-s.sizes.offset(first)
	q := s.queue()
	if q == nil || messages <= 0 {
		return messages, bytes
	}
	left := q.Cursor().Unacked(first, end)
	if s.MaxBytes > 0 && bytes > s.MaxBytes { // An average could be on the wrong side of the limit.
		_, bytes = s.sizes.newest(q.Cursor(), end, math.MaxInt64)
		return left, bytes
	}
	return left, scale(bytes, left, messages)
}

// checkRoom says why the stream can't grow to that size, or returns nil.
func (s *lockedStream) checkRoom(messages, bytes int64) error {
	switch {
	case s.Discard != metadata.DiscardNew:
	case s.MaxMessages > 0 && messages > s.MaxMessages:
		return errkind.StreamFull.Errorf("maximum messages exceeded")
	case s.MaxBytes > 0 && bytes > s.MaxBytes:
		return errkind.StreamFull.Errorf("maximum bytes exceeded")
	}
	return nil
}

// checkFull fails if the stream has no room for even the smallest message.
func (s *lockedStream) checkFull() error {
	if s.Discard != metadata.DiscardNew {
		return nil
	}
	messages, bytes := s.usage(s.sizes.end())
	if err := s.checkRoom(messages+1, bytes+1); err != nil {
		return errkind.QuotaHeld.Errorf("stream %s is full: %v", s.Name, err)
	}
	return nil
}

// applyLimits removes what retention doesn't keep, and what is over the count or the size.
func (s *lockedStream) applyLimits() {
	if s.topic.Stopped() != nil || s.topic.State.Held() {
		return
	}
	_, end := s.view.Bounds()
	q := s.queue()
	if s.Retention != metadata.KeepWithinLimits {
		wanted := end
		for sub := range s.topic.Subscriptions.All {
			if q == nil || sub.Durable() && consumerOf(sub) == nil {
				wanted = min(wanted, sub.Cursor().Floor())
			}
		}
		s.startAt(wanted)
	}
	if s.Discard != metadata.DiscardOld || s.MaxMessages <= 0 && s.MaxBytes <= 0 {
		return
	}
	messages, bytes := s.usage(end)
	if s.MaxMessages > 0 && messages > s.MaxMessages {
		s.startAt(s.startOfLastMessages(s.MaxMessages, end))
		_, bytes = s.usage(end)
	}
	if s.MaxBytes <= 0 || bytes <= s.MaxBytes {
		return
	}
	var keep int64
	if q != nil {
		keep, _ = s.sizes.newest(q.Cursor(), end, s.MaxBytes)
	} else {
		keep = s.view.Count(s.sizes.sequence(s.sizes.offset(end)-s.MaxBytes), end)
	}
	// Sizes are guesses within the ledger that has yet to be measured, but all of it may go.
	if start := s.startOfLastMessages(keep, end); start >= s.sizes.rough {
		s.startAt(start)
	}
}

// startOfLastMessages returns the sequence from which that many messages are left below end.
func (s *lockedStream) startOfLastMessages(count, end int64) int64 {
	counted := s.view.Count
	if q := s.queue(); q != nil { // What is done doesn't count.
		counted = q.Cursor().Unacked
	} else if len(s.view.Gaps()) == 0 {
		return end - count
	}
	first, _ := s.view.Bounds()
	fits := func(i int) bool { return counted(first+int64(i), end) <= count }
	return first + int64(sort.Search(int(end-first), fits))
}

func (s *lockedStream) startAt(sequence int64) {
	if s.topic.StartAt(sequence) {
		s.sizes.dropBelow(sequence)
	}
}

// limitAge applies max_age, if the topic is a stream.
func (h *Stream) limitAge(ctx context.Context) (err error) {
	t := h.topic.Lock()
	defer t.Unlock()
	s := h.current
	if s == nil || s.MaxAge <= 0 {
		return nil
	}
	config := s.Stream
	start, _ := s.view.Bounds()
	t.Unlocked(func() { start, err = s.view.FirstYounger(ctx, start, config.MaxAge, &s.oldest) })
	if t.Stopped() == nil && h.current == s && s.Stream == config {
		s.startAt(start)
	}
	return err
}

// measure reads the sizes that max_bytes needs after a load, and applies the limits, if the topic is a stream.
func (h *Stream) measure(ctx context.Context) (err error) {
	t := h.topic.Lock()
	defer t.Unlock()
	s := h.current
	if s == nil || s.MaxBytes <= 0 || s.sizes.rough == 0 {
		return nil
	}
	var measured *sizes
	rough := s.sizes.rough
	t.Unlocked(func() { measured, err = readSizes(ctx, s.view, rough) })
	if err == nil && h.current == s {
		s.sizes.refine(measured)
		s.applyLimits()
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

// Purge drops messages for every subscription, durably, and returns their number.
func (h *Stream) Purge(ctx context.Context, p Purge) (purged int64, err error) {
	if err := h.catchUp(ctx); err != nil {
		return 0, err
	}
	err = h.with(func(s *lockedStream) error {
		switch {
		case s.DenyPurge:
			return errkind.PurgeDenied.Errorf("stream purge not permitted")
		case s.topic.State.Held():
			return errkind.PurgeDenied.Errorf("%s", topic.HoldNotice(h.topic.Name()))
		case p.Filter != "" && p.Filter != ">":
			return errkind.Unsupported.Errorf("purging by subject is not supported")
		}
		_, end := s.view.Bounds()
		before, _ := s.usage(end)
		if p.Keep > 0 {
			s.startAt(s.startOfLastMessages(p.Keep, end))
		} else {
			s.startAt(min(p.Before, end))
		}
		s.applyLimits()
		after, _ := s.usage(end)
		purged = before - after
		return s.topic.Await(ctx, s.topic.State.WhenDurable)
	})
	return purged, err
}
