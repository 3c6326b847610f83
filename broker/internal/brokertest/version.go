package brokertest

import (
	"testing"

	"github.com/weir/weir/metadata"
)

// AtEachVersion runs a parallel test twice: with the option [AtVersion1], and with one that changes nothing.
func AtEachVersion(t *testing.T, test func(t *testing.T, version Option)) {
	t.Parallel()
	t.Run("version 1", func(t *testing.T) { test(t, AtVersion1) })
	t.Run("newest", func(t *testing.T) { test(t, func(*Node) {}) })
}

// AtVersion1 makes a node claim to understand only version 1, so that the cluster that it founds
// starts there, as one made by the first release does.
func AtVersion1(n *Node) {
	former := n.Hooks.Group
	n.Hooks.Group = func(c *metadata.GroupConfig) {
		if former != nil {
			former(c)
		}
		if !n.newest {
			c.Self.MaxVersion = 1
		}
	}
}

// RestartAsNewest restarts a node that was started [AtVersion1] as one that understands the newest version.
func (n *Node) RestartAsNewest() {
	n.t.Helper()
	n.newest = true
	n.Restart()
}

// Upgrade takes a cluster that was started [AtVersion1] to the newest version. It kills and restarts
// each node in turn, raises the version, and waits until every node has seen that.
func (c Cluster) Upgrade() {
	t := c[0].t
	t.Helper()
	for _, n := range c {
		if !n.newest {
			n.RestartAsNewest()
		}
	}
	_, version, err := c[0].Upgrade(Context(t))
	if err != nil {
		t.Fatalf("upgrade the cluster: %v", err)
	}
	for _, n := range c {
		Eventually(t, "every node has seen the upgrade", func() bool { return n.Group.State().Version() == version })
	}
}
