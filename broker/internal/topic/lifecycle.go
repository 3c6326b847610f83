package topic

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/sched"
	"github.com/weir/weir/broker/internal/statelog"
	"github.com/weir/weir/broker/internal/topic/volatile"
	"github.com/weir/weir/metadata"
)

// LoadTimeout bounds one attempt to take a topic over.
const LoadTimeout = 30 * time.Second

// ErrMoving is the error for a topic that is on its way to another owner.
func ErrMoving(name naming.Topic) error { return errkind.NotOwner.Errorf("topic %s is moving", name) }

// Load takes both logs over and restores the topic's state from them. After an error the topic has stopped.
func (t *Topic) Load() error {
	ctx, cancel := t.env.Sched.WithTimeout(t.ctx, LoadTimeout)
	defer cancel()
	err := t.takeOver(ctx)
	if err == nil {
		err = t.restore(ctx)
	}
	if err = t.endLoad(err); err == nil {
		return nil
	}
	if errkind.Of(err) != errkind.NotOwner {
		t.Logger().Warn("can't load topic", zap.Error(err))
	}
	t.release()
	return err
}

// takeOver opens both logs at once, and replays the state log into its sections.
func (t *Topic) takeOver(ctx context.Context) error {
	// A move that began before the host had registered this topic knows nothing of it, so ask again.
	if owned, err := t.host.Owns(ctx, t); err != nil {
		return err
	} else if !owned {
		return ErrMoving(t.name)
	}
	if !t.name.Persistent() {
		t.log = volatile.NewLog(t.env.Memory, t.env.Sched, t.confirmed)
		return nil
	}
	// The first failure ends the other step, and is the one to report.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	failures := make(chan error, 2)
	steps := []func(context.Context) error{t.openMessageLog, t.openStateLog}
	sched.ForEach(t.env.Sched, steps, len(steps), func(step func(context.Context) error) {
		if err := step(ctx); err != nil {
			failures <- err
			cancel()
		}
	})
	close(failures)
	return <-failures
}

func (t *Topic) openMessageLog(ctx context.Context) error {
	options := ledger.Options{Share: t.env.Memory.Publishes, OnConfirm: t.confirmed}
	log, err := t.openLog(ctx, metadata.MessageLog, options)
	if err == nil {
		t.log, t.gaps = log, log.Gaps()
	}
	return err
}

func (t *Topic) openStateLog(ctx context.Context) error {
	options := ledger.Options{Share: t.env.Memory.State, Reserve: true, MaxLedgerBytes: statelog.LedgerBytes}
	log, err := t.openLog(ctx, metadata.StateLog, options)
	if err != nil {
		return err
	}
	if len(log.Gaps()) > 0 {
		t.Logger().Warn(HoldNotice(t.name))
	}
	if err := t.locked.State.Restore(ctx, log); err != nil {
		return t.errState(err)
	}
	return nil
}

func (t *Topic) errState(cause error) error {
	return fmt.Errorf("read the state log of topic %s: %w", t.name, cause)
}

func (t *Topic) openLog(ctx context.Context, kind metadata.LogKind, options ledger.Options) (*ledger.Log, error) {
	options.OnFail = t.fail
	ref := metadata.LogRef{Topic: string(t.name), Incarnation: t.incarnation, Kind: kind}
	log, err := t.env.Ledgers.Open(ctx, ref, t.epoch, options)
	if err != nil {
		return nil, fmt.Errorf("take over the %s log of topic %s: %w", kind, t.name, err)
	}
	return log, nil
}

// restore puts what the state log has given the sections into use.
func (t *Topic) restore(ctx context.Context) error {
	l := t.Lock()
	l.restoreRemoved()
	l.Subscriptions.adoptRestored()
	l.Unlock()
	for _, x := range t.extensions {
		if err := x.Load(ctx); err != nil {
			return err
		}
	}
	// What an extension saves as it starts must be durable before the first publish is, so this waits.
	err := t.Update(ctx, func(l *Locked) error {
		if err := l.checkExtras(); err != nil {
			return t.errState(err)
		}
		l.configure()
		return nil
	})
	if err == nil {
		t.recheck(ctx)
	}
	return err
}

// endLoad lets the topic serve, unless the load has failed or the topic was stopped meanwhile.
func (t *Topic) endLoad(err error) error {
	l := t.Lock()
	defer l.Unlock()
	switch {
	case l.phase == ended:
		return l.stopped
	case err != nil:
		l.phase, l.stopped = ended, err
		l.State.Fail(err)
		return err
	}
	l.phase = serving
	l.configure()
	return nil
}

// Drain prepares a graceful stop: all that was accepted is stored and answered, and the ledgers are sealed, so that
// the next owner has nothing to recover. It reports whether that has worked. The caller must then call Stop.
func (t *Topic) Drain(ctx context.Context) (drained bool) {
	l, moving := t.Lock(), ErrMoving(t.name)
	if l.phase != serving {
		l.Unlock()
		t.Abort(moving)
		return false
	}
	l.phase, l.stopped = draining, moving
	l.Unlock()
	err := t.log.Close(ctx)
	if err == nil {
		err = t.AwaitAppends(ctx)
	}
	l = t.Lock()
	for _, x := range t.extensions {
		x.Drain(l)
	}
	l.Unlock()
	if err = errors.Join(err, t.locked.State.Close(ctx, moving)); err != nil {
		t.Logger().Warn("topic didn't drain; its next owner will recover it", zap.Error(err))
	}
	return err == nil
}

// fail stops a topic whose log is dead, as a rule because another owner has fenced it.
func (t *Topic) fail(cause error) {
	if t.Serving() {
		t.Logger().Warn("closing topic", zap.Error(cause))
	}
	t.Abort(errkind.NotOwner.Errorf("topic %s was closed: %v", t.name, cause))
}

// Abort stops the topic now, unless it is draining. Whoever drains it will stop it, and knows where clients should go.
func (t *Topic) Abort(cause error) {
	l := t.Lock()
	isDraining := l.phase == draining
	l.Unlock()
	if !isDraining {
		t.Stop(cause, metadata.Node{})
	}
}

// Stop ends the topic, and sends its clients to next, or to a lookup if that is zero.
func (t *Topic) Stop(cause error, next metadata.Node) {
	l := t.Lock()
	was := l.phase
	if was != ended {
		l.phase, l.stopped = ended, cause
		t.cancel()
		l.Appends.fail(cause)
		l.State.Fail(cause)
		for _, p := range l.Producers.All() {
			l.Producers.detach(p)
			p.client.Closed(next)
		}
		for _, s := range l.Subscriptions.byName.Values() {
			s.evict(next)
			s.stopTimer()
		}
	}
	l.Unlock()
	if was == serving || was == draining { // A load still uses the logs, and releases them itself.
		t.release()
	}
}

func (t *Topic) release() {
	t.cancel()
	if t.log != nil {
		t.log.Abandon()
	}
	t.locked.State.Abandon()
	l := t.Lock()
	for _, x := range t.extensions {
		x.Release(l)
	}
	l.Unlock()
	t.host.Forget(t)
}

// Unload drains the topic and closes its clients. They reconnect, which loads it again.
func (t *Topic) Unload(ctx context.Context) {
	t.Drain(ctx)
	t.Stop(errkind.NotOwner.Errorf("topic %s was unloaded", t.name), metadata.Node{})
}

// Refuse makes the topic take no new work, so that nothing comes between a check and the Drain that must follow.
func (l *Locked) Refuse() { l.stopped = ErrMoving(l.topic.name) }

// InUse reports whether the topic has a client, or anything that matters and is only in memory.
func (l *Locked) InUse() bool {
	t := l.topic
	first, end := t.log.Bounds()
	used := l.Producers.byName.Len() > 0 || l.Appends.pending.Len() > 0 || !t.name.Persistent() && first < end
	for s := range l.Subscriptions.All {
		used = used || !s.durable || s.clients() > 0
	}
	return used || slices.ContainsFunc(t.extensions, func(x Extension) bool { return x.InUse(l) })
}

// Terminate ends the topic for producers, for ever, and returns the id of its last entry.
func (t *Topic) Terminate(ctx context.Context) (ID, error) {
	if !t.name.Persistent() {
		return ID{}, errkind.InvalidRequest.Errorf("a non-persistent topic can't be terminated")
	}
	err := t.Update(ctx, func(l *Locked) error {
		l.persistent.Terminated = true
		l.SaveState()
		l.Producers.EvictAll()
		return nil
	})
	if err == nil {
		err = t.AwaitAppends(ctx)
	}
	if err != nil {
		return ID{}, err
	}
	t.confirmed() // Consumers that have everything learn that this is the end.
	_, end := t.View().Kept()
	return t.Stored().IDBefore(ctx, end)
}
