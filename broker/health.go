package broker

import (
	"context"
	"errors"
	"slices"

	"github.com/weir/weir/broker/internal/balance"
	"github.com/weir/weir/metadata"
)

// ready returns nil if a rolling restart may go on to the next node, or else all reasons why not.
func (n *Node) ready() error {
	if n.life.Err() != nil {
		return context.Cause(n.life)
	}
	if err := n.group.Ready(); err != nil {
		return err // the rest would be judged from stale metadata
	}
	return errors.Join(n.balancer.Ready(), n.ledgers.Health().Writable)
}

func (n *Node) storeHealth() balance.StoreHealth {
	health := n.store.Health()
	return balance.StoreHealth{
		LowDisk: health.LowDisk, InDoubt: health.InDoubt, UnderReplicated: n.ledgers.Health().UnderReplicated,
	}
}

// anyLowDisk reports whether a live node is low on disk. It ignores nodes that are down, because their last
// report never changes, and dropping messages early frees nothing on them.
func (n *Node) anyLowDisk() bool {
	return n.store.Health().LowDisk || slices.ContainsFunc(n.group.State().Nodes(), func(node *metadata.Node) bool {
		peer := n.balancer.Peer(node.Name)
		return peer.Alive && peer.LowDisk
	})
}

// memoryUse is the part of the memory limit that messages in flight take. Caches are left out,
// since they fill up under any load.
func (n *Node) memoryUse() float64 {
	m := n.memory
	return float64(m.Publishes.Used()+m.State.Used()+m.Reads.Used()+m.Stalled.Used()) / float64(n.config.MemoryLimit)
}
