package bench

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"
)

// tally counts the messages that the client's callbacks report as finished. Each costs one atomic add.
type tally struct {
	finished atomic.Int64
	goal     atomic.Int64
	failure  atomic.Pointer[error]
	wake     chan struct{}
}

func newTally() *tally { return &tally{wake: make(chan struct{}, 1)} }

// finish counts a message as finished. If err isn't nil, it records the first such error instead.
func (t *tally) finish(err error) {
	if err != nil {
		t.failure.CompareAndSwap(nil, new(err))
	} else if t.finished.Add(1) != t.goal.Load() {
		return
	}
	select {
	case t.wake <- struct{}{}:
	default:
	}
}

func (t *tally) err() error {
	if failure := t.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

// wait returns when goal messages have finished, one has failed, or none has finished for too long.
func (t *tally) wait(ctx context.Context, goal int64) error {
	t.goal.Store(goal)
	ticker := time.NewTicker(messageTimeout)
	defer ticker.Stop()
	for before := t.finished.Load(); t.err() == nil && t.finished.Load() < goal; {
		select {
		case <-t.wake:
		case <-ctx.Done():
			return ctx.Err()
		case <-ticker.C:
			now := t.finished.Load()
			if now == before {
				return fmt.Errorf("stuck for %s at %d of %d messages", messageTimeout, now, goal)
			}
			before = now
		}
	}
	return t.err()
}
