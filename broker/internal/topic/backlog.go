package topic

import (
	"cmp"
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/metadata"
)

// limitBacklog applies the TTL and the backlog quotas. One that fails doesn't stop the others.
func (t *Topic) limitBacklog(ctx context.Context) error {
	t.mu.Lock()
	policies := t.policies
	t.mu.Unlock()
	var ttlErr, ageErr, exceeded error
	if ttl := valueOr(policies.TTL, 0); ttl > 0 {
		_, ttlErr = t.limitAge(ctx, ttl, true)
	}
	if q := policies.AgeQuota; q != nil && q.Limit >= 0 {
		const maxSeconds = 100 * 365 * 24 * 3600 // fits a Duration
		limit, over := time.Duration(min(q.Limit, maxSeconds))*time.Second, false
		over, ageErr = t.limitAge(ctx, limit, q.Action == metadata.EvictBacklog)
		if over {
			exceeded = t.quotaError(q, "seconds")
		}
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	if t.policies.SizeQuota != policies.SizeQuota || t.policies.AgeQuota != policies.AgeQuota {
		return cmp.Or(ttlErr, ageErr) // the verdict is on a quota that has since changed
	}
	if q := policies.SizeQuota; q != nil && q.Limit >= 0 && t.limitSize(q) {
		exceeded = t.quotaError(q, "bytes")
	}
	if exceeded != nil && t.overQuota == nil {
		t.logger().Warn("closing producers", zap.Error(exceeded))
		t.evictProducers()
	}
	t.overQuota = exceeded
	return cmp.Or(ttlErr, ageErr)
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
	floor := t.backlogFloor()
	t.mu.Unlock()
	below, err := t.firstYounger(ctx, floor, limit, &t.oldest)
	// A search goes past a gap, but a gap has no age.
	if over = t.gaps.messages(floor, below) > 0; !over || !evict {
		return over, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.expireBelow(below)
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

// expireBelow acknowledges all before a sequence for the durable subscriptions, unless the topic is held.
func (t *Topic) expireBelow(sequence int64) {
	if t.upkeep.held {
		return
	}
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
