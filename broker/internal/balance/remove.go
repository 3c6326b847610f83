package balance

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/weir/weir/metadata"
)

// Remove takes a node, live or dead, out of the cluster once its bundles have moved and repair has
// restored its copies elsewhere. If ctx ends first the node stays marked as leaving, repair goes on,
// and another call finishes the job.
func (b *Balancer) Remove(ctx context.Context, name string) error {
	node, err := b.findNode(ctx, name)
	if err != nil {
		return err
	}
	if err := b.checkRemoval(node); err != nil {
		return err
	}
	if err := b.drain(ctx, node, metadata.Leaving); err != nil {
		return err
	}
	// This walks all ledgers, so it is done by the clock and not at each commit.
	ticker := time.NewTicker(b.config.Tuning.Round)
	defer ticker.Stop()
	for {
		if node, err = b.findNode(ctx, name); err != nil {
			return err
		}
		if node.State != metadata.Leaving {
			return refuse(metadata.Conflict, "the removal of node %q was called off", name)
		}
		if err := b.checkRemoval(node); err != nil {
			return err
		}
		left := 0
		b.eachLedgerOn(node.Store, func(string, metadata.Ledger) { left++ })
		if left == 0 {
			return b.group.Remove(ctx, name)
		}
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return fmt.Errorf("%d ledgers are still being copied off node %q; run the command again to finish: %w", left, name, ctx.Err())
		case <-b.ctx.Done():
			return errClosed
		}
	}
}

// checkRemoval returns why the cluster could not do without a node, if so.
func (b *Balancer) checkRemoval(node *metadata.Node) (err error) {
	object := func(format string, args ...any) {
		if err == nil {
			err = refuse(metadata.Conflict, "node %q can't be removed: %s", node.Name, fmt.Sprintf(format, args...))
		}
	}
	liveStores, staying, live := map[string]bool{}, 0, 0
	for _, n := range b.state.Nodes() {
		b.mu.RLock()
		liveStores[n.Store] = !b.view.down(n.Name)
		b.mu.RUnlock()
		if n.Name != node.Name && n.State != metadata.Leaving {
			if staying++; liveStores[n.Store] {
				live++
			}
		}
	}
	switch {
	case staying == 0:
		object("no node would be left")
	case 2*live <= staying:
		object("only %d of the %d nodes that would be left are up, which is no majority", live, staying)
	case !b.hasHeir(node.Name):
		object("all other nodes are down or draining")
	}

	needs := func(who string, r *metadata.Replication) {
		if r != nil && r.AckQuorum > live {
			object("%s has replication %s and needs %d stores, but %d would be up; lower it first", who, r, r.AckQuorum, live)
		}
	}
	needs("the cluster", &b.config.Replication)
	for _, namespace := range b.state.Namespaces() {
		needs("namespace "+namespace.Name, namespace.Policies.Replication)
	}
	for _, topic := range b.state.Topics("") {
		needs(topic.Name, b.state.PoliciesOf(topic.Name).Replication)
	}
	b.eachLedgerOn(node.Store, func(topic string, ledger metadata.Ledger) {
		lost := slices.DeleteFunc(slices.Clone(ledger.Stores), func(store string) bool { return liveStores[store] })
		if len(lost) >= ledger.WriteQuorum {
			object("ledger %d of %s may have no copy on a node that is up; bring its nodes back, or delete the topic", ledger.ID, topic)
		}
	})
	return err
}

func (b *Balancer) eachLedgerOn(store string, visit func(topic string, ledger metadata.Ledger)) {
	topics, _ := b.state.LedgerHolders()
	for _, topic := range topics {
		for _, ledger := range slices.Concat(topic.Messages.Ledgers, topic.State.Ledgers) {
			if slices.Contains(ledger.Stores, store) {
				visit(topic.Name, ledger)
			}
		}
	}
}
