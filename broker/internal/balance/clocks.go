package balance

import "time"

// maxClockDelay is the longest round trip from which a peer's time is taken. A slower answer may have waited in a
// buffer while this node was paused, and would make the peer's clock seem behind.
const maxClockDelay = 2 * time.Second

func (b *Balancer) comparesClocks() bool { return b.state.Version() >= 2 }

// countClocks tells the clock how many members the cluster has. The caller holds mu.
func (b *Balancer) countClocks() {
	if b.comparesClocks() {
		b.config.Clock.SetMembers(len(b.view.links) + 1)
	}
}

// clockSkew returns how far a node's clock is ahead of the cluster's time. It is negative for one
// that is behind, and 0 if the clock is within the tolerance or is not known.
func (b *Balancer) clockSkew(node string) time.Duration {
	if node == b.config.Self {
		node = ""
	}
	return b.config.Clock.Skew(node)
}
