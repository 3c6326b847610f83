package topic

import (
	"context"

	"github.com/weir/weir/broker/internal/naming"
)

// A loss in a state log may have taken subscriptions with it, and then nothing says which messages
// are still needed. So the topic is held: no message is removed until an operator releases it.

// HoldNotice tells an operator that a topic is held, and what to do.
func HoldNotice(name naming.Topic) string {
	return "topic " + string(name) + " has lost part of its state log, and removes no messages: " +
		"check its subscriptions, then run `weir topic release-hold " + string(name) + "`"
}

// ReleaseHold lets a held topic remove messages again, and reports whether it was held.
func (t *Topic) ReleaseHold(ctx context.Context) (wasHeld bool, err error) {
	l := t.Lock()
	defer l.Unlock()
	if l.stopped != nil {
		return false, l.stopped
	}
	l.Unlocked(func() { wasHeld, err = l.State.Release(ctx) })
	if wasHeld {
		t.Logger().Info("released the hold; retention and limits apply again")
		l.markBusy()
		l.confirmed()
	}
	return wasHeld, err
}
