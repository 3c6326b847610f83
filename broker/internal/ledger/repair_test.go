package ledger

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/weir/weir/metadata"
)

// sealed writes a log through n1 and closes it.
func (c *cluster) sealed(entries, size int) metadata.LogRef {
	ref := c.topic("a")
	l := c.node("n1").open(ref)
	l.size = size
	l.put(entries)
	c.must(l.Close(c.context()))
	return ref
}

// repaired waits until some nodes hold all of a log, and health agrees.
func (c *cluster) repaired(ref metadata.LogRef, entries int64, names ...string) {
	c.t.Helper()
	for _, name := range names {
		n := c.node(name)
		c.eventually(name+" has all entries", func() bool {
			return n.LedgersOn(n.self) == len(c.ledgers(ref)) && !n.store.Health().InDoubt && n.holding(ref) == entries
		})
		c.eventually(name+" reports no lack of copies", func() bool {
			h := n.Health()
			return h.Ledgers > 0 && h.UnderReplicated == 0
		})
	}
}

func TestOneNodeGrowsToThreeAtTheRepairRate(t *testing.T) {
	setUp := func(c *cluster) { c.config.RepairRate, c.config.BlockBytes = 100<<10, 16<<10 }
	scripted(t, 1, setUp, func(t *testing.T, c *cluster) {
		ref, start := c.sealed(1000, 1000), time.Now()
		c.start("n2", newDisk())
		c.start("n3", newDisk())
		c.eventually("health shows it", func() bool { return c.node("n2").Health().UnderReplicated == 1 })
		c.repaired(ref, 1000, "n2", "n3")
		if took := time.Since(start); took < 19*time.Second || took > 30*time.Second {
			t.Errorf("2,000 KiB at 100 KiB a second took %s", took)
		}
		c.node("n1").stop()
		c.node("n2").open(ref).expect(0, 1000)
	})
}

func TestWipedStoreIsRefilled(t *testing.T) {
	scripted(t, 3, smallLedgers, func(_ *testing.T, c *cluster) {
		ref := c.topic("a")
		c.node("n1").open(ref).put(200)
		for _, name := range []string{"n1", "n2", "n3"} {
			c.node(name).wipe()
			c.repaired(ref, 200, "n1", "n2", "n3")
		}
		c.node("n1").open(ref).expect(0, 200)
	})
}

func TestRepairPassesFences(t *testing.T) {
	scripted(t, 3, nil, func(_ *testing.T, c *cluster) {
		ref := c.topic("a")
		c.setIntercept(func(k call) bool { return isAdd(k) && k.to == "n3" })
		l := c.node("n1").open(ref)
		l.put(20)
		l.put(1)
		c.setIntercept(nil)
		c.node("n3").open(ref)
		c.repaired(ref, 21, "n3")
	})
}

func TestRepairDoesWhatItCanWhileANodeIsDownAndThenRests(t *testing.T) {
	scripted(t, 3, nil, func(t *testing.T, c *cluster) {
		ref, n := c.topic("a"), c.node("n2")
		c.setIntercept(func(k call) bool { return isAdd(k) && k.to == "n2" })
		l := c.node("n1").open(ref)
		l.put(20)
		l.put(1)
		c.setIntercept(nil)
		c.node("n1").stop()
		n.own()
		c.eventually("n2 has all", func() bool { return c.ledgers(ref)[0].Sealed && n.holding(ref) == 21 })
		time.Sleep(time.Minute)
		reads := n.store.Stats().Reads
		time.Sleep(5 * time.Minute)
		more := n.store.Stats().Reads - reads
		if more != 0 || !n.LacksCopies(ref.Topic, &c.ledgers(ref)[0]) || n.Replication(ref.Topic).WriteQuorum != 3 {
			t.Errorf("%d more reads; ledgers: %+v", more, c.ledgers(ref))
		}
		c.node("n1").restart()
		c.repaired(ref, 21, "n1")
	})
}

func TestCopiesOfALeavingOrLongDeadNodeGoElsewhere(t *testing.T) {
	for name, depart := range map[string]func(*cluster){
		"leaving": func(c *cluster) {
			c.must(c.state.Apply(metadata.SetNodeState{Name: "n1", Boot: 1, State: metadata.Leaving}))
		},
		"dead": func(c *cluster) { c.node("n1").stop() },
	} {
		t.Run(name, func(t *testing.T) {
			scripted(t, 3, replicated(3, 2, 2), func(t *testing.T, c *cluster) {
				ref, start := c.sealed(300, 100), time.Now()
				n := c.start("n4", newDisk())
				depart(c)
				c.eventually("no ledger names it", func() bool { return n.LedgersOn(c.node("n1").self) == 0 })
				waited := time.Since(start) > 10*time.Minute
				if waited != (name == "dead") || n.Stats().RepairedBytes > 200*124 {
					t.Errorf("it took %s and %d bytes", time.Since(start), n.Stats().RepairedBytes)
				}
				c.repaired(ref, 200, "n2", "n3", "n4")
				c.node("n1").stop()
				c.node("n2").stop()
				n.open(ref).expect(0, 300)
			})
		})
	}
}

func TestLeavingStoreKeepsItsCopyUntilThereAreEnoughOthers(t *testing.T) {
	scripted(t, 2, nil, func(t *testing.T, c *cluster) {
		ref := c.sealed(10, 100)
		c.start("n3", newDisk()).stop()
		c.must(c.state.Apply(metadata.SetNodeState{Name: "n1", Boot: 1, State: metadata.Leaving}))
		n := c.node("n2").wipe()
		time.Sleep(time.Minute)
		stores := c.ledgers(ref)[0].Stores
		if len(stores) != 2 || n.LedgersOn(c.node("n1").self) != 1 || n.holding(ref) != 10 {
			t.Fatalf("with one spare, the stores are %v", stores)
		}
		c.node("n3").restart()
		c.repaired(ref, 10, "n2", "n3")
	})
}

func TestDamageThatAReadFindsIsMended(t *testing.T) {
	scripted(t, 3, nil, func(t *testing.T, c *cluster) {
		ref, n := c.topic("a"), c.node("n1")
		l := n.open(ref)
		l.size = 1000
		l.put(1000)
		time.Sleep(time.Second)
		n.damage(100)
		l.expect(0, 1000)
		c.eventually("the open ledger is sealed", func() bool { return c.ledgers(ref)[0].Sealed })
		c.repaired(ref, 1000, "n1")
		c.node("n2").stop()
		c.node("n3").stop()
		n.open(ref).expect(0, 1000)
	})
}

func TestDamagedJournalIsMended(t *testing.T) {
	scripted(t, 3, nil, func(t *testing.T, c *cluster) {
		ref, n := c.topic("a"), c.node("n3")
		l := c.node("n1").open(ref)
		l.put(50)
		time.Sleep(time.Second)
		n.stop()
		n.damage(20)
		n = n.restart()
		if !n.store.Health().InDoubt {
			t.Fatal("the store saw no damage")
		}
		c.repaired(ref, 50, "n3")
		c.eventually("it takes new entries", func() bool { l.put(1); return c.shape(ref) == "3/3/2" })
	})
}

func TestAcceptLossInASealedLedger(t *testing.T) {
	scripted(t, 1, nil, func(t *testing.T, c *cluster) {
		ref, n, ctx := c.sealed(1000, 1000), c.node("n1"), c.context()
		if losses, err := n.AcceptLoss(ctx, ref, c.epoch(ref)); len(losses) != 0 || err != nil {
			t.Fatalf("a whole log lost %v (%v)", losses, err)
		}
		n.damage(100)
		l := n.open(ref)
		if _, err := l.Read(ctx, 100, 1, 1); !errors.Is(err, ErrLost) || !strings.Contains(err.Error(), "damaged") {
			t.Fatalf("the read gave %v", err)
		}
		c.eventually("health names it", func() bool { return len(n.Health().Lost) == 1 })

		losses, err := n.AcceptLoss(ctx, ref, c.epoch(ref))
		want := []Loss{{Ledger: 1, From: 100, To: 101, Entries: 1}}
		if err != nil || !slices.Equal(losses, want) || !errors.Is(<-l.failed, ErrFenced) {
			t.Fatalf("lost %+v (%v)", losses, err)
		}
		l = n.open(ref)
		l.expect(0, 100)
		l.expect(101, 1000)
		if entries, err := l.Read(ctx, 100, 1, 1); err != nil || entries[0].First() != 101 || len(l.Gaps()) != 1 {
			t.Errorf("a read in the gap gave %v; gaps: %v", err, l.Gaps())
		}
		c.repaired(ref, 999, "n1")
		losses, err = n.AcceptLoss(ctx, ref, c.epoch(ref))
		if len(losses) != 0 || err != nil || len(n.Health().Lost) != 0 {
			t.Errorf("the second time it lost %v (%v)", losses, err)
		}
	})
}

func TestLedgerWhoseStoresAreAllGoneIsNamedAtOnce(t *testing.T) {
	scripted(t, 1, func(c *cluster) { c.config.RepairRate = 100 << 10 }, func(t *testing.T, c *cluster) {
		c.sealed(1000, 100)
		n := c.node("n1").wipe()
		time.Sleep(5 * time.Second)
		if lost := n.Health().Lost; len(lost) != 1 {
			t.Errorf("health names %v", lost)
		}
	})
}

func TestNoAlarmForALedgerThatWasDeletedMeanwhile(t *testing.T) {
	for deleted, want := range map[bool]int{true: 0, false: 1} {
		core, logs := observer.New(zap.ErrorLevel)
		scripted(t, 1, func(c *cluster) { c.config.Log = zap.New(core) }, func(t *testing.T, c *cluster) {
			ref, n := c.sealed(100, 100), c.node("n1")
			ledger := c.ledgers(ref)[0]
			synctest.Wait()
			if deleted {
				c.unseen.Store(new(metadata.Command(metadata.TrimLog{Log: ref, Epoch: c.epoch(ref), Below: 100})))
			}
			n.sweeper.mu.Lock()
			run := func(done func(error)) { done(ErrLost) }
			n.sweeper.queued = []job{{ref: ref, ledger: ledger.ID, revision: ledger.Revision, run: run}}
			n.sweeper.mu.Unlock()
			n.sweeper.runJobs()
			synctest.Wait()
			if alarms := logs.FilterMessageSnippet("may have lost data").Len(); alarms != want {
				t.Errorf("deleted: %v; %d alarms, want %d", deleted, alarms, want)
			}
		})
	}
}

func TestAcceptLossOfAnOpenLedger(t *testing.T) {
	scripted(t, 1, nil, func(t *testing.T, c *cluster) {
		ref, n, ctx := c.topic("a"), c.node("n1"), c.context()
		n.open(ref).put(50)
		n.stop()
		n.damage(20)
		n.damage(49)
		n = n.restart()
		if _, err := n.tryOpen(ref); !errors.Is(err, ErrLost) {
			t.Fatalf("Open gave %v", err)
		}
		losses, err := n.AcceptLoss(ctx, ref, c.epoch(ref))
		if want := []Loss{{1, 20, 21, 1, false}, {1, 49, maxSpan, 0, true}}; err != nil || !slices.Equal(losses, want) {
			t.Fatalf("lost %+v (%v)", losses, err)
		}
		l := n.open(ref)
		l.expect(0, 20)
		l.expect(21, 49)
		last, err := l.Last(ctx)
		c.must(err)
		if entries, err := l.Read(ctx, 49, 1, 1); len(entries) != 0 || err != nil || last.First() != 48 {
			t.Errorf("the last entry is %d, and a read past it gave %v (%v)", last.First(), entries, err)
		}
		c.repaired(ref, 48, "n1")
		l.put(1)
		if entries, err := l.Read(ctx, 49, 1, 1); err != nil || entries[0].First() != maxSpan {
			t.Errorf("the next entry: %v", err)
		}
	})
}

func TestAcceptLossWaitsForAMemberThatMayHaveACopy(t *testing.T) {
	scripted(t, 2, nil, func(t *testing.T, c *cluster) {
		ref := c.sealed(10, 100)
		c.node("n2").stop()
		n := c.node("n1").wipe()
		losses, err := n.AcceptLoss(c.context(), ref, c.epoch(ref))
		if len(losses) != 0 || err == nil || !strings.Contains(err.Error(), "n2") {
			t.Fatalf("lost %v (%v)", losses, err)
		}
		c.must(c.state.Apply(metadata.RemoveNode{Name: "n2", Store: c.node("n2").self}))
		losses, err = n.AcceptLoss(c.context(), ref, c.epoch(ref))
		if err != nil || !slices.Equal(losses, []Loss{{1, 0, 10, 10, false}}) {
			t.Fatalf("lost %v (%v)", losses, err)
		}
		c.repaired(ref, 0, "n1")
	})
}
