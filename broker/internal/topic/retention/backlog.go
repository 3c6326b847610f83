package retention

import (
	"cmp"
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/broker/internal/topic/age"
	"github.com/weir/weir/metadata"
)

// maxQuotaSeconds keeps an age quota within a Duration.
const maxQuotaSeconds = 100 * 365 * 24 * 3600

func (x *extension) Blocked(*topic.Locked) error { return x.overQuota }

// Recheck leaves a failure to read the oldest message for Maintain to report.
func (x *extension) Recheck(ctx context.Context) { _ = x.Maintain(ctx) }

// Maintain applies the TTL and the backlog quotas. One that fails doesn't stop the others.
func (x *extension) Maintain(ctx context.Context) error {
	t := x.topic.Lock()
	defer t.Unlock()
	policies := t.Policies()
	var ttlErr, ageErr, exceeded error
	if ttl := policies.TTL; ttl != nil && *ttl > 0 {
		_, ttlErr = x.limitAge(ctx, t, *ttl, true)
	}
	if q := policies.AgeQuota; q != nil && q.Limit >= 0 {
		var over bool
		limit := time.Duration(min(q.Limit, maxQuotaSeconds)) * time.Second
		if over, ageErr = x.limitAge(ctx, t, limit, q.Action == metadata.EvictBacklog); over {
			exceeded = x.quotaError(q, "seconds")
		}
	}
	if now := t.Policies(); now.SizeQuota != policies.SizeQuota || now.AgeQuota != policies.AgeQuota {
		return cmp.Or(ttlErr, ageErr) // The quota has changed while the ages were read.
	}
	if q := policies.SizeQuota; q != nil && q.Limit >= 0 && x.limitSize(t, q) {
		exceeded = x.quotaError(q, "bytes")
	}
	if exceeded != nil && x.overQuota == nil {
		x.topic.Logger().Warn("closing producers", zap.Error(exceeded))
		t.Producers.EvictAll()
	}
	x.overQuota = exceeded
	return cmp.Or(ttlErr, ageErr)
}

func (x *extension) quotaError(q *metadata.BacklogQuota, unit string) error {
	kind := errkind.QuotaHeld
	if q.Action == metadata.RefuseProducers {
		kind = errkind.QuotaRefused
	}
	return kind.Errorf("the backlog of topic %s is over its quota of %d %s", x.topic.Name(), q.Limit, unit)
}

// limitAge reports whether the backlog is older than the limit, unless it is to evict what is. It releases the lock
// while it reads.
func (x *extension) limitAge(
	ctx context.Context, t *topic.Locked, limit time.Duration, evict bool,
) (over bool, err error) {
	view, floor := x.topic.View(), t.Subscriptions.BacklogFloor()
	var below int64
	t.Unlocked(func() { below, err = age.FirstYounger(ctx, x.topic, floor, limit, &x.oldest) })
	over = view.Count(floor, below) > 0 // A search goes past a gap, but a gap has no age.
	if over && evict {
		expireBelow(t, below)
	}
	return over && !evict, err
}

// limitSize reports whether the backlog is larger than the quota, unless the quota evicts what is.
func (x *extension) limitSize(t *topic.Locked, q *metadata.BacklogQuota) (over bool) {
	ledgers, evict := x.topic.View().Ledgers(), q.Action == metadata.EvictBacklog
	over = ledgers.BytesFrom(t.Subscriptions.BacklogFloor()) > q.Limit
	if over && evict {
		expireBelow(t, ledgers.StartOfLast(q.Limit))
	}
	return over && !evict
}

// expireBelow acknowledges all before a sequence for the durable subscriptions, unless the topic is held.
func expireBelow(t *topic.Locked, sequence int64) {
	if t.State.Held() {
		return
	}
	for s := range t.Subscriptions.All {
		if s.Durable() {
			s.ExpireBelow(sequence)
		}
	}
}
