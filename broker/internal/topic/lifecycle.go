package topic

import (
	"context"
	"errors"
	"fmt"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/metadata"
)

func errMoving(name Name) error { return errorf(NotOwner, "topic %s is moving", name) }

// load takes both logs over and restores the topic's state from them.
func (t *Topic) load() {
	defer close(t.loaded)
	ctx, cancel := context.WithTimeout(t.ctx, loadTimeout)
	defer cancel()
	restored, err := t.takeOver(ctx)
	if err == nil {
		// Waiting matters when deduplication is new here: the sequence from which it counts must
		// be durable before the first publish is.
		err = t.update(ctx, func() error { return t.adopt(restored) })
	}
	if err == nil {
		t.limitBacklogNow(ctx)
	}

	t.mu.Lock()
	if t.phase == ended {
		err = t.stopped
	} else if err == nil {
		t.phase = serving
		t.applyPolicies()
		t.mu.Unlock()
		return
	}
	t.phase, t.stopped, t.loadErr = ended, err, err
	t.state.fail(err)
	t.mu.Unlock()
	if KindOf(err) != NotOwner {
		t.logger().Warn("can't load topic", zap.Error(err))
	}
	t.release()
}

func (t *Topic) takeOver(ctx context.Context) (*restoredState, error) {
	// A move that began before this topic was registered knows nothing of it, so ask again.
	if owner, err := t.service.config.Owner(ctx, string(t.name)); err != nil {
		return nil, err
	} else if !owner.Local || owner.Epoch != t.epoch {
		return nil, errMoving(t.name)
	}
	memory, restored := t.service.config.Memory, newRestoredState()
	if !t.name.Persistent() {
		t.log = newVolatileLog(memory, t.confirmed)
		return restored, nil
	}
	group, groupCtx := errgroup.WithContext(ctx)
	group.Go(func() error {
		log, err := t.openLog(groupCtx, metadata.MessageLog, ledger.Options{Share: memory.Publishes, OnConfirm: t.confirmed})
		if err == nil {
			t.log, t.gaps = log, newGaps(log.Gaps())
		}
		return err
	})
	group.Go(func() (err error) {
		options := ledger.Options{Share: memory.State, Reserve: true, MaxLedgerBytes: stateLedgerBytes}
		if t.state.log, err = t.openLog(groupCtx, metadata.StateLog, options); err != nil {
			return err
		}
		if err := t.restoreState(groupCtx, restored); err != nil {
			return fmt.Errorf("read the state log of topic %s: %w", t.name, err)
		}
		return nil
	})
	if err := group.Wait(); err != nil {
		return nil, err
	}
	if restored.dedup == nil {
		return restored, nil
	}
	if !valueOr(t.service.state.PoliciesOf(string(t.name)).Deduplication, false) {
		restored.dedup, restored.staleDedup = nil, true
		return restored, nil
	}
	t.forgetLostIDs(restored.dedup)
	return restored, restored.dedup.replay(ctx, t.log, t.service.maxReadBytes)
}

// adopt makes what was read from the state log the topic's own.
func (t *Topic) adopt(restored *restoredState) error {
	t.facts, t.state.layout = restored.facts, restored.layout
	t.adoptDedup(restored.dedup, restored.staleDedup)
	t.durableStart = t.facts.Start
	t.start.Store(t.facts.Start)
	for name, saved := range restored.subscriptions {
		t.addSubscription(name, saved.settings, saved.cursor, true).saved = true
	}
	t.applyPolicies()
	return nil
}

// confirmed is called by the log when its end has moved.
func (t *Topic) confirmed() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.applyLimits()
	for _, s := range t.subscriptions {
		s.wake()
	}
}

// drain prepares a graceful stop: all that was accepted is stored and answered, and the ledgers
// are sealed, so that the next owner has nothing to recover.
func (t *Topic) drain(ctx context.Context) {
	t.mu.Lock()
	was := t.phase
	if was == serving {
		t.phase, t.stopped = draining, errMoving(t.name)
	}
	t.mu.Unlock()
	if was != serving {
		t.abort(errMoving(t.name))
		return
	}
	err := t.log.Close(ctx)
	if err == nil {
		err = t.await(ctx, t.afterAppends)
	}
	if err = errors.Join(err, t.state.close(ctx)); err != nil {
		t.logger().Warn("topic didn't drain; its next owner will recover it", zap.Error(err))
	}
}

// fail stops a topic whose log is dead: fenced by another owner, as a rule.
func (t *Topic) fail(cause error) {
	if t.serving() {
		t.logger().Warn("closing topic", zap.Error(cause))
	}
	t.abort(errorf(NotOwner, "topic %s was closed: %v", t.name, cause))
}

// abort stops the topic now, unless it is draining: then whoever drains it will, and knows
// where its clients should go.
func (t *Topic) abort(cause error) {
	t.mu.Lock()
	skip := t.phase == draining
	t.mu.Unlock()
	if !skip {
		t.stop(cause, metadata.Node{})
	}
}

// stop ends the topic and sends its clients to next.
func (t *Topic) stop(cause error, next metadata.Node) {
	t.mu.Lock()
	was := t.phase
	if was == ended {
		t.mu.Unlock()
		return
	}
	t.phase, t.stopped = ended, cause
	t.cancel()
	t.failPending(cause)
	t.state.fail(cause)
	for _, p := range t.producers {
		p.detach()
		p.client.Closed(next)
	}
	for _, s := range t.subscriptions {
		s.evictConsumers(next)
		s.stopTimer()
	}
	t.mu.Unlock()
	if was != loading { // otherwise load still has the logs, and releases them itself
		t.release()
	}
}

func (t *Topic) release() {
	t.cancel()
	if t.log != nil {
		t.log.Abandon()
	}
	if t.state.log != nil {
		t.state.log.Abandon()
	}
	t.service.forget(t)
}

// Unload drains the topic and closes its clients. They reconnect, which loads it again.
func (t *Topic) Unload(ctx context.Context) {
	t.drain(ctx)
	t.stop(errorf(NotOwner, "topic %s was unloaded", t.name), metadata.Node{})
}

// Terminate ends the topic for producers, for ever, and returns the id of its last entry.
func (t *Topic) Terminate(ctx context.Context) (ID, error) {
	if !t.name.Persistent() {
		return ID{}, errorf(InvalidRequest, "a non-persistent topic can't be terminated")
	}
	err := t.update(ctx, func() error {
		t.facts.Terminated = true
		t.state.factsChanged()
		t.evictProducers()
		return nil
	})
	if err == nil {
		err = t.await(ctx, t.afterAppends)
	}
	if err != nil {
		return ID{}, err
	}
	t.confirmed() // consumers that have everything learn that this is the end
	_, end := t.Bounds()
	return t.IDBefore(ctx, end)
}
