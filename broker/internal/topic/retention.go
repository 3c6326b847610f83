package topic

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/metadata"
)

// defaultRetention keeps what no subscription needs for a day, so that producing first and
// subscribing later works.
var defaultRetention = metadata.Retention{Age: 24 * time.Hour, Bytes: -1}

// openLedgerGrace keeps a busy topic whose consumers keep up from rolling at every sweep.
const openLedgerGrace = 10 * time.Second

// trim drops the ledgers of both logs that nothing needs and no retention keeps.
func (t *Topic) trim(ctx context.Context, lowDisk bool) error {
	now := t.service.Now()
	if !t.name.Persistent() {
		below, _ := t.log.FindTime(ctx, time.Now().Add(-volatileAge))
		return t.log.Trim(ctx, below)
	}
	t.mu.Lock()
	below, snapshotStart := t.trimPoint(now, lowDisk), t.state.layout.snapshotStart
	// From here on a new subscription or a seek can't choose what is about to go.
	t.start.Store(max(t.start.Load(), below))
	t.mu.Unlock()
	if err := t.log.Trim(ctx, below); err != nil {
		return err
	}
	return t.state.log.Trim(ctx, snapshotStart)
}

// trimPoint returns the sequence below which the message log may be dropped.
func (t *Topic) trimPoint(now time.Time, lowDisk bool) int64 {
	if t.stream != nil {
		return t.streamTrimPoint(now, lowDisk)
	}
	below, _ := t.log.Bounds()
	if t.state.removals > 0 {
		return below
	}
	needed, subscribed := t.durableFloor()
	ledgers, unneededBytes := t.log.Ledgers(), int64(0)
	for i, l := range ledgers {
		if l.EndSequence > needed {
			ledgers = ledgers[:i]
			break
		}
		unneededBytes += l.Bytes
	}
	retention, earlyBytes := valueOr(t.policies.Retention, defaultRetention), int64(0)
	for _, l := range ledgers {
		unneededBytes -= l.Bytes
		age := now.Sub(time.Unix(0, l.LastTime))
		due := retention.Age >= 0 && age >= retention.Age || retention.Bytes >= 0 && unneededBytes >= retention.Bytes
		// Without a subscription nobody has said that they have these messages.
		early := !due && lowDisk && subscribed && t.policies.Retention == nil
		if !due && !early || !t.readyToDrop(l, age, lowDisk) {
			break
		}
		if early {
			earlyBytes += l.Bytes
		}
		below = l.EndSequence
	}
	if earlyBytes > 0 {
		t.logger().Warn("disk is low: dropping acknowledged messages before the default retention is up",
			zap.Int64("bytes", earlyBytes), zap.Int64("below", below))
	}
	return below
}

// streamTrimPoint is trimPoint for a stream, which keeps all from its start on.
func (t *Topic) streamTrimPoint(now time.Time, lowDisk bool) int64 {
	below, _ := t.log.Bounds()
	ledgers := t.log.Ledgers()
	for _, l := range ledgers {
		age := now.Sub(time.Unix(0, l.LastTime))
		// The next owner finds the ids of the duplicate window nowhere else.
		holdsIDs := t.facts.MessageIDs && !lowDisk && age < t.stream.DuplicateWindow && l.EndSequence > startOfLast(ledgers, maxRecallBytes)
		if l.EndSequence > t.durableStart || holdsIDs || !t.readyToDrop(l, age, lowDisk) {
			break
		}
		below = l.EndSequence
	}
	return below
}

// readyToDrop reports whether a ledger whose messages nobody wants can go now. If deduplication
// would still replay it, it asks for a snapshot, which lets the next sweep go on.
func (t *Topic) readyToDrop(l metadata.Ledger, age time.Duration, lowDisk bool) bool {
	if !l.Sealed && !lowDisk && age < openLedgerGrace {
		return false
	}
	return t.dedupAllowsTrim(l.EndSequence, age, lowDisk)
}

// durableFloor returns the lowest sequence that a durable subscription needs, now or after a
// crash, and whether there is such a subscription.
func (t *Topic) durableFloor() (floor int64, subscribed bool) {
	_, floor = t.log.Bounds()
	for _, s := range t.subscriptions {
		if s.durable {
			floor, subscribed = min(floor, s.durableFloor, s.cursor.Floor()), true
		}
	}
	return floor, subscribed
}
