package broker

import (
	"context"

	"go.uber.org/zap"
)

// Upgrade raises the cluster version to the highest that this release understands, as
// "weir cluster upgrade" does, and returns the versions before and after. Every node must be up and
// run this release. Afterwards no node can go back to an older one.
func (n *Node) Upgrade(ctx context.Context) (from, to int, err error) { return n.group.Upgrade(ctx) }

// followVersion logs at start if the cluster could be upgraded. Once it is, peers of older releases are refused.
func (n *Node) followVersion() {
	state, highest := n.group.State(), n.group.Self().MaxVersion
	for registered := n.group.Registered(); ; {
		changed := n.group.Changed()
		version := state.Version()
		n.peers.RequireVersion(version)
		if version >= highest {
			return
		}
		select {
		case <-registered:
			registered = nil
			if state.Version() < highest {
				n.log.Warn("the cluster could be upgraded: "+
					"once every node runs this release and none needs to go back, run `weir cluster upgrade`",
					zap.Int("version", state.Version()), zap.Int("maxVersion", highest))
			}
		case <-changed:
		case <-n.life.Done():
			return
		}
	}
}
