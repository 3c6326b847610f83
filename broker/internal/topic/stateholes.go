package topic

import (
	"context"
	"maps"
	"slices"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/cursor"
	"github.com/weir/weir/metadata"
)

// restoreState replays the state log, and holds the topic if part of that log is lost.
//
// Lost entries may have rewound a subscription, or deleted it and made another of its name. So no
// acknowledgement from before them is kept. Each later record of a cursor has its whole floor, and
// a cursor without one goes back to the first message. They may also have made deduplication forget
// ids that a producer has since begun to use again, so its earlier records are dropped too.
//
// A gap without entries is different. It marks where the log ended after a restore, or where its
// end was unknown. What comes before it is a state that the topic really had, and what follows was
// written on top of that state, so the replay passes it.
func (t *Topic) restoreState(ctx context.Context, r *restoredState) error {
	gaps := t.state.log.Gaps()
	if t.upkeep.held = len(gaps) > 0; !t.upkeep.held {
		return r.read(ctx, t.state.log)
	}
	t.logger().Warn(HoldNotice(t.name))
	if found, err := r.readFromSnapshot(ctx, t.state.log, gaps[len(gaps)-1].ToSequence); found || err != nil {
		return err
	}
	holes := slices.DeleteFunc(gaps, func(g metadata.Gap) bool { return g.FromIndex == g.ToIndex })

	// before has the subscriptions as they were at the last hole, and floors their floors then.
	var before map[string]*restoredSubscription
	floors, lastHoleEnd := map[string]int64{}, int64(0)
	for _, hole := range holes {
		if err := r.read(ctx, logPart{t.state.log, lastHoleEnd, hole.FromSequence}); err != nil {
			return err
		}
		before, lastHoleEnd = maps.Clone(r.subscriptions), hole.ToSequence
		r.dedup = nil
		for name, s := range before {
			floors[name] = max(floors[name], s.cursor.Floor())
			s.cursor = cursor.New(0)
		}
	}
	_, end := t.state.log.Bounds()
	if err := r.read(ctx, logPart{t.state.log, lastHoleEnd, end}); err != nil {
		return err
	}
	if len(holes) == 0 || r.layout.snapshotStart >= lastHoleEnd {
		return nil
	}
	for name, s := range r.subscriptions {
		switch log := t.logger().With(zap.String("subscription", name)); {
		case !s.hasSettings:
			log.Warn("a subscription's settings are lost, so it is a Pulsar subscription without properties; " +
				"if it was a JetStream consumer, delete the subscription and create the consumer again")
		case before[name] == s:
			log.Warn("a subscription may have lost a change of its settings, and may get acknowledged messages again",
				zap.Int64("floorBeforeLoss", floors[name]), zap.Int64("floor", s.cursor.Floor()))
		}
	}
	return nil
}

// readFromSnapshot replays only the end of a log, if that has a snapshot at or after a sequence.
// A held topic's state log is never trimmed, and all of it would in time be too much for a load.
func (r *restoredState) readFromSnapshot(ctx context.Context, log messageLog, after int64) (found bool, err error) {
	ledgers := log.Ledgers()
	_, end := log.Bounds()
	for count := maxDeltaLedgers + 1; count < len(ledgers); count *= 2 {
		from := max(after, ledgers[len(ledgers)-count].FirstSequence)
		if err := r.read(ctx, logPart{log, from, end}); err != nil || r.layout.snapshotEnd > 0 {
			return true, err
		}
		if *r = *newRestoredState(); from == after {
			break
		}
	}
	return false, nil
}

// logPart is the sequences [from, to) of a log, for reading.
type logPart struct {
	messageLog
	from, to int64
}

func (p logPart) Bounds() (first, end int64) {
	first, _ = p.messageLog.Bounds()
	return max(first, p.from), p.to
}

func (p logPart) Read(ctx context.Context, from int64, maxEntries, maxBytes int) ([]entry.Entry, error) {
	entries, err := p.messageLog.Read(ctx, from, maxEntries, maxBytes)
	if i := slices.IndexFunc(entries, func(e entry.Entry) bool { return e.First() >= p.to }); i >= 0 {
		entries = entries[:i]
	}
	return entries, err
}
