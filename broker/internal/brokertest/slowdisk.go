package brokertest

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/broker/internal/vfs"
	"github.com/weir/weir/metadata"
)

// SlowDisk is a node's real disk, on which a test can delay each sync of the store and of Raft's log.
type SlowDisk struct {
	vfs.OS
	delay atomic.Int64
}

// StartClusterOnSlowDisks is StartCluster with a SlowDisk under each node. They have no delay yet.
func StartClusterOnSlowDisks(t testing.TB, size int, options ...Option) (Cluster, map[*Node]*SlowDisk) {
	t.Helper()
	cluster, disks := NewCluster(t, size, options...), map[*Node]*SlowDisk{}
	for _, n := range cluster {
		disk, former := new(SlowDisk), n.Hooks.Group
		disks[n] = disk
		n.Hooks.Store = func(c *store.Config) { c.FS = disk }
		n.Hooks.Group = func(c *metadata.GroupConfig) {
			if former != nil {
				former(c)
			}
			c.BeforeWrite = func() { // each write to Raft's log is two syncs
				disk.wait()
				disk.wait()
			}
		}
		t.Cleanup(func() { disk.Delay(0) }) // runs before the node is stopped
	}
	cluster.Start()
	return cluster, disks
}

// Delay sets how long each sync waits, those under way included.
func (d *SlowDisk) Delay(delay time.Duration) { d.delay.Store(int64(delay)) }

func (d *SlowDisk) wait() {
	for began := time.Now(); time.Since(began) < time.Duration(d.delay.Load()); {
		time.Sleep(5 * time.Millisecond)
	}
}

// Create implements vfs.FS.
func (d *SlowDisk) Create(path string) (vfs.File, error) {
	file, err := d.OS.Create(path)
	return slowFile{file, d}, err
}

// Edit implements vfs.FS.
func (d *SlowDisk) Edit(path string) (vfs.File, error) {
	file, err := d.OS.Edit(path)
	return slowFile{file, d}, err
}

type slowFile struct {
	vfs.File
	disk *SlowDisk
}

func (f slowFile) Sync() error {
	f.disk.wait()
	return f.File.Sync()
}

// Own moves a topic's bundle to the node.
func (n *Node) Own(topic string) {
	n.t.Helper()
	owner, err := n.Balancer.Owner(Context(n.t), topic)
	if err == nil && !owner.Local {
		bundle, _ := n.Group.State().BundleOf(topic)
		err = n.Balancer.Unload(Context(n.t), metadata.DefaultNamespace, bundle.Lower, n.Config.NodeID)
	}
	if err != nil {
		n.t.Fatalf("move %s to %s: %v", topic, n.Config.NodeID, err)
	}
}
