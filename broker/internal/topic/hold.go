package topic

import (
	"context"

	"go.uber.org/zap"

	"github.com/weir/weir/metadata"
)

// A loss in a state log may have taken subscriptions with it, and then nothing says which messages
// are still needed. So the topic is held: no message is removed until an operator releases it.
//
// The hold is the gap in the state log's ledgers, which Raft keeps. So the state log isn't trimmed
// during a hold either, and a release writes a snapshot and trims past the gap.

// Held reports whether a topic keeps all its messages because of a loss in its state log.
func Held(record *metadata.Topic) bool {
	if record.State.Skip > 0 { // a recovery's gap, which is recorded once the open ledger is sealed
		return true
	}
	for i := range record.State.Ledgers {
		if len(record.State.Ledgers[i].Lost) > 0 {
			return true
		}
	}
	return false
}

// HoldNotice tells an operator that a topic is held, and what to do.
func HoldNotice(name Name) string {
	return "topic " + string(name) + " has lost part of its state log, and removes no messages: " +
		"check its subscriptions, then run `weir topic release-hold " + string(name) + "`"
}

// Held returns the topics of the cluster that are held, in the order of their names.
func (s *Service) Held() []Name {
	var names []Name
	for _, record := range s.state.Topics("") {
		if Held(record) {
			names = append(names, Name(record.Name))
		}
	}
	return names
}

// ReleaseHold lets a held topic remove messages again, and reports whether it was held.
func (t *Topic) ReleaseHold(ctx context.Context) (wasHeld bool, err error) {
	err = t.update(ctx, func() error {
		if wasHeld = t.upkeep.held; wasHeld {
			t.state.requestSnapshot()
		}
		return nil
	})
	if err != nil || !wasHeld {
		return false, err
	}
	t.mu.Lock()
	snapshotStart := t.state.layout.snapshotStart
	t.mu.Unlock()
	if err := t.state.log.Trim(ctx, snapshotStart); err != nil {
		return false, err
	}
	if len(t.state.log.Gaps()) > 0 {
		return false, errorf(Unavailable, "the state log of topic %s still has a gap; try again", t.name)
	}
	t.logger().Info("released the hold; retention and limits apply again", zap.Int64("snapshot", snapshotStart))
	t.mu.Lock()
	defer t.mu.Unlock()
	t.upkeep.held = false
	t.resting.Store(false)
	t.applyLimits()
	return true, nil
}
