package topic

import (
	"context"
	"time"
)

// This file holds what is done to a subscription by its name, with no consumer.

// updateSubscription makes a durable change to the subscription of that name.
func (t *Topic) updateSubscription(ctx context.Context, name string, change func(*subscription) error) error {
	return t.update(ctx, func() error {
		s, err := t.findSubscription(name)
		if err != nil {
			return err
		}
		if s == t.queue() {
			return errQueueRecord
		}
		return change(s)
	})
}

// CreateSubscription creates a durable subscription. It fails with Conflict if the name is taken.
func (t *Topic) CreateSubscription(ctx context.Context, name string, start Position, properties map[string]string) error {
	if err := CheckSubscription(t.name, name); err != nil {
		return err
	}
	sequence, err := t.resolve(ctx, start)
	if err != nil {
		return err
	}
	exists := false
	// Even the refusal waits for the state log, since its caller will rely on the subscription.
	err = t.update(ctx, func() (err error) {
		if exists = t.subscriptions[name] != nil; !exists {
			_, err = t.createSubscription(name, subscriptionSettings{Properties: properties}, sequence, true)
		}
		return err
	})
	if err == nil && exists {
		return errorf(Conflict, "topic %s has a subscription %q already", t.name, name)
	}
	return err
}

// DeleteSubscription deletes a subscription. Without force it refuses while it has consumers.
func (t *Topic) DeleteSubscription(ctx context.Context, name string, force bool) error {
	return t.updateSubscription(ctx, name, func(s *subscription) error {
		if s.audience() > 0 && !force {
			return errorf(Conflict, "subscription %q has %d consumers; close them or force the deletion", name, s.audience())
		}
		s.remove()
		return nil
	})
}

// Seek moves a subscription, so that all before the position is acknowledged and nothing after it.
func (t *Topic) Seek(ctx context.Context, name string, to Position) error {
	sequence, err := t.resolve(ctx, to)
	if err != nil {
		return err
	}
	return t.updateSubscription(ctx, name, func(s *subscription) error {
		s.seek(sequence)
		return nil
	})
}

// Skip acknowledges the oldest messages of a subscription's backlog, up to count of them.
func (t *Topic) Skip(ctx context.Context, name string, count int64) error {
	return t.updateSubscription(ctx, name, func(s *subscription) error {
		first, end := t.Bounds()
		below := max(first, s.cursor.Floor())
		// Each step covers as many sequences as are still wanted; some may be acknowledged already.
		for count > 0 && below < end {
			from := min(s.cursor.NextUnacked(below), end)
			below = from + min(count, end-from)
			count -= s.cursor.Unacked(from, below)
		}
		s.ackBelow(below)
		s.acked()
		return nil
	})
}

// NextUnacked returns the first sequence at or above from that a subscription has yet to
// acknowledge, which may be the topic's end.
func (t *Topic) NextUnacked(name string, from int64) (int64, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s, err := t.findSubscription(name)
	if err != nil {
		return 0, err
	}
	first, _ := t.Bounds()
	return s.cursor.NextUnacked(max(from, first)), nil
}

// Expire acknowledges for a subscription all that was stored before a time.
func (t *Topic) Expire(ctx context.Context, name string, before time.Time) error {
	below, err := t.log.FindTime(ctx, before)
	if err != nil {
		return err
	}
	return t.updateSubscription(ctx, name, func(s *subscription) error {
		s.expireBelow(below)
		return nil
	})
}

// CheckSubscription checks that a topic could have a durable subscription of that name.
func CheckSubscription(topic Name, name string) error {
	if !topic.Persistent() {
		return errorf(InvalidRequest, "a non-persistent topic has subscriptions only while they have consumers")
	}
	return checkName(InvalidRequest, "subscription", name)
}
