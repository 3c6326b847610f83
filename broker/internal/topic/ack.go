package topic

import (
	"context"

	"github.com/weir/weir/dispatcher"
)

// Ack acknowledges an entry, or some of its messages.
type Ack struct {
	ID ID
	// Unacked is nil for the whole entry. Otherwise it marks the messages that are left out:
	// bit i%64 of word i/64 stands for message i, and missing words are zero.
	Unacked []uint64
}

// Ack acknowledges messages, or with cumulative all up to and including them. Ids that name no
// confirmed entry of this topic are ignored. It keeps nothing of acks.
//
// It waits only for an entry that wasn't dispatched here, whose size it must read from the log.
// If receipt is not nil it is called once, when the acks are durable or have failed, possibly
// with the topic's lock held.
func (c *Consumer) Ack(ctx context.Context, acks []Ack, cumulative bool, receipt func(error)) {
	s, t := c.subscription, c.Topic()
	t.mu.Lock()
	defer t.mu.Unlock()
	err := c.applyAcks(ctx, acks, cumulative)
	if !c.detached {
		s.acked()
	}
	switch {
	case receipt == nil:
	case err != nil:
		receipt(err)
	default:
		s.whenDurable(receipt)
	}
}

// applyAcks lets go of the lock while it reads.
func (c *Consumer) applyAcks(ctx context.Context, acks []Ack, cumulative bool) error {
	s, t := c.subscription, c.Topic()
	if c.detached {
		return errDetached
	}
	if kind := s.dispatcher.Type(); cumulative && (kind == dispatcher.Shared || kind == dispatcher.KeyShared) {
		return errorf(InvalidRequest, "a %s subscription takes no cumulative acks", kind)
	}
	_, confirmed := t.log.Bounds()
	for _, ack := range acks {
		first := ack.ID.Entry
		if ack.ID.Ledger != int64(t.incarnation) || first < 0 || first >= confirmed {
			continue
		}
		end, known := s.dispatcher.EntryEnd(first)
		if !known {
			t.mu.Unlock()
			e, err := t.entryHolding(ctx, first)
			t.mu.Lock()
			switch {
			case err != nil:
				return err
			case c.detached:
				return errDetached
			case e == nil, e.First() != first && !cumulative:
				continue
			}
			end = e.End()
		}
		if cumulative {
			s.ackBelow(first)
		}
		s.ackEntry(first, end, ack.Unacked)
	}
	return nil
}

// ackEntry acknowledges the messages of [first, end) that the mask doesn't leave out.
func (s *subscription) ackEntry(first, end int64, unacked []uint64) {
	from := first
	for i := range min(end-first, int64(len(unacked))*64) {
		if maskHas(unacked, i) {
			if from < first+i {
				s.dispatcher.Ack(from, first+i)
			}
			from = first + i + 1
		}
	}
	if from < end {
		s.dispatcher.Ack(from, end)
	}
}

func (s *subscription) ackBelow(sequence int64) {
	if s.dispatcher != nil {
		s.dispatcher.AckBelow(sequence)
	} else {
		s.cursor.AckBelow(sequence)
	}
}

// acked does what must follow any acknowledgement.
func (s *subscription) acked() {
	s.topic.state.subscriptionChanged(s)
	s.wake()
}

// saveCursor stores what the dispatcher has acknowledged by itself: messages that were filtered
// out, gone from the log, given up at max_deliver, or in need of no ack.
func (s *subscription) saveCursor() {
	if s.cursor.Changed() {
		s.topic.state.subscriptionChanged(s)
	}
}
