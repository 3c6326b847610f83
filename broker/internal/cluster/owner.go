package cluster

import (
	"context"
	"errors"
	"time"

	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/broker/internal/naming"
)

// retryPause lets the replicas of metadata agree on an owner.
const retryPause = 25 * time.Millisecond

// Outcome is what the sender knows after an attempt at a topic's owner.
type Outcome int

// The outcomes of an attempt.
const (
	// Answered means that the owner did the work or refused it. Either is final.
	Answered Outcome = iota
	// NotDone means that the request didn't arrive, or that the node no longer owns the topic.
	NotDone
	// Unknown means that the request was sent and no answer came.
	Unknown
)

// ErrUnknownOutcome returns the error for a change that must not be tried again.
func ErrUnknownOutcome(cause error) error {
	return errkind.Unavailable.Errorf("the change may or may not have been made: %v", cause)
}

// Owner returns the name of the node to which a request for a topic should go.
//
// If another node has forwarded the request, it took this node for the owner. Only a replica that is at least as new
// as the sender's may pass the request on, or two nodes could hand it back and forth. So this one catches up first.
func (c *Cluster) Owner(ctx context.Context, name naming.Topic, forwarded bool) (string, error) {
	owner, err := c.Lookup(ctx, name)
	if err != nil || owner == c.Self || !forwarded {
		return owner, err
	}
	if err := c.Group.Sync(ctx); err != nil {
		return "", err
	}
	return c.Lookup(ctx, name)
}

// AtOwner calls attempt with a topic's owner, which may be this node, until an owner answers or the context ends.
// With once, it gives up after an attempt whose outcome is unknown, since doing the work twice would do harm.
func (c *Cluster) AtOwner(
	ctx context.Context, name naming.Topic, once bool, attempt func(ctx context.Context, owner string) (Outcome, error),
) error {
	for {
		owner, err := c.Lookup(ctx, name)
		if err != nil {
			return err
		}
		attemptCtx, cancel := context.WithCancelCause(ctx)
		if owner != c.Self {
			go c.cancelOnFailover(attemptCtx, cancel, name, owner)
		}
		outcome, err := attempt(attemptCtx, owner)
		cancel(nil)
		switch {
		case outcome == Answered:
			return err
		case outcome == Unknown && once:
			return ErrUnknownOutcome(err)
		}
		select {
		case <-time.After(retryPause):
		case <-ctx.Done():
			return errkind.Unavailable.Errorf("no owner of topic %s answered in time: %v", name, err)
		}
	}
}

// cancelOnFailover ends an attempt once its node is down and has lost the topic. A node that is paused or cut off
// doesn't close its connections, so the attempt would otherwise wait until its time is up.
func (c *Cluster) cancelOnFailover(ctx context.Context, cancel func(error), name naming.Topic, node string) {
	for ctx.Err() == nil {
		changed := c.Group.Changed()
		if bundle, _ := c.Group.State().BundleOf(string(name)); bundle.Owner != node && !c.Alive(node) {
			cancel(errors.New("it has failed"))
		}
		select {
		case <-changed:
		case <-time.After(time.Second):
		case <-ctx.Done():
		}
	}
}
