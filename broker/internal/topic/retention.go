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

// trimMessages drops the ledgers of the message log that nothing needs and no retention keeps.
func (t *Topic) trimMessages(ctx context.Context, lowDisk bool) error {
	if !t.name.Persistent() {
		below, _ := t.log.FindTime(ctx, time.Now().Add(-volatileAge))
		return t.log.Trim(ctx, below)
	}
	t.mu.Lock()
	if t.upkeep.held {
		t.mu.Unlock()
		return nil
	}
	below := t.trimPoint(lowDisk)
	// From here on a new subscription or a seek can't choose what is about to go.
	t.start.Store(max(t.start.Load(), below))
	t.mu.Unlock()
	return t.log.Trim(ctx, below)
}

// trimState drops the ledgers of the state log that lie before its last snapshot.
func (t *Topic) trimState(ctx context.Context) error {
	t.mu.Lock()
	held, snapshotStart := t.upkeep.held, t.state.layout.snapshotStart
	t.mu.Unlock()
	if held || !t.name.Persistent() {
		return nil
	}
	return t.state.log.Trim(ctx, snapshotStart)
}

// trimPoint returns the sequence below which the message log may be dropped.
func (t *Topic) trimPoint(lowDisk bool) int64 {
	if t.stream != nil {
		return t.streamTrimPoint(lowDisk)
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
	cutoff := t.service.Cutoff(max(retention.Age, 0))
	for _, l := range ledgers {
		unneededBytes -= l.Bytes
		old := retention.Age == 0 || retention.Age > 0 && !time.Unix(0, l.LastTime).After(cutoff)
		due := old || retention.Bytes >= 0 && unneededBytes >= retention.Bytes
		// Without a subscription nobody has said that they have these messages.
		early := !due && lowDisk && subscribed && t.policies.Retention == nil
		if !due && !early || !t.readyToDrop(l, lowDisk) {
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
func (t *Topic) streamTrimPoint(lowDisk bool) int64 {
	below, _ := t.log.Bounds()
	ledgers := t.log.Ledgers()
	window := t.duplicateWindow(ledgers, t.stream.DuplicateWindow)
	for _, l := range ledgers {
		// The next owner finds the ids of the duplicate window nowhere else.
		holdsIDs := t.facts.MessageIDs && !lowDisk && window.reaches(l) &&
			l.EndSequence > startOfLast(ledgers, maxRecallBytes)
		if l.EndSequence > t.durableStart || holdsIDs || !t.readyToDrop(l, lowDisk) {
			break
		}
		below = l.EndSequence
	}
	return below
}

// readyToDrop reports whether a ledger whose messages nobody wants can go now. If deduplication
// would still replay it, it asks for a snapshot, which lets the next sweep go on.
func (t *Topic) readyToDrop(l metadata.Ledger, lowDisk bool) bool {
	c := t.service.config.Clock
	age := c.Uptime() - c.UptimeAt(time.Unix(0, l.LastTime))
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
