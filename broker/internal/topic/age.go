package topic

import (
	"context"
	"time"

	"github.com/weir/weir/broker/internal/ledger"
)

// Now returns the time of day, for what is stored or is compared with a stored time. It has no
// monotonic reading, so it can't time a wait.
func (s *Service) Now() time.Time { return s.config.Clock.Now() }

// Cutoff returns the time before which a message is certainly older than age, even if this
// node's clock has jumped. Whatever removes messages by their age uses it.
func (s *Service) Cutoff(age time.Duration) time.Time { return s.config.Clock.Cutoff(age) }

// messageTime remembers when a message was stored, so that checking the age of a backlog or a
// stream needs a read only when its first message has changed.
type messageTime struct {
	sequence int64
	time     time.Time
}

// firstYounger returns the first sequence, from the one given, that has not reached an age. The
// topic's lock guards oldest, which saves the next call a read.
//
// The result is safe to use even with an error: it then passes only ledgers that are wholly too
// old, so that an unreadable entry delays expiry by no more than its ledger.
func (t *Topic) firstYounger(ctx context.Context, from int64, age time.Duration, oldest *messageTime) (int64, error) {
	if _, end := t.Bounds(); from >= end {
		return from, nil
	}
	cutoff := t.service.Cutoff(age)
	t.mu.Lock()
	known := *oldest
	t.mu.Unlock()
	if known.sequence != from || known.time.IsZero() {
		known = messageTime{sequence: from}
		// If this read fails, the search below may do without the entry.
		if entries, _ := t.Read(ctx, from, 1); len(entries) > 0 {
			known.time = entries[0].Time()
		}
		t.mu.Lock()
		*oldest = known
		t.mu.Unlock()
	}
	if !known.time.Before(cutoff) && !ledger.FromFuture(known.time, t.service.Now()) {
		return from, nil
	}
	found, err := t.log.FindTime(ctx, cutoff)
	if err != nil {
		found = from
		for _, l := range t.log.Ledgers() {
			if !time.Unix(0, l.LastTime).Before(cutoff) {
				break
			}
			found = l.EndSequence
		}
	}
	return max(from, found), err
}

// timeOf returns when a message was stored, or zero if it is gone.
func (t *Topic) timeOf(ctx context.Context, sequence int64) (time.Time, error) {
	e, err := t.entryHolding(ctx, sequence)
	if e == nil {
		return time.Time{}, err
	}
	return e.Time(), nil
}
