package balance

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weir/weir/broker/internal/peer"
	"github.com/weir/weir/metadata"
)

const (
	methodMove peer.Method = "balance.move"
	methodSync peer.Method = "balance.sync"

	// releaseTimeout bounds the draining of a bundle's topics. The next owner takes over any ledgers that are still
	// open after it, as it would after a crash.
	releaseTimeout = 5 * time.Second
	// announceTimeout bounds the wait for a new owner to learn of its bundle.
	announceTimeout = 500 * time.Millisecond
	moveTimeout     = releaseTimeout + commitTimeout
)

// hold keeps this node's lookups for a bundle waiting while it changes owner.
type hold struct {
	namespace string
	bundle    metadata.Bundle
	to        string
}

// held reports whether a hold covers any of a bundle. The caller holds mu.
func (b *Balancer) held(namespace string, bundle metadata.Bundle) bool {
	for h := range b.holds {
		if h.namespace == namespace && (h.bundle.Contains(bundle.Lower) || bundle.Contains(h.bundle.Lower)) {
			return true
		}
	}
	return false
}

func (b *Balancer) removeHold(h *hold) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.holds, h)
	b.notify()
}

// Unload moves the bundle that starts at lower to destination, gracefully. With no destination it
// goes to the node that has most room; if there is no other, its owner closes and reopens it.
func (b *Balancer) Unload(ctx context.Context, namespace string, lower uint32, destination string) error {
	bundle, err := b.findBundle(ctx, namespace, lower)
	if err != nil {
		return err
	}
	a := metadata.Assignment{Namespace: namespace, Bundle: bundle, To: destination}
	b.mu.RLock()
	if destination == "" {
		a.To = bundle.Owner
		if plan := b.planner(bundle.Owner).placeAll([]metadata.Assignment{a}, b.reportOf(bundle.Owner)); plan != nil {
			a = plan[0]
		}
	}
	eligible := b.isEligible(a.To)
	b.mu.RUnlock()
	switch {
	case bundle.Owner == "" && destination == "":
		return nil
	case b.state.Node(a.To) == nil:
		return refuse(metadata.NotFound, "node %q is not a member", a.To)
	case !eligible:
		return refuse(metadata.Conflict, "node %q is down, draining or leaving, and takes no bundles", a.To)
	case bundle.Owner == "":
		return b.commit(ctx, a)
	}
	return b.requestMove(ctx, moveRequest{a, "unloaded by hand"})
}

// isEligible reports whether a node may be given bundles. The caller holds mu.
func (b *Balancer) isEligible(name string) bool {
	return slices.ContainsFunc(b.eligibleNodes(), func(node *metadata.Node) bool { return node.Name == name })
}

// findBundle returns the bundle that starts at lower, from current metadata.
func (b *Balancer) findBundle(ctx context.Context, namespace string, lower uint32) (metadata.Bundle, error) {
	if err := b.group.Sync(ctx); err != nil {
		return metadata.Bundle{}, err
	}
	n := b.state.Namespace(namespace)
	switch {
	case n == nil:
		return metadata.Bundle{}, refuse(metadata.NotFound, "namespace %q does not exist", namespace)
	case n.BundleAt(lower).Lower != lower:
		return metadata.Bundle{}, refuse(metadata.NotFound, "no bundle of %s starts at 0x%08x", namespace, lower)
	}
	return n.BundleAt(lower), nil
}

type moveRequest struct {
	Assignment metadata.Assignment `json:"assignment"`
	Reason     string              `json:"reason"`
}

// requestMove has a bundle's owner move it, and returns once this node's metadata shows that.
func (b *Balancer) requestMove(ctx context.Context, request moveRequest) error {
	owner := request.Assignment.Bundle.Owner
	if owner == b.config.Self {
		return b.move(ctx, request)
	}
	var refusal *metadata.Rejection
	if err := b.config.Peers.Ask(ctx, owner, methodMove, request, &refusal); err != nil {
		return fmt.Errorf("ask the bundle's owner, %s, to move it: %w", owner, err)
	}
	if refusal != nil {
		return refusal
	}
	return b.group.Sync(ctx)
}

func (b *Balancer) serveMove(ctx context.Context, _ string, request moveRequest) (*metadata.Rejection, error) {
	err := b.move(ctx, request)
	if refusal, ok := errors.AsType[*metadata.Rejection](err); ok {
		return refusal, nil
	}
	return nil, err
}

// move hands one of this node's bundles over. If it fails after the topics were released, the clients look up
// again, and the topics load at whichever node metadata then names. If the commit takes effect late, this node
// treats it like any other loss of a bundle.
func (b *Balancer) move(ctx context.Context, request moveRequest) error {
	ctx, cancel := b.withTimeout(ctx, moveTimeout)
	defer cancel()
	a := request.Assignment
	// Closing topics is no use while metadata can take no commit.
	if err := b.group.Sync(ctx); err != nil {
		return err
	}
	h := &hold{a.Namespace, a.Bundle, a.To}
	if err := b.waitUntil(ctx, func() (string, error) { return b.addHold(h) }); err != nil {
		return err
	}
	releaseCtx, stop := context.WithTimeout(ctx, releaseTimeout)
	finish := b.config.Host.Release(releaseCtx, a.Namespace, a.Bundle)
	stop()

	var next metadata.Node
	err := b.commit(ctx, a)
	if err == nil && !b.tookEffect(a) {
		err = refuse(metadata.Conflict, "bundle %s/%s or node %q changed during the move", a.Namespace, a.Bundle, a.To)
	}
	if err == nil {
		b.record(moveEvent(a, request.Reason))
		if node := b.state.Node(a.To); node != nil && b.announce(ctx, a.To) {
			next = *node
		}
	}
	b.removeHold(h)
	finish(next)
	return err
}

// addHold starts a hold on a bundle that this node still owns, or returns what to wait for.
func (b *Balancer) addHold(h *hold) (obstacle string, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.held(h.namespace, h.bundle) {
		return "the bundle is already moving", nil
	}
	namespace := b.state.Namespace(h.namespace)
	reassigned := func(part metadata.Bundle) bool {
		return h.bundle.Contains(part.Lower) && part.Epoch != h.bundle.Epoch
	}
	if namespace == nil || h.bundle.Owner != b.config.Self || slices.ContainsFunc(namespace.Bundles, reassigned) {
		return "", refuse(metadata.Conflict, "bundle %s/%s has changed owner meanwhile", h.namespace, h.bundle)
	}
	b.holds[h] = struct{}{}
	return "", nil
}

// announce makes a new owner catch up with metadata, and reports whether it did. An owner that is behind would turn
// away the clients that are sent to it.
func (b *Balancer) announce(ctx context.Context, owner string) bool {
	return owner == b.config.Self || b.syncer.Sync(ctx, owner)
}
