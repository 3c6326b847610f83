package ledger

import (
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/metadata"
)

// atVersion2 raises the version before any node has registered.
func atVersion2(c *cluster) { c.must(c.state.Apply(metadata.RaiseVersion{Version: 2})) }

// crashAndDamage kills a node before any later write follows its last, and damages an entry in that write.
func (n *node) crashAndDamage(sequence int64) *node {
	synctest.Wait()
	n.damage(sequence)
	disk := n.disk.Kill()
	n.down.Store(true)
	n.Close()
	_ = n.store.Close() // its disk is gone
	return n.c.start(n.name, disk)
}

func (c *cluster) waitUntilNothingTorn() {
	c.t.Helper()
	c.eventually("no ledger is torn or in doubt", func() bool {
		for _, m := range c.state.Nodes() {
			if s := c.node(m.Name).store; s.Stats().TornLedgers > 0 || s.Health().InDoubt {
				return false
			}
		}
		return true
	})
}

func TestTornEndOfAMessageLogSkipsItsSequences(t *testing.T) {
	for _, before := range []int{0, 1, 5} {
		core, logs := observer.New(zap.WarnLevel)
		setUp := func(c *cluster) { atVersion2(c); c.config.Log = zap.New(core) }
		scripted(t, 1, setUp, func(t *testing.T, c *cluster) {
			ref, other := c.topic("a"), c.topic("b")
			l, untouched := c.node("n1").open(ref), c.node("n1").open(other)
			untouched.next = 1000 // so that its bodies differ
			untouched.put(1)
			for range before + 1 {
				l.put(1)
			}
			n := c.node("n1").crashAndDamage(int64(before))
			l = n.open(ref)
			if l.next != maxSpan || logs.FilterMessageSnippet("sequences are skipped").Len() != 1 {
				t.Fatalf("the log goes on at %d; logged: %v", l.next, logs.All())
			}
			l.put(2)
			l.expect(0, int64(before))
			l.expect(maxSpan, maxSpan+2)
			if entries, err := l.Read(c.context(), int64(before), 1, 1); err != nil || entries[0].First() != maxSpan {
				t.Errorf("a read in the gap gave %v, %v", entries, err)
			}
			if next := n.open(other).next; next != 1 {
				t.Errorf("the other log goes on at %d", next)
			}
			c.waitUntilNothingTorn()
			if lost := n.Health().Lost; len(lost) > 0 {
				t.Errorf("an operator is asked for: %+v", lost)
			}
		})
	}
}

func TestTornEndOfAStateLogLeavesNoGap(t *testing.T) {
	scripted(t, 1, atVersion2, func(t *testing.T, c *cluster) {
		ref := c.topic("a")
		ref.Kind = metadata.StateLog
		l := c.node("n1").open(ref)
		l.put(3)
		l.put(1)
		n := c.node("n1").crashAndDamage(3)
		l = n.open(ref)
		if l.next != 3 || len(l.Gaps()) > 0 || n.Stats().TornTakeovers != 1 {
			t.Errorf("the log goes on at %d, with gaps %v; %+v", l.next, l.Gaps(), n.Stats())
		}
		c.waitUntilNothingTorn()
	})
}

func TestTornAnswerWaitsForTheOtherCopyHoweverLong(t *testing.T) {
	scripted(t, 3, atVersion2, func(t *testing.T, c *cluster) {
		ref := c.topic("a")
		c.setIntercept(func(k call) bool { return k.to == "n3" })
		c.node("n1").open(ref).put(1) // on n1 and n2 only
		c.setIntercept(unreachable("n2"))
		n := c.node("n1").crashAndDamage(0)
		opened := make(chan *testLog, 1)
		go func() { opened <- n.open(ref) }()
		time.Sleep(time.Minute)
		if len(opened) > 0 {
			t.Fatal("the log was ended without the only store that has its entry")
		}
		c.setIntercept(nil)
		l := <-opened
		l.expect(0, 1)
		if l.next != 1 {
			t.Errorf("the log goes on at %d", l.next)
		}
		c.waitUntilNothingTorn()
	})
}

func TestTornEndBesideOtherStores(t *testing.T) {
	cases := map[string]bool{"two denials skip nothing": false, "a wiped store is not waited for": true}
	for name, wipe := range cases {
		scripted(t, 3, atVersion2, func(t *testing.T, c *cluster) {
			ref := c.topic("a")
			l := c.node("n1").open(ref)
			l.put(2)
			synctest.Wait()
			c.setIntercept(isAdd)
			l.send() // It reaches only n1.
			synctest.Wait()
			c.setIntercept(func(call) bool { return true })
			want := int64(2)
			if wipe {
				c.node("n2").wipe()
				want = maxSpan
			}
			n := c.node("n1").crashAndDamage(2)
			c.setIntercept(nil)
			l = n.open(ref)
			l.expect(0, 2)
			if l.next != want {
				t.Errorf("%s: the log goes on at %d", name, l.next)
			}
			c.waitUntilNothingTorn()
		})
	}
}

func TestTakeoverAtVersion2WaitsForNoTimer(t *testing.T) {
	scripted(t, 3, atVersion2, func(t *testing.T, c *cluster) {
		ref := c.topic("a")
		c.node("n1").open(ref).put(2)
		synctest.Wait()
		c.setIntercept(func(k call) bool { return k.to == "n1" })
		start := time.Now()
		c.node("n2").open(ref)
		if time.Since(start) != 0 {
			t.Errorf("the takeover waited for %s", time.Since(start))
		}
	})
}

func TestBlankStoreIsInFormat2BeforeItAcknowledges(t *testing.T) {
	scripted(t, 2, atVersion2, func(t *testing.T, c *cluster) {
		blank, err := store.Open(store.Config{FS: newDisk(), Dir: "/data"}) // No manager tells it the version.
		c.must(err)
		defer blank.Close()
		c.setIntercept(func(k call) bool { blank.Do(k.Request, k.done); return true })
		answer := make(chan store.Response, 1)
		to, req := &member{identity: blank.Identity(), node: "n2"}, store.Request{Op: store.OpFence, Ledger: 1}
		c.node("n1").send(to, req, func(r store.Response) { answer <- r })
		if r := <-answer; r.Status != store.OK || blank.Stats().Format != store.Format2 {
			t.Errorf("the store answered %s in format %d", r.Status, blank.Stats().Format)
		}
	})
}
