package broker_test

import (
	"testing"

	"github.com/weir/weir/broker/internal/balance"
	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/registry"
)

// Dropping messages early frees nothing on a node that is down, and it may never return.
func TestLowDiskOfADeadNodeDoesNotShortenRetention(t *testing.T) {
	cluster := brokertest.NewCluster(t, 3)
	watcher, low := cluster[0], cluster[2]
	var lowDisk func() bool
	watcher.Hooks.Registry = func(c *registry.Config) { lowDisk = c.LowDisk }
	low.Hooks.Balance = func(c *balance.Config) {
		c.StoreHealth = func() balance.StoreHealth { return balance.StoreHealth{LowDisk: true} }
	}
	cluster.Start()
	brokertest.Eventually(t, "the low disk is known", lowDisk)
	low.Kill()
	brokertest.Eventually(t, "the death is noticed", func() bool {
		return !watcher.Balancer.Peer(low.Config.NodeID).Alive
	})
	if lowDisk() {
		t.Error("the dead node's disk still counts as low")
	}
}
