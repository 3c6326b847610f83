package broker

import "context"

// Upgrade raises the cluster version to the highest that this release understands, as
// "weir cluster upgrade" does, and returns the versions before and after. Every node must be up and
// run this release. Afterwards no node can go back to an older one.
func (n *Node) Upgrade(ctx context.Context) (from, to int, err error) { return n.group.Upgrade(ctx) }
