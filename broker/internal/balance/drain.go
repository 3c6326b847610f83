package balance

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"go.uber.org/zap"

	"github.com/weir/weir/metadata"
)

// Drain makes a node hand over its bundles and then Raft's leadership. The node takes no bundles until it restarts.
// If it is the only node, it just closes its topics, which seals their ledgers. Draining a node that is leaving
// cancels its removal.
func (b *Balancer) Drain(ctx context.Context, name string) error {
	node, err := b.findNode(ctx, name)
	if err != nil {
		return err
	}
	if len(b.state.Nodes()) == 1 {
		b.releaseAll(ctx)
		return ctx.Err()
	}
	if !b.hasSuccessor(name) {
		return errNoSuccessor(name)
	}
	return b.drain(ctx, node, metadata.Draining)
}

// Shutdown drains this node before it stops. Topics that no other node can take are closed, so that their ledgers
// are sealed. Afterwards Owner never names this node. Shutdown gives up when ctx ends, or as soon as the node is
// cut off, since then nothing can be committed.
func (b *Balancer) Shutdown(ctx context.Context) error {
	var watcher sync.WaitGroup
	defer watcher.Wait()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watcher.Go(func() {
		cancel(b.waitUntil(ctx, func() (string, error) {
			b.mu.RLock()
			defer b.mu.RUnlock()
			if b.view.isolated {
				return "", ErrIsolated
			}
			return "shutting down", nil
		}))
	})

	b.mu.RLock()
	registered := b.report.Boot != 0
	b.mu.RUnlock()
	var err error
	if self := b.state.Node(b.config.Self); registered && self != nil && len(b.state.Nodes()) > 1 {
		state := self.State
		if state == metadata.Active {
			state = metadata.Draining
		}
		if err = b.drain(ctx, self, state); metadata.Rejected(err, metadata.Conflict) {
			err = nil // the whole cluster is stopping
		}
	}
	b.mu.Lock()
	b.stopping = true
	b.mu.Unlock()
	b.releaseAll(ctx)
	if err != nil && errors.Is(context.Cause(ctx), ErrIsolated) {
		return ErrIsolated
	}
	return err
}

func (b *Balancer) findNode(ctx context.Context, name string) (*metadata.Node, error) {
	if err := b.group.Sync(ctx); err != nil {
		return nil, err
	}
	if node := b.state.Node(name); node != nil {
		return node, nil
	}
	return nil, refuse(metadata.NotFound, "node %q is not a member", name)
}

// hasSuccessor reports whether any other node can take bundles, now or soon.
func (b *Balancer) hasSuccessor(name string) bool {
	b.mu.RLock()
	defer b.mu.RUnlock()
	return slices.ContainsFunc(b.state.Nodes(), func(node *metadata.Node) bool {
		return node.Name != name && node.State == metadata.Active && !b.view.down(node.Name)
	})
}

func errNoSuccessor(name string) error {
	return refuse(metadata.Conflict,
		"no other node can take the bundles of %q: all are down, draining or leaving", name)
}

// drain puts a node in a state that takes no bundles, and waits until it is empty. The node sees
// its state and evacuates; if it is dead, the leader reassigns its bundles.
func (b *Balancer) drain(ctx context.Context, node *metadata.Node, state metadata.NodeState) error {
	if err := b.group.Propose(ctx, metadata.SetNodeState{Name: node.Name, Boot: node.Boot, State: state}); err != nil {
		return err
	}
	return b.waitUntil(ctx, func() (string, error) {
		now, bundles := b.state.Node(node.Name), len(b.owned(node.Name))
		b.mu.RLock()
		moving := node.Name == b.config.Self && len(b.holds) > 0 // clients are yet to be told
		b.mu.RUnlock()
		leader := b.group.Leader()
		switch {
		case now == nil || bundles == 0 && !moving && leader != node.Name && leader != "":
			return "", nil
		case now.State == metadata.Active:
			return "", refuse(metadata.Conflict, "node %q has restarted, which ends a drain", node.Name)
		case !b.hasSuccessor(node.Name):
			return "", errNoSuccessor(node.Name)
		case bundles > 0:
			return fmt.Sprintf("node %q still owns %d bundles", node.Name, bundles), nil
		}
		return fmt.Sprintf("node %q has not yet handed over Raft's leadership", node.Name), nil
	})
}

// evacuate moves everything off this node if it is draining or leaving. If it fails, the next round tries again.
func (b *Balancer) evacuate() {
	self := b.state.Node(b.config.Self)
	if self == nil || self.State == metadata.Active {
		return
	}
	b.mu.RLock()
	planner, idle := b.planner(self.Name), b.stale || b.stopping
	plan := planner.placeAll(b.owned(self.Name), b.report)
	b.mu.RUnlock()
	if idle || len(planner.candidates) == 0 {
		return
	}
	err := inParallel(plan, func(a metadata.Assignment) error {
		return b.move(b.ctx, moveRequest{a, "its owner is " + string(self.State)})
	})
	if err == nil && b.group.IsLeader() {
		ctx, cancel := b.withTimeout(b.ctx, commitTimeout)
		defer cancel()
		err = b.group.HandOver(ctx)
	}
	if err != nil && b.ctx.Err() == nil {
		b.config.Log.Warn("could not hand everything over; trying again", zap.Error(err))
	}
}

// releaseAll closes the topics of this node's bundles. The node remains their owner.
func (b *Balancer) releaseAll(ctx context.Context) {
	_ = inParallel(b.owned(b.config.Self), func(a metadata.Assignment) error {
		h := &hold{namespace: a.Namespace, bundle: a.Bundle}
		err := b.waitUntil(ctx, func() (string, error) { return b.addHold(h) })
		if err == nil { // otherwise a move has taken care of it
			finish := b.config.Host.Release(ctx, a.Namespace, a.Bundle)
			b.removeHold(h)
			finish(metadata.Node{})
		}
		return err
	})
}
