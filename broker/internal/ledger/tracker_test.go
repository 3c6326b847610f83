package ledger

import (
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/vfs/memfs"
	"github.com/weir/weir/metadata"
)

func newDisk() *memfs.FS { return memfs.New(99) }

// unreachable fails every request to a node, though its heartbeats go on.
func unreachable(name string) func(call) bool {
	return func(k call) bool {
		if k.to == name {
			k.fail()
		}
		return k.to == name
	}
}

func TestStripingNarrowsAndWidensAgain(t *testing.T) {
	scripted(t, 3, replicated(3, 2, 2), func(t *testing.T, c *cluster) {
		ref := c.topic("a")
		l := c.node("n1").open(ref)
		l.put(300)
		for _, name := range []string{"n1", "n2", "n3"} {
			if held := c.node(name).holding(ref); held != 200 {
				t.Errorf("%s holds %d of 300 entries", name, held)
			}
		}
		c.node("n3").stop()
		l.put(50)
		if c.shape(ref) != "2/2/2" {
			t.Errorf("with a node down it writes at %s", c.shape(ref))
		}
		l.expect(0, 350)
		c.node("n3").restart()
		c.eventually("it stripes again", func() bool { l.put(1); return c.shape(ref) == "3/2/2" })
		l.expect(0, l.next)
	})
}

func TestReplicationFollowsMembersAndPolicies(t *testing.T) {
	scripted(t, 1, nil, func(t *testing.T, c *cluster) {
		ref := c.topic("a")
		l := c.node("n1").open(ref)
		reach := func(shape string) {
			t.Helper()
			c.eventually(shape, func() bool { l.put(1); return c.shape(ref) == shape })
		}
		reach("1/1/1")
		c.start("n2", newDisk())
		reach("2/2/2")
		c.start("n3", newDisk())
		reach("3/3/2")
		policy := metadata.Policies{Replication: &metadata.Replication{Ensemble: 3, WriteQuorum: 1, AckQuorum: 1}}
		c.must(c.state.Apply(metadata.UpdatePolicies{Target: ref.Topic, Set: policy}))
		reach("3/1/1")
	})
}

func TestAppendsWaitForTooFewStores(t *testing.T) {
	scripted(t, 3, nil, func(t *testing.T, c *cluster) {
		n := c.node("n1")
		l := n.open(c.topic("a"))
		l.put(1)
		c.node("n2").stop()
		c.node("n3").stop()
		outcome := l.send()
		time.Sleep(time.Minute)
		err, health := l.Writable(), n.Health()
		if !errors.Is(err, ErrTooFewStores) || !errors.Is(health.Writable, ErrTooFewStores) ||
			!pendingOutcome(outcome) {
			t.Fatalf("Writable gave %v", err)
		}
		c.node("n3").restart()
		c.must(errors.Join(<-outcome, l.Writable()))
		l.expect(0, 2)
	})
}

func TestSlowReplicaNeitherSlowsNorExhaustsMemory(t *testing.T) {
	scripted(t, 3, func(c *cluster) { c.memory = 1 << 20 }, func(t *testing.T, c *cluster) {
		var mu sync.Mutex
		var stuck int64
		c.setIntercept(func(k call) bool {
			mu.Lock()
			defer mu.Unlock()
			if k.to == "n3" {
				stuck += int64(len(k.Entry))
			}
			return k.to == "n3"
		})
		n := c.node("n1")
		var logs []*testLog
		for i := range 10 {
			logs = append(logs, n.open(c.topic(fmt.Sprint(i))))
		}
		start, limit := time.Now(), n.memory.Publishes.Limit()
		logs[0].size = 1000
		logs[0].put(10)
		if n.memory.Publishes.Used() != 10*1024 {
			t.Errorf("%d bytes count while a store has yet to answer", n.memory.Publishes.Used())
		}
		for range 30 {
			for _, l := range logs {
				l.size = 1000
				l.put(10)
			}
		}
		mu.Lock()
		defer mu.Unlock()
		if time.Since(start) != 0 || stuck > limit {
			t.Errorf("publishes waited %s, and %d bytes are queued for the slow store; the share is %d",
				time.Since(start), stuck, limit)
		}
	})
}

func TestSilentStoreTimesOutButABusyOneDoesNot(t *testing.T) {
	scripted(t, 3, replicated(3, 2, 2), func(t *testing.T, c *cluster) {
		ref := c.topic("a")
		l := c.node("n1").open(ref)
		var delay time.Duration
		c.setIntercept(func(k call) bool {
			if k.to == "n3" && isAdd(k) {
				delay += time.Second
				time.AfterFunc(delay, k.pass)
			}
			return k.to == "n3" && isAdd(k)
		})
		l.put(30)
		if len(c.ledgers(ref)) != 1 {
			t.Errorf("a store that answers each second was dropped: %+v", c.ledgers(ref))
		}
		c.setIntercept(func(k call) bool { return k.to == "n3" })
		start := time.Now()
		l.put(3)
		if time.Since(start) > 4*time.Second || c.shape(ref) != "2/2/2" {
			t.Errorf("after %s it writes at %s", time.Since(start), c.shape(ref))
		}
	})
}

func (n *node) quarantineOf(name string) time.Duration {
	for _, s := range n.Health().Stores {
		if s.Node == name && !s.QuarantinedUntil.IsZero() {
			return time.Until(s.QuarantinedUntil)
		}
	}
	return 0
}

func TestQuarantine(t *testing.T) {
	scripted(t, 3, nil, func(t *testing.T, c *cluster) {
		n, ref := c.node("n1"), c.topic("a")
		l := n.open(ref)
		quarantine := func(length time.Duration) {
			t.Helper()
			c.eventually("all three take writes", func() bool { l.put(1); return c.shape(ref) == "3/3/2" })
			c.setIntercept(unreachable("n3"))
			c.eventually("a quarantine", func() bool { l.put(1); return n.quarantineOf("n3") > 0 })
			c.setIntercept(nil)
			if left := n.quarantineOf("n3"); left > length || left < length-time.Second {
				t.Fatalf("the quarantine lasts %s, want %s", left, length)
			}
			time.Sleep(length / 4)
			l.put(1)
			if c.shape(ref) != "2/2/2" {
				t.Fatalf("during the quarantine it writes at %s", c.shape(ref))
			}
		}
		quarantine(30 * time.Second)
		quarantine(time.Minute)
		quarantine(2 * time.Minute)

		c.node("n2").stop()
		l.put(1)
		if n.quarantineOf("n3") == 0 || slotOf(new(l.Ledgers()[len(l.Ledgers())-1]), c.node("n3").self) < 0 {
			t.Error("the quarantined store wasn't used to reach the ack quorum")
		}
		c.node("n3").restart()
		time.Sleep(2 * time.Second)
		if n.quarantineOf("n3") != 0 {
			t.Error("a restart and a trial write didn't end the quarantine")
		}
	})
}

func TestQuarantineRatio(t *testing.T) {
	for ratio, want := range map[float64][2]int{-1: {0, 0}, 0.25: {30, 70}, 1: {200, 200}} {
		setUp := func(c *cluster) { c.config.QuarantineRatio, c.config.Seed = ratio, 1 }
		scripted(t, 1, setUp, func(t *testing.T, c *cluster) {
			n := c.node("n1")
			for range 200 {
				s := &member{}
				for range quarantineErrors {
					if !s.quarantine.until.IsZero() {
						t.Fatal("quarantined too early")
					}
					n.tracker.countError(s)
					n.tracker.countError(s) // the same burst
					time.Sleep(errorBurst)
				}
			}
			if got := int(n.Stats().Quarantines); got < want[0] || got > want[1] {
				t.Errorf("ratio %v quarantined %d of 200", ratio, got)
			}
		})
	}
}
