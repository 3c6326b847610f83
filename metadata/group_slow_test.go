package metadata

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir/metadata/internal/raftnet"
)

// startSlowTrio starts a test of slow disks, which takes seconds of real time.
func startSlowTrio(t *testing.T) *trio {
	if testing.Short() {
		t.Skip("waits for slow writes")
	}
	t.Parallel()
	return startTrio(t, 512)
}

func (c *trio) delayWrites(i int, delay time.Duration) {
	c.beforeWrite[i].Store(new(func() { time.Sleep(delay) }))
	c.t.Cleanup(func() { c.beforeWrite[i].Store(nil) })
}

func TestSlowLeaderHandsOver(t *testing.T) {
	c := startSlowTrio(t)
	slow, second, _ := c.roles()
	c.delayWrites(slow, 400*time.Millisecond)
	waitUntil(t, "another node leads", func() bool {
		c.commit(second, 1)
		leader := c.groups[second].Leader()
		return leader != "" && leader != c.name(slow)
	})
	c.converge()
}

func TestStuckLeaderHandsOver(t *testing.T) {
	c := startSlowTrio(t)
	stuck, second, _ := c.roles()
	var asked atomic.Bool
	c.setInterceptor(func(_, _ string, m *raftnet.Message, deliver func() ([]byte, error)) ([]byte, error) {
		asked.CompareAndSwap(false, m.TimeoutNow != nil)
		return deliver()
	})
	var disk sync.WaitGroup
	disk.Add(1)
	c.beforeWrite[stuck].Store(new(disk.Wait))
	resume := sync.OnceFunc(disk.Done)
	defer resume()
	c.commit(second, 1)
	if !asked.Load() {
		t.Error("the others had to wait until the leader fell silent")
	}
	resume()
	c.converge()
}

func TestLeaderStaysWhenNoMajorityIsQuicker(t *testing.T) {
	t.Parallel()
	for name, slowFollowers := range map[string]int{"one follower is slow too": 1, "all are slow": 2} {
		t.Run(name, func(t *testing.T) {
			c := startSlowTrio(t)
			leader, _, _ := c.roles()
			g := c.groups[leader]
			for i := range slowFollowers + 1 {
				c.delayWrites((leader+i)%3, 400*time.Millisecond)
			}
			c.commit(leader, 4)
			if _, slow := g.store.Slow(); !slow {
				t.Fatal("the leader's disk doesn't count as slow")
			}
			c.converge()
			if g.yieldIfSlow() || !g.IsLeader() {
				t.Fatal("the leader gave way")
			}
		})
	}
}

// A vote takes longer than the longest of Raft's usual election timeouts.
func TestSlowDisksStillElectALeader(t *testing.T) {
	c := startSlowTrio(t)
	leader, second, third := c.roles()
	c.delayWrites(second, 400*time.Millisecond)
	c.delayWrites(third, 400*time.Millisecond)
	noError(t, c.groups[leader].Close())
	c.commit(second, 1)
}

func TestSlowCommitsAreNotRepeated(t *testing.T) {
	c := startSlowTrio(t)
	leader, _, _ := c.roles()
	for i := range c.groups {
		c.delayWrites(i, 700*time.Millisecond)
	}
	c.commit(leader, 2) // the first is repeated, and the second waits for the repeat
	store := c.groups[leader].store
	before, _ := store.LastIndex()
	c.commit(leader, 1)
	if after, _ := store.LastIndex(); after != before+1 {
		t.Fatalf("one command took %d entries", after-before)
	}
}
