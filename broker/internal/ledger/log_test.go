package ledger

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/sched"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/metadata"
)

func smallLedgers(c *cluster) { c.config.MaxLedgerBytes = 5000 }

func TestCallbacksKeepTheirOrderAcrossRolls(t *testing.T) {
	scripted(t, 3, smallLedgers, func(t *testing.T, c *cluster) {
		n, ref := c.node("n1"), c.topic("a")
		l := n.open(ref)
		var next atomic.Int64
		var writers sync.WaitGroup
		for range 4 {
			writers.Go(func() {
				for i := range 200 {
					e := entry.New(1+i%3, make([]byte, 100))
					n.memory.Publishes.Force(int64(len(e)))
					l.Append(e, func(err error) {
						if _, end := l.Bounds(); err != nil || next.Swap(e.End()) != e.First() || end < e.End() {
							t.Errorf("entry %d came out of turn, or with error %v", e.First(), err)
						}
					})
				}
			})
		}
		writers.Wait()
		c.must(l.Close(c.context()))
		synctest.Wait()
		ledgers := c.ledgers(ref)
		last := ledgers[len(ledgers)-1]
		if len(ledgers) < 10 || !last.Sealed || last.EndSequence != 1596 || next.Load() != 1596 {
			t.Errorf("%d ledgers end with %+v, and callbacks reached %d", len(ledgers), last, next.Load())
		}
		if adds := n.store.Stats().Adds; adds != 800 {
			t.Errorf("800 entries took %d writes", adds)
		}
		if err := <-l.send(); !errors.Is(err, ErrClosed) || n.memory.Publishes.Used() != 0 {
			t.Errorf("an append after Close gave %v, and %d bytes are held", err, n.memory.Publishes.Used())
		}
	})
}

func TestOpeningASealedLogCostsNothing(t *testing.T) {
	scripted(t, 3, replicated(3, 3, 3), func(t *testing.T, c *cluster) {
		ref := c.topic("a")
		l := c.node("n1").open(ref)
		l.put(5)
		c.must(l.Close(c.context()))
		proposals := c.proposals.Load()
		c.setIntercept(func(k call) bool { t.Errorf("request %+v", k.Request); return false })
		l = c.node("n2").open(ref)
		if _, end := l.Bounds(); end != 5 || c.proposals.Load() != proposals {
			t.Errorf("it ends at %d, after %d commands", end, c.proposals.Load()-proposals)
		}
	})
}

func TestIdleLogIsSealedAndSmall(t *testing.T) {
	scripted(t, 1, nil, func(t *testing.T, c *cluster) {
		const count = 2000
		n := c.node("n1")
		refs := make([]metadata.LogRef, count)
		for i := range refs {
			refs[i] = c.topic(fmt.Sprint(i))
		}
		n.own()
		synctest.Wait()
		var before, after runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&before)
		goroutines := runtime.NumGoroutine()
		for _, ref := range refs {
			_, err := n.Open(context.Background(), ref, c.epoch(ref), Options{})
			c.must(err)
		}
		runtime.GC()
		runtime.ReadMemStats(&after)
		each := (int64(after.HeapAlloc) - int64(before.HeapAlloc)) / count
		if each > 1024 || runtime.NumGoroutine() > goroutines {
			t.Errorf("an idle log takes %d bytes, and all take %d goroutines", each, runtime.NumGoroutine()-goroutines)
		}

		l := n.open(refs[0])
		l.put(1)
		c.eventually("the idle ledger is sealed", func() bool { return c.ledgers(refs[0])[0].Sealed })
		synctest.Wait()
		l.mu.Lock()
		timers := l.checkScheduled || l.roll.postponed
		l.mu.Unlock()
		if timers {
			t.Error("an idle log keeps a timer")
		}
		l.put(1)
		l.expect(0, 2)
	})
}

func TestTrimDropsWholeLedgersAndKeepsTheSequence(t *testing.T) {
	scripted(t, 1, smallLedgers, func(t *testing.T, c *cluster) {
		n, ref, ctx := c.node("n1"), c.topic("a"), c.context()
		l := n.open(ref)
		l.put(100)
		second := c.ledgers(ref)[1].FirstSequence
		c.must(l.Trim(ctx, second+1))
		entries, err := l.Read(ctx, 0, 1, 1)
		if first, _ := l.Bounds(); first != second || err != nil || entries[0].First() != second {
			t.Fatalf("it starts at %d, not %d (%v)", first, second, err)
		}
		c.must(l.Trim(ctx, 1000))
		if last, err := l.Last(ctx); last != nil || err != nil || len(l.Ledgers()) != 0 {
			t.Errorf("after trimming all: last %v, error %v, ledgers %v", last, err, l.Ledgers())
		}
		c.eventually("the store deletes the ledgers", func() bool { return n.store.Stats().Ledgers == 0 })
		l = n.restart().open(ref)
		if first, end := l.Bounds(); first != 100 || end != 100 {
			t.Errorf("bounds are [%d, %d)", first, end)
		}
	})
}

func TestFindTimeReadsLittle(t *testing.T) {
	for _, shape := range [][3]int{{3, 3, 2}, {3, 2, 2}, {3, 1, 1}} {
		scripted(t, 3, replicated(shape[0], shape[1], shape[2]), func(t *testing.T, c *cluster) {
			n, ctx, start := c.node("n1"), c.context(), time.Now()
			l := n.open(c.topic("a"))
			for range 30 {
				l.put(100)
				time.Sleep(time.Second)
			}
			for at, want := range map[time.Time]int64{
				{}: 0, start: 0, start.Add(1): 100, start.Add(17 * time.Second): 1700,
				start.Add(time.Minute): 3000, time.UnixMilli(1 << 62): 3000,
			} {
				before := n.store.Stats().ReadBytes
				got, err := l.FindTime(ctx, at)
				if read := n.store.Stats().ReadBytes - before; got != want || err != nil || read > 10_000 {
					t.Errorf("%v at %v: found %d, want %d, by reading %d bytes (%v)", shape, at, got, want, read, err)
				}
			}
			if last, err := l.Last(ctx); err != nil || last.First() != 2999 {
				t.Errorf("Last gave %v", err)
			}
		})
	}
}

func TestTailCacheServesActiveFollowersOnly(t *testing.T) {
	scripted(t, 1, func(c *cluster) { c.config.ActiveEntries = 50 }, func(t *testing.T, c *cluster) {
		n := c.node("n1")
		l := n.open(c.topic("a"))
		wantTail := func(when string, entries int64) {
			t.Helper()
			if got := n.Stats().TailBytes; got != entries*124 {
				t.Fatalf("%s the tail holds %d bytes, want %d entries", when, got, entries)
			}
		}
		l.put(100)
		wantTail("with no follower", 0)
		slow, fast := l.Follow(), l.Follow()
		slow.MoveTo(0)
		l.put(10)
		wantTail("with a backlogged follower", 0)

		slow.MoveTo(100)
		fast.MoveTo(110)
		l.put(20)
		wantTail("with followers near the end", 20)
		l.expect(110, 130)
		if n.Stats().TailHits != 20 || n.Stats().StoreReads != 0 {
			t.Errorf("reads at the tail: %+v", n.Stats())
		}
		fast.MoveTo(130)
		wantTail("while one has yet to read", 20)
		l.put(20)
		wantTail("once that one is 50 behind", 20)
		if slow.Active() || !fast.Active() {
			t.Errorf("active: slow %v, fast %v", slow.Active(), fast.Active())
		}
		slow.MoveTo(140)
		fast.Close()
		wantTail("once it has caught up and the other has gone", 10)
		l.Abandon()
		wantTail("after the log's end", 0)
	})
}

func TestStuckFollowerGivesWayInAFullTailCache(t *testing.T) {
	scripted(t, 1, func(c *cluster) { c.memory = 100 << 10 }, func(t *testing.T, c *cluster) {
		n := c.node("n1")
		stuck, busy := n.open(c.topic("a")), n.open(c.topic("b"))
		stuck.Follow().MoveTo(0)
		stuck.put(500)
		follower := busy.Follow()
		for from := int64(0); from < 200; from += 20 {
			follower.MoveTo(from)
			busy.put(20)
			busy.expect(from, from+20)
			if s := n.Stats(); s.StoreReads != 0 || s.TailBytes > n.memory.TailCache {
				t.Fatalf("%+v with a limit of %d", s, n.memory.TailCache)
			}
		}
		stuck.expect(0, 500)
	})
}

func TestReadCache(t *testing.T) {
	refuse := func() bool { return false }
	// 2,000 entries of 1 KiB outgrow the queue of recent blocks, and fit ristretto.
	for name, tc := range map[string]struct {
		keepBlock         func() bool // nil for ristretto
		memory            int64
		firstPass, second uint64 // the most entries that a pass may take from the store
	}{
		"is shared":                 {nil, 40 << 20, 2000, 0},
		"ristretto refuses all":     {refuse, 40 << 20, 2000, 2000},
		"holds not even one block":  {refuse, 100 << 10, 16 * 2000, 16 * 2000},
		"is smaller than a backlog": {nil, 10 << 20, 2000, 2000},
	} {
		t.Run(name, func(t *testing.T) {
			setUp := func(c *cluster) { c.config.KeepBlock, c.memory = tc.keepBlock, tc.memory }
			scripted(t, 1, setUp, func(t *testing.T, c *cluster) {
				n := c.node("n1")
				l := n.open(c.topic("a"))
				l.size = 1000
				l.put(2000)
				for pass, most := range []uint64{tc.firstPass, tc.second} {
					before := n.store.Stats().ReadBytes
					l.expect(0, 2000)
					if read := (n.store.Stats().ReadBytes - before) / 1024; read > most {
						t.Errorf("pass %d took %d entries from the store, want at most %d", pass, read, most)
					}
				}
			})
		})
	}
}

func TestReadCacheKeepsWhatMayBeReadAgain(t *testing.T) {
	for name, tc := range map[string]struct {
		followers int
		fetches   []bool // whether each pass takes the backlog from the store
	}{
		"a lone cursor's second pass is kept": {1, []bool{true, true, false}},
		"two cursors share the first":         {2, []bool{true, false}},
	} {
		t.Run(name, func(t *testing.T) {
			scripted(t, 1, func(c *cluster) { c.memory = 40 << 20 }, func(t *testing.T, c *cluster) {
				n := c.node("n1")
				l := n.open(c.topic("a"))
				l.size = 1000
				l.put(2000)
				gone := l.Follow()
				gone.Close()
				gone.Close()
				for range tc.followers {
					l.Follow()
				}
				for pass, fetches := range tc.fetches {
					before := n.store.Stats().ReadBytes
					l.expect(0, 2000)
					read := (n.store.Stats().ReadBytes - before) / 1024
					if fetches && (read < 1700 || read > 2000) || !fetches && read > 0 {
						t.Errorf("pass %d took %d of 2000 entries from the store", pass, read)
					}
				}
			})
		})
	}
}

func TestSmallReadDoesNotPinItsBlock(t *testing.T) {
	b := &block{}
	for i := range int64(10) {
		e := entry.New(1, bodyOf(i, 100))
		e.Stamp(i, time.Now())
		b.entries, b.bytes = append(b.entries, e), b.bytes+int64(len(e))
	}
	if e := b.read(3, readLimits{1, 1})[0]; !slices.Equal(e, b.entries[3]) || &e[0] == &b.entries[3][0] {
		t.Error("a small read is not a copy of its entry")
	}
	if e := b.read(0, readLimits{10, 1 << 20})[0]; &e[0] != &b.entries[0][0] {
		t.Error("a whole block was copied")
	}
}

func TestReadGoesLocalFirstAndAroundASlowStore(t *testing.T) {
	scripted(t, 3, replicated(3, 3, 3), func(t *testing.T, c *cluster) {
		ref := c.topic("a")
		l := c.node("n1").open(ref)
		l.put(100)
		c.setIntercept(func(k call) bool { t.Errorf("request %+v", k.Request); return false })
		l.expect(0, 100)
		c.setIntercept(nil)
		c.must(l.Close(c.context()))

		// A fourth node has no copy, and the first store that it asks hangs.
		var hung atomic.Value
		c.setIntercept(func(k call) bool { return hung.CompareAndSwap(nil, k.to) || hung.Load() == k.to })
		l, start := c.start("n4", newDisk()).open(ref), time.Now()
		l.expect(0, 100)
		if time.Since(start) != hedgeAfter {
			t.Errorf("the read took %s", time.Since(start))
		}
	})
}

func TestFullDiskMakesAppendsWait(t *testing.T) {
	scripted(t, 1, nil, func(t *testing.T, c *cluster) {
		n, ref := c.node("n1"), c.topic("a")
		l := n.open(ref)
		l.put(10)
		n.disk.SetCapacity(n.disk.Used() + 200<<10)
		var outcome <-chan error
		c.eventually("an append waits", func() bool { outcome = l.send(); return pendingOutcome(outcome) })
		time.Sleep(time.Minute)
		if err := l.Writable(); !errors.Is(err, ErrLowDisk) || !pendingOutcome(outcome) {
			t.Fatalf("Writable gave %v", err)
		}
		l.expect(0, 10)
		c.must(l.Trim(c.context(), l.next))

		ref.Kind = metadata.StateLog
		state, err := n.Open(c.context(), ref, c.epoch(ref), Options{Share: n.memory.State, Reserve: true})
		c.must(errors.Join(err, state.Writable()))
		e := entry.New(1, nil)
		n.memory.State.Force(int64(len(e)))
		c.must(sched.AwaitError(c.context(), sched.Real{}, func(done func(error)) { state.Append(e, done) }))

		n.disk.SetCapacity(1 << 40)
		c.must(<-outcome)
		c.eventually("it is writable", func() bool { return l.Writable() == nil })
	})
}

func TestOpenLedgerGoesOnWithoutALeader(t *testing.T) {
	scripted(t, 3, smallLedgers, func(t *testing.T, c *cluster) {
		ref := c.topic("a")
		l := c.node("n1").open(ref)
		l.put(1)
		c.noLeader.Store(true)
		c.node("n3").stop()
		l.put(200)
		l.expect(0, 201)
		if len(c.ledgers(ref)) != 1 {
			t.Errorf("ledgers: %+v", c.ledgers(ref))
		}
		c.noLeader.Store(false)
		c.eventually("the roll that was put off", func() bool { return c.ledgers(ref)[0].Sealed })
	})
}

func TestLogDiesWithItsEpochOrTopic(t *testing.T) {
	scripted(t, 2, nil, func(t *testing.T, c *cluster) {
		n, ref := c.node("n1"), c.topic("a")
		first := n.open(ref)
		first.put(3)
		second := n.open(ref)
		second.expect(0, 3)
		epoch := c.epoch(ref)
		third := c.node("n2").open(ref)
		_, err := n.Open(c.context(), ref, epoch, Options{})
		c.must(c.state.Apply(metadata.DeleteTopic{Name: ref.Topic, Incarnation: ref.Incarnation}))
		for i, err := range []error{<-first.failed, <-first.send(), <-second.failed, err, <-third.failed} {
			if !errors.Is(err, ErrFenced) {
				t.Errorf("error %d is %v", i, err)
			}
		}
	})
}

func TestLedgerSpansBoundedSequences(t *testing.T) {
	scripted(t, 1, nil, func(t *testing.T, c *cluster) {
		n, ref := c.node("n1"), c.topic("a")
		l := n.open(ref)
		for range 3 {
			e := entry.New(maxSpan/2, nil)
			n.memory.Publishes.Force(int64(len(e)))
			c.must(sched.AwaitError(c.context(), sched.Real{}, func(done func(error)) { l.Append(e, done) }))
		}
		if ledgers := l.Ledgers(); len(ledgers) != 2 || ledgers[1].EndSequence != 3*maxSpan/2 {
			t.Errorf("ledgers: %+v", ledgers)
		}
	})
}

func isAdd(k call) bool { return k.Op == store.OpAdd }
