package ledger

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/metadata"
)

// upgraded is scripted at cluster version 2.
func upgraded(t *testing.T, nodes int, setUp func(*cluster), script func(*testing.T, *cluster)) {
	scripted(t, nodes, func(c *cluster) {
		c.must(c.state.Apply(metadata.RaiseVersion{Version: 2}))
		if setUp != nil {
			setUp(c)
		}
	}, script)
}

// fill writes sealed ledgers of so many entries each, a millisecond apart.
func (l *testLog) fill(counts ...int) {
	for _, count := range counts {
		time.Sleep(time.Millisecond)
		l.put(count)
		l.n.c.must(l.Seal(l.n.c.context()))
	}
}

// keeping returns a rewrite of all of a log's sealed ledgers that keeps some sequences.
func (l *testLog) keeping(keep func(int64) bool) Rewrite {
	r := Rewrite{Keep: func(e entry.Entry) entry.Entry {
		if keep(e.First()) {
			return e
		}
		return nil
	}}
	for _, ledger := range l.Ledgers() {
		if ledger.Sealed {
			r.Ledgers = append(r.Ledgers, ledger.ID)
		}
	}
	return r
}

func only(sequences ...int64) func(int64) bool {
	return func(sequence int64) bool { return slices.Contains(sequences, sequence) }
}

func all(int64) bool { return true }

func (l *testLog) rewrite(keep func(int64) bool) {
	l.n.c.t.Helper()
	l.n.c.must(l.Rewrite(l.n.c.context(), l.keeping(keep)))
}

// expectOnly checks that a read at each sequence below end gives the next of those wanted, with and without the cache.
func (l *testLog) expectOnly(end int64, want ...int64) {
	t, ctx := l.n.c.t, l.n.c.context()
	t.Helper()
	for _, cached := range []bool{false, true} {
		for from := range end {
			if !cached {
				l.mu.Lock()
				l.blocks.spans = nil
				l.mu.Unlock()
			}
			entries, err := l.Read(ctx, from, 2, 1<<20)
			i, _ := slices.BinarySearch(want, from)
			if err != nil || (len(entries) == 0) != (i == len(want)) {
				t.Fatalf("a read at %d gave %d entries and error %v", from, len(entries), err)
			}
			for j, e := range entries {
				if e.First() != want[i+j] || !bytes.Equal(e.Body(), bodyOf(e.First(), len(e.Body()))) {
					t.Fatalf("a read at %d gave entry %d in place %d", from, e.First(), j)
				}
			}
		}
	}
	last, err := l.Last(ctx)
	if err != nil || (last == nil) != (len(want) == 0) || last != nil && last.First() != want[len(want)-1] {
		t.Fatalf("the last entry is %q (%v), want the last of %v", last, err, want)
	}
}

func (n *node) holdsLedgers(count int) func() bool {
	return func() bool { return n.store.Stats().Ledgers == count }
}

func TestRewriteKeepsOnlySurvivors(t *testing.T) {
	for _, shape := range [][4]int{{1, 1, 1, 100}, {3, 3, 2, 100}, {3, 2, 2, 100}, {3, 1, 1, 100}, {3, 2, 2, 1000}} {
		t.Run(fmt.Sprint(shape), func(t *testing.T) {
			setUp := func(c *cluster) {
				replicated(shape[0], shape[1], shape[2])(c)
				c.config.BlockBytes = 600
			}
			upgraded(t, shape[0], setUp, func(t *testing.T, c *cluster) {
				ref, ctx := c.topic("a"), c.context()
				l := c.node("n1").open(ref)
				l.size = shape[3]
				l.fill(20, 20, 20)
				l.expect(0, 60)
				old, want := c.ledgers(ref), []int64{3, 4, 5, 19, 41, 42, 50}
				l.rewrite(only(want...))
				l.expectOnly(60, want...)

				now := c.ledgers(ref)
				g := now[0]
				if len(now) != 1 || g.FirstSequence != 0 || g.EndSequence != 60 || StoredMessages(g) != 7 ||
					g.FirstTime != old[0].FirstTime || g.LastTime != old[2].LastTime || g.Bytes != 7*old[0].Bytes/20 {
					t.Errorf("%+v became %+v", old, now)
				}
				for at, want := range map[int64]int64{0: 3, old[1].FirstTime: 41, old[2].LastTime + 1: 60} {
					if found, err := l.FindTime(ctx, time.Unix(0, at)); found != want || err != nil {
						t.Errorf("a search by time gave %d (%v), want %d", found, err, want)
					}
				}

				l.rewrite(only(4, 42))
				l.expectOnly(60, 4, 42)
				l.rewrite(only())
				l.expectOnly(60)
				l.fill(2)
				l.expectOnly(62, 60, 61)
				l.rewrite(only(60))
				l = c.node("n1").restart().open(ref)
				l.expectOnly(62, 60)
				c.eventually("the old ledgers are deleted", l.n.holdsLedgers(1))
				c.eventually("the new one is checked", func() bool { return c.ledgers(ref)[0].Unchecked == 0 })
			})
		})
	}
}

func TestRewriteReplacesEntriesAndSkipsDeadStretches(t *testing.T) {
	upgraded(t, 1, func(c *cluster) { c.config.BlockBytes = 1000 }, func(t *testing.T, c *cluster) {
		ref, ctx, n := c.topic("a"), c.context(), c.node("n1")
		l := n.open(ref)
		l.fill(1000)
		r, shift := l.keeping(all), int64(1)
		r.Skip = func(sequence int64) int64 {
			if sequence <= 700 {
				return 700
			}
			return 1000
		}
		r.Keep = func(e entry.Entry) entry.Entry {
			if e.First() != 700 {
				return nil
			}
			replacement := entry.New(1, bodyOf(700, 5))
			replacement.Stamp(e.First()+shift, e.Time())
			return replacement
		}
		r.Messages = func(entry.Entry) int { return 0 }
		if err := l.Rewrite(ctx, r); err == nil || !strings.Contains(err.Error(), "replacement of entry 700") {
			t.Fatalf("a replacement at another sequence gave %v", err)
		}
		shift = 0
		c.must(l.Rewrite(ctx, r))
		g, read := c.ledgers(ref)[0], n.store.Stats().ReadBytes
		if StoredMessages(g) != 0 || g.Bytes != 29 || read > 2000 {
			t.Errorf("reading %d bytes gave %+v", read, g)
		}
		l.expectOnly(1000, 700)
	})
}

func TestRewriteRefusesBadRuns(t *testing.T) {
	var ahead atomic.Int64
	setUp := func(c *cluster) {
		c.config.WallClock = func() time.Time { return time.Now().Add(time.Duration(ahead.Load())) }
	}
	scripted(t, 1, setUp, func(t *testing.T, c *cluster) {
		l := c.node("n1").open(c.topic("a"))
		l.fill(1, 1)
		ahead.Store(int64(time.Hour))
		l.fill(1)
		ahead.Store(0)
		l.fill(1)
		l.put(1)
		refuses := func(cause string, ids ...uint64) {
			t.Helper()
			err := l.Rewrite(c.context(), Rewrite{Ledgers: ids})
			if err == nil || !strings.Contains(err.Error(), cause) {
				t.Errorf("a rewrite of %v gave %v, want %q", ids, err, cause)
			}
		}
		refuses("weir cluster upgrade", 1)
		c.must(c.state.Apply(metadata.RaiseVersion{Version: 2}))
		refuses("no ledger")
		refuses(ErrChanged.Error(), 1, 3)
		refuses(ErrChanged.Error(), 5)
		refuses(ErrChanged.Error(), 9)
		refuses("the time falls", 3, 4)
		l.expect(0, 5)
	})
}

func TestAStoreThatLacksEntriesDoesNotPassForAHole(t *testing.T) {
	upgraded(t, 3, nil, func(t *testing.T, c *cluster) {
		ref := c.topic("a")
		l := c.node("n1").open(ref)
		l.fill(30)
		// n2 gets only the entries at 0 and 25, and repair can't reach it.
		c.setIntercept(func(call call) bool {
			lost := call.to == "n2" && call.Op == store.OpAdd && call.Index != 0 && call.Index != 5
			if lost {
				call.fail()
			}
			return lost
		})
		l.rewrite(func(sequence int64) bool { return sequence%5 == 0 })
		l = c.node("n2").open(ref)
		l.expectOnly(30, 0, 5, 10, 15, 20, 25)

		c.setIntercept(func(call call) bool { call.fail(); return true })
		l = l.n.open(ref)
		ctx, cancel := context.WithTimeout(c.context(), time.Second)
		defer cancel()
		if entries, err := l.Read(ctx, 3, 1, 1); !errors.Is(err, ErrTooFewStores) {
			t.Errorf("with only its own store, a read gave %q (%v)", entries, err)
		}
		c.setIntercept(nil)
		c.repaired(ref, 6, "n1", "n2", "n3")
	})
}

func TestLossesBeforeAndAfterARewrite(t *testing.T) {
	upgraded(t, 1, nil, func(t *testing.T, c *cluster) {
		ref, n, ctx := c.topic("a"), c.node("n1"), c.context()
		flush := func() { // Damage is found only in segments.
			other := n.open(c.topic(fmt.Sprint(time.Now().UnixNano())))
			other.next, other.size = 1000, 10_000
			other.fill(30)
		}
		accept := func(want ...Loss) *testLog {
			t.Helper()
			if losses, err := n.AcceptLoss(ctx, ref, c.epoch(ref)); err != nil || !slices.Equal(losses, want) {
				t.Fatalf("lost %+v (%v), want %+v", losses, err, want)
			}
			return n.open(ref)
		}
		l := n.open(ref)
		l.fill(20, 20)
		flush()
		n.damage(12)
		if err := l.Rewrite(ctx, l.keeping(all)); !errors.Is(err, ErrLost) {
			t.Fatalf("a rewrite over damage gave %v", err)
		}
		l = accept(Loss{Ledger: 1, From: 12, To: 13, Entries: 1})
		l.rewrite(only(2, 8, 12, 15, 22, 30, 35))
		carried := []metadata.Gap{{FromIndex: 2, ToIndex: 2, FromSequence: 12, ToSequence: 13}}
		if !slices.Equal(l.Gaps(), carried) {
			t.Fatalf("the gaps are %+v", l.Gaps())
		}
		l = accept() // Holes are no loss.
		l.expectOnly(40, 2, 8, 15, 22, 30, 35)

		time.Sleep(10 * time.Second) // The old copies go.
		flush()
		n.damage(15)
		n.damage(35)
		id := c.ledgers(ref)[0].ID
		if entries, err := n.open(ref).Read(ctx, 31, 1, 1); !errors.Is(err, ErrLost) {
			t.Fatalf("a read before a damaged entry gave %q (%v)", entries, err)
		}
		l = accept(Loss{Ledger: id, From: 9, To: 22, Entries: 1}, Loss{Ledger: id, From: 31, To: 40, Entries: 1})
		l.expectOnly(40, 2, 8, 22, 30)
		l.rewrite(all)
		l.expectOnly(40, 2, 8, 22, 30)
		if g := c.ledgers(ref)[0]; len(g.Lost) != 2 || StoredMessages(g) != 4 {
			t.Errorf("the ledger is %+v", g)
		}
	})
}

func TestRewriteSurvivesCollectionAndRepairButNotATrim(t *testing.T) {
	upgraded(t, 1, func(c *cluster) { c.config.BlockBytes = 100 }, func(t *testing.T, c *cluster) {
		ref, n, ctx := c.topic("a"), c.node("n1"), c.context()
		l := n.open(ref)
		l.fill(5, 5, 5)
		l.rewrite(func(sequence int64) bool {
			if sequence == 3 { // A deletion makes the store collect, and a repair changes a revision.
				c.must(c.state.Apply(metadata.SuspectLedger{Log: ref, Ledger: 2}))
				other := n.open(c.topic("b"))
				other.fill(1)
				c.must(other.Trim(ctx, 1))
				time.Sleep(10 * time.Second)
			}
			return true
		})
		l.expect(0, 15)

		l.fill(5)
		err := l.Rewrite(ctx, l.keeping(func(sequence int64) bool {
			if sequence == 19 {
				c.must(l.Trim(ctx, 15))
			}
			return true
		}))
		if !errors.Is(err, ErrChanged) {
			t.Errorf("a rewrite of a trimmed ledger gave %v", err)
		}
		c.eventually("the copy is deleted", n.holdsLedgers(1))
		l.expect(15, 20)
	})
}

func TestAReadThatLosesItsLedgerLooksAgain(t *testing.T) {
	upgraded(t, 1, nil, func(t *testing.T, c *cluster) {
		ref, n := c.topic("a"), c.node("n1")
		l := n.open(ref)
		l.fill(5)
		// The store hears of the commit and deletes the old ledger, while the node's metadata is behind.
		c.setOnPropose(func(command metadata.Command) {
			if commit, ok := command.(metadata.CommitRewrite); ok {
				n.store.Collect(commit.Ledger, roaring64.New(), c.mustAsync)
				synctest.Wait()
				c.unseen.Store(&command)
				l.expect(0, 5)
			}
		})
		l.rewrite(all)
	})
}

func TestRewritesTakeTurnsAtTheirRate(t *testing.T) {
	// run rewrites logs together, and returns the most that ran at once, and the time that all took.
	run := func(c *cluster, logs []*testLog) (most int64, took time.Duration) {
		var group sync.WaitGroup
		var mu sync.Mutex
		began := time.Now()
		c.setOnPropose(func(metadata.Command) {
			feed := c.state.Follow(0)
			defer feed.Close()
			reserved := feed.Take().Reserved
			mu.Lock()
			defer mu.Unlock()
			most = max(most, int64(len(reserved)))
		})
		for _, l := range logs {
			group.Go(func() { c.mustAsync(l.Rewrite(c.context(), l.keeping(all))) })
		}
		group.Wait()
		c.setOnPropose(nil)
		return most, time.Since(began)
	}
	upgraded(t, 1, func(c *cluster) { c.config.RewriteRate = 1 << 20 }, func(t *testing.T, c *cluster) {
		n := c.node("n1")
		var small, large []*testLog
		for i := range 164 {
			l := n.open(c.topic(fmt.Sprint(i)))
			if i < 4 {
				l.size, large = 10<<10, append(large, l)
				l.fill(100)
			} else {
				small = append(small, l)
				l.fill(1, 1)
			}
		}
		c.commitTime.Store(int64(20 * time.Millisecond))
		if most, took := run(c, small); most > maxSmallRewrites || took > 500*time.Millisecond {
			t.Errorf("160 merges of two commits each ran %d at once, in %s", most, took)
		}
		if most, took := run(c, large); most != maxLargeRewrites || took < 4*time.Second || took > 6*time.Second {
			t.Errorf("4 rewrites of 1 MiB ran %d at once, in %s", most, took)
		}

		time.Sleep(10 * time.Second)
		n.disk.SetCapacity(n.disk.Used() + 1000<<10) // The reserve is 1 MiB.
		c.eventually("the disk is low", func() bool { return n.store.Health().LowDisk })
		if most, _ := run(c, small[:10]); most != 1 {
			t.Errorf("on a low disk %d ran at once", most)
		}
	})
}

func TestRewriteLeavesHalfOfTheReserve(t *testing.T) {
	upgraded(t, 1, nil, func(t *testing.T, c *cluster) {
		n := c.node("n1")
		l := n.open(c.topic("a"))
		l.size = 10 << 10
		l.fill(300)
		synctest.Wait()
		// The reserve is 1 MiB, and what is in the write cache has yet to take its room.
		capacity := n.disk.Used() + n.store.Stats().WriteCacheBytes + 1000<<10
		n.disk.SetCapacity(capacity)
		c.eventually("the disk is low", func() bool { return n.store.Health().LowDisk })
		err := l.Rewrite(c.context(), l.keeping(all))
		if free := capacity - n.disk.Used(); !errors.Is(err, ErrLowDisk) || free < 512<<10-rewriteBatchBytes-32<<10 {
			t.Fatalf("a copy that is too large left %d bytes, and gave %v", free, err)
		}
		c.eventually("the copy is deleted", n.holdsLedgers(1))
		time.Sleep(time.Second)
		l.rewrite(func(sequence int64) bool { return sequence%20 == 0 })
		c.eventually("publishes go on", func() bool { return l.Writable() == nil })
	})
}

func TestAppendsGoOnWhileSealTimesRaft(t *testing.T) {
	scripted(t, 1, nil, func(t *testing.T, c *cluster) {
		ref, ctx := c.topic("a"), c.context()
		l := c.node("n1").open(ref)
		c.must(l.Seal(ctx))
		l.put(1)
		c.commitTime.Store(int64(100 * time.Millisecond))
		sealed := make(chan error, 1)
		go func() { sealed <- l.Seal(ctx) }()
		synctest.Wait()
		if pendingOutcome(l.send()) {
			t.Error("an append waits for the trial commit")
		}
		c.must(<-sealed)
		if ledgers := c.ledgers(ref); len(ledgers) != 1 || !ledgers[0].Sealed || StoredMessages(ledgers[0]) != 2 {
			t.Errorf("the ledgers are %+v", ledgers)
		}
	})
}

func TestRewriteNeedsAQuorumOfEveryEntry(t *testing.T) {
	upgraded(t, 3, nil, func(t *testing.T, c *cluster) {
		ref := c.topic("a")
		l := c.node("n1").open(ref)
		l.fill(10)
		c.setIntercept(func(call call) bool {
			lost := call.Op == store.OpAdd && call.Index == 7
			if lost {
				call.fail()
			}
			return lost
		})
		err := l.Rewrite(c.context(), l.keeping(all))
		if !errors.Is(err, ErrTooFewStores) || c.ledgers(ref)[0].Rewritten {
			t.Errorf("with one copy of an entry, a rewrite gave %v and %+v", err, c.ledgers(ref))
		}
	})
}

func TestADeposedOwnerDoesNotReadALaterRewrite(t *testing.T) {
	upgraded(t, 2, func(c *cluster) { c.config.SweepEvery = time.Hour }, func(t *testing.T, c *cluster) {
		ref := c.topic("a")
		deposed := c.node("n1").open(ref)
		deposed.fill(10)
		c.node("n2").open(ref).rewrite(only(5))
		if entries, err := deposed.Read(c.context(), 0, 1, 1); !errors.Is(err, ErrFenced) {
			t.Errorf("the read gave %q (%v)", entries, err)
		}
	})
}

func TestRewriteKeepsHalfItsRateWhenSyncsAreSlow(t *testing.T) {
	upgraded(t, 2, nil, func(t *testing.T, c *cluster) {
		l := c.node("n1").open(c.topic("a"))
		l.size = 4 << 10
		l.fill(1024)
		c.setIntercept(func(call call) bool {
			time.AfterFunc(10*time.Millisecond, call.pass)
			return true
		})
		began := time.Now()
		l.rewrite(all)
		if took := time.Since(began); took > 350*time.Millisecond {
			t.Errorf("4 MiB took %s", took)
		}
	})
}
