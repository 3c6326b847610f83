package ledger

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/metadata"
)

// Most of these tests replay bugs that BookKeeper has had.

func TestTakeoverReadsFence(t *testing.T) {
	scripted(t, 3, nil, func(t *testing.T, c *cluster) {
		ref := c.topic("a")
		late := make(chan call, 1)
		c.setIntercept(func(k call) bool {
			switch {
			case k.from == "n1" && k.to == "n3":
				late <- k // the entry is on n1, and still on its way to n3
			case k.from == "n1", k.to == "n3" && k.Op == store.OpFence, k.to == "n1" && k.Op == store.OpRead:
			default:
				return false
			}
			return true
		})
		outcome := c.node("n1").open(ref).send()
		synctest.Wait()
		_, end := c.node("n2").open(ref).Bounds()
		(<-late).pass()
		if err := <-outcome; end != 0 || !errors.Is(err, ErrFenced) {
			t.Errorf("the log was ended at %d, and the old owner's append gave %v", end, err)
		}
	})
}

func TestTakeoverRightAfterARoll(t *testing.T) {
	scripted(t, 3, replicated(3, 2, 2), func(t *testing.T, c *cluster) {
		ref, old := c.topic("a"), c.node("n1")
		l := old.open(ref)
		l.put(10)
		c.setIntercept(unreachable("n3"))
		c.setOnPropose(func(metadata.Command) { l.Abandon() }) // the next ledger stays empty
		l.send()
		l.send()
		synctest.Wait()
		c.setOnPropose(nil)
		if ledgers := c.ledgers(ref); len(ledgers) != 2 || ledgers[1].Sealed {
			t.Fatalf("ledgers: %+v", ledgers)
		}
		l = c.node("n2").open(ref)
		if len(l.Ledgers()) != 1 {
			t.Errorf("the empty ledger stays: %+v", l.Ledgers())
		}
		l.put(1)
		l.expect(0, 11)
	})
}

func TestTakeoverStartsOverWhenItsNewLedgerFails(t *testing.T) {
	scripted(t, 3, replicated(3, 2, 2), func(t *testing.T, c *cluster) {
		ref := c.topic("a")
		c.node("n1").open(ref).put(50)
		c.setIntercept(func(k call) bool { return isAdd(k) && unreachable("n3")(k) })
		c.setOnPropose(func(metadata.Command) { time.Sleep(time.Millisecond) }) // all three answer the fence
		c.node("n2").open(ref).expect(0, 50)
	})
}

func TestOneDenialAndTimeoutsDoNotEndALog(t *testing.T) {
	scripted(t, 3, nil, func(_ *testing.T, c *cluster) {
		ref := c.topic("a")
		c.setIntercept(func(k call) bool { return k.to == "n3" })
		c.node("n1").open(ref).put(1) // on n1 and n2 only
		c.setIntercept(func(k call) bool { return k.Op == store.OpRead })
		time.AfterFunc(time.Minute, func() { c.setIntercept(nil) })
		c.node("n3").open(ref).expect(0, 1)
	})
}

func TestWipedStoreDeniesNothing(t *testing.T) {
	scripted(t, 3, nil, func(t *testing.T, c *cluster) {
		ref := c.topic("a")
		c.setIntercept(func(k call) bool { return k.to == "n3" })
		c.node("n1").open(ref).put(5) // on n1 and n2 only
		c.setIntercept(nil)
		c.node("n1").stop()
		c.node("n2").wipe()
		opened := make(chan *testLog, 1)
		go func() { opened <- c.node("n3").open(ref) }()
		time.Sleep(time.Minute)
		if len(opened) > 0 {
			t.Fatal("the log was ended without the only store that has its entries")
		}
		c.node("n1").restart()
		(<-opened).expect(0, 5)
	})
}

func TestTakeoverAtVersion1PrefersACopyToADenial(t *testing.T) {
	scripted(t, 2, nil, func(_ *testing.T, c *cluster) {
		ref, n := c.topic("a"), c.node("n1")
		n.open(ref).put(1)
		c.setIntercept(func(k call) bool { time.AfterFunc(lateCopyTimeout/2, k.pass); return true })
		n.crashAndDamage(0).open(ref).expect(0, 1)
	})
}

func TestFenceOutlivesItsLedgerAndARestart(t *testing.T) {
	scripted(t, 3, nil, func(t *testing.T, c *cluster) {
		ref := c.topic("a")
		c.node("n1").open(ref).put(1)
		id := c.ledgers(ref)[0].ID
		c.node("n2").open(ref)
		e := entry.New(1, nil)
		e.Stamp(1, time.Now())
		refused := func(when string) {
			t.Helper()
			synctest.Wait()
			r := c.node("n3").ask(store.Request{Op: store.OpAdd, Ledger: id, Index: 1, Entry: e})
			if r.Status != store.Fenced {
				t.Errorf("%s, the old writer's add is %s", when, r.Status)
			}
		}
		refused("after the takeover")
		c.node("n3").restart()
		refused("after a restart")
		if c.ledgers(ref)[0].ID == id {
			t.Fatal("the empty ledger is still listed")
		}
		time.Sleep(time.Minute)
		c.node("n3").restart()
		refused("after its collection and a restart")
	})
}

func TestManyTakeoversDoNotWaitForAHungStore(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a thousand logs")
	}
	for _, writeQuorum := range []int{3, 2} {
		scripted(t, 3, replicated(3, writeQuorum, 2), func(t *testing.T, c *cluster) {
			refs := make([]metadata.LogRef, 2*maxTakeovers)
			for i := range refs {
				refs[i] = c.topic(fmt.Sprint(i))
				l := c.node("n1").open(refs[i])
				l.put(2)
				l.put(2)
			}
			c.setIntercept(func(k call) bool { return k.to == "n1" })
			c.node("n2").own()
			start := time.Now()
			logs := make([]*testLog, len(refs))
			var opens sync.WaitGroup
			for i, ref := range refs {
				opens.Go(func() { logs[i] = c.node("n2").open(ref) })
			}
			opens.Wait()
			if time.Since(start) > 2*lateCopyTimeout {
				t.Errorf("the takeovers waited for %s", time.Since(start))
			}
			c.setIntercept(unreachable("n1"))
			for _, l := range logs {
				l.expect(0, 4)
			}
		})
	}
}

func TestPendingLedgerIsNotCollected(t *testing.T) {
	scripted(t, 1, nil, func(t *testing.T, c *cluster) {
		ref, other := c.topic("a"), c.topic("b")
		c.node("n1").open(ref).put(20)
		n := c.node("n1").restart()
		var held atomic.Bool
		c.setOnPropose(func(command metadata.Command) {
			if _, ok := command.(metadata.CommitTakeover); ok && !held.Swap(true) {
				l := n.open(other)
				l.put(1)
				c.must(l.Trim(c.context(), 1))
				c.eventually("a collection", func() bool { return n.store.Stats().Ledgers <= 2 })
			}
		})
		n.open(ref).expect(0, 20)
	})
}

func TestNothingIsConfirmedOnceASealIsProposed(t *testing.T) {
	scripted(t, 3, replicated(3, 3, 3), func(t *testing.T, c *cluster) {
		ref := c.topic("a")
		l := c.node("n1").open(ref)
		l.put(1)
		calls, proposed, resume := make(chan call, 10), make(chan bool, 10), make(chan bool)
		c.start("n4", newDisk())
		c.setIntercept(func(k call) bool {
			if isAdd(k) && k.to == "n3" {
				calls <- k
			}
			return isAdd(k) && k.to == "n3"
		})
		c.setOnPropose(func(metadata.Command) { proposed <- true; <-resume })
		first, second := l.send(), l.send()
		slow := <-calls
		(<-calls).fail()
		<-proposed
		c.setIntercept(nil)
		slow.pass()
		if !pendingOutcome(first) {
			t.Error("an entry was confirmed past the proposed seal")
		}
		c.setOnPropose(nil)
		close(resume)
		c.must(errors.Join(<-first, <-second))
		l.expect(0, 3)
	})
}

func TestSweepSealsLedgersOfTopicsThatNobodyLoads(t *testing.T) {
	scripted(t, 3, nil, func(t *testing.T, c *cluster) {
		ref := c.topic("a")
		l := c.node("n1").open(ref)
		l.put(90)
		l.put(10)
		n := c.node("n1").restart()
		c.eventually("the ledger is sealed", func() bool { return c.ledgers(ref)[0].Sealed })
		var size int64
		for _, ledger := range c.ledgers(ref) {
			size += ledger.Bytes
		}
		if log, _, _ := c.state.Log(ref); log.Next != 100 || size != 100*124 || n.Stats().Logs != 0 {
			t.Errorf("log: %+v", log)
		}
	})
}
