package topic

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/metadata"
)

// messageTime remembers when a message was stored, so that checking the age of a backlog or a
// stream needs a read only when its first message has changed.
type messageTime struct {
	sequence int64
	time     time.Time
}

// limitBacklog applies the TTL and the backlog quotas.
func (t *Topic) limitBacklog(ctx context.Context) error {
	t.mu.Lock()
	policies := t.policies
	t.mu.Unlock()
	if ttl := valueOr(policies.TTL, 0); ttl > 0 {
		if _, err := t.limitAge(ctx, ttl, true); err != nil {
			return err
		}
	}
	var exceeded error
	if q := policies.AgeQuota; q != nil && q.Limit >= 0 {
		const maxSeconds = 100 * 365 * 24 * 3600 // fits a Duration
		over, err := t.limitAge(ctx, time.Duration(min(q.Limit, maxSeconds))*time.Second, q.Action == metadata.EvictBacklog)
		if err != nil {
			return err
		}
		if over {
			exceeded = t.quotaError(q, "seconds")
		}
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	if t.policies.SizeQuota != policies.SizeQuota || t.policies.AgeQuota != policies.AgeQuota {
		return nil // the verdict is on a quota that has since changed
	}
	if q := policies.SizeQuota; q != nil && q.Limit >= 0 && t.limitSize(q) {
		exceeded = t.quotaError(q, "bytes")
	}
	if exceeded != nil && t.overQuota == nil {
		t.logger().Warn("closing producers", zap.Error(exceeded))
		t.evictProducers()
	}
	t.overQuota = exceeded
	return nil
}

// limitBacklogNow is for when a client is waiting, and the sweep's verdict is missing or may be
// stale. If the oldest message can't be read in time, that is left for the sweep to report.
func (t *Topic) limitBacklogNow(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, 2*sweepInterval)
	defer cancel()
	if t.name.Persistent() {
		_ = t.limitBacklog(ctx)
	}
}

func (t *Topic) quotaError(q *metadata.BacklogQuota, unit string) error {
	kind := QuotaHeld
	if q.Action == metadata.RefuseProducers {
		kind = QuotaRefused
	}
	return errorf(kind, "the backlog of topic %s is over its quota of %d %s", t.name, q.Limit, unit)
}

// limitAge reports whether the backlog is older than the limit, unless it is to evict what is.
func (t *Topic) limitAge(ctx context.Context, limit time.Duration, evict bool) (over bool, err error) {
	t.mu.Lock()
	floor, oldest := t.backlogFloor(), t.oldest
	t.mu.Unlock()
	if oldest.sequence != floor || oldest.time.IsZero() {
		entries, err := t.Read(ctx, floor, 1)
		if err != nil || len(entries) == 0 {
			return false, err
		}
		oldest = messageTime{sequence: floor, time: entries[0].Time()}
		t.mu.Lock()
		t.oldest = oldest
		t.mu.Unlock()
	}
	if over = t.service.Now().Sub(oldest.time) > limit; !over || !evict {
		return over, nil
	}
	below, err := t.log.FindTime(ctx, t.service.Now().Add(-limit))
	if err == nil {
		t.mu.Lock()
		t.expireBelow(below)
		t.mu.Unlock()
	}
	return false, err
}

// limitSize reports whether the backlog is larger than the quota, unless the quota evicts what is.
func (t *Topic) limitSize(q *metadata.BacklogQuota) (over bool) {
	ledgers := t.log.Ledgers()
	if over = bytesFrom(ledgers, t.backlogFloor()) > q.Limit; !over || q.Action != metadata.EvictBacklog {
		return over
	}
	t.expireBelow(startOfLast(ledgers, q.Limit))
	return false
}

// backlogFloor returns the first sequence that a durable subscription has yet to acknowledge.
func (t *Topic) backlogFloor() int64 {
	first, floor := t.Bounds()
	for _, s := range t.subscriptions {
		if s.durable {
			floor = min(floor, s.cursor.Floor())
		}
	}
	return max(first, floor)
}

func (t *Topic) expireBelow(sequence int64) {
	for _, s := range t.subscriptions {
		if s.durable {
			s.expireBelow(sequence)
		}
	}
}

func (s *subscription) expireBelow(sequence int64) {
	if floor := s.cursor.Floor(); floor < sequence {
		s.expired += s.cursor.Unacked(floor, sequence)
		s.ackBelow(sequence)
		s.acked()
	}
}

// bytesFrom estimates the size of the log from a sequence on. It is exact but within the one
// ledger that holds the sequence, whose messages it takes to be of one size.
func bytesFrom(ledgers []metadata.Ledger, sequence int64) (bytes int64) {
	for _, l := range ledgers {
		if sequence <= l.FirstSequence {
			bytes += l.Bytes
		} else if end := filledEnd(l); sequence < end {
			bytes += int64(float64(l.Bytes) * float64(end-sequence) / float64(end-l.FirstSequence))
		}
	}
	return bytes
}

// startOfLast undoes bytesFrom: it returns the sequence at which the log's last bytes start.
func startOfLast(ledgers []metadata.Ledger, bytes int64) (sequence int64) {
	for i := len(ledgers) - 1; i >= 0; i-- {
		l := ledgers[i]
		if l.Bytes > bytes {
			return filledEnd(l) - int64(float64(filledEnd(l)-l.FirstSequence)*float64(bytes)/float64(l.Bytes))
		}
		bytes, sequence = bytes-l.Bytes, l.FirstSequence
	}
	return sequence
}
