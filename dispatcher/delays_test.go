package dispatcher

import (
	"fmt"
	"slices"
	"testing"
	"time"
)

// fickleIndex is a DelayIndex that does all that one may: it learns of entries from other subscriptions, releases
// them early, and keeps the dispatcher waiting for its reads.
type fickleIndex struct {
	*world
	held    []Entry // in order
	clock   int64
	reading bool
}

func (x *fickleIndex) event() {
	switch op := x.rng.IntN(20); {
	case op < 4:
		for _, e := range x.fetch(Read{From: x.someSeq(), MaxEntries: 20}) {
			x.Hold(e.First, e.Count, e.DeliverAt)
		}
	case op < 5:
		x.release(func(Entry) bool { return x.oneIn(2) })
	case op < 7:
		x.reading = x.oneIn(3)
	}
}

func (x *fickleIndex) release(match func(Entry) bool) {
	var released []Entry
	x.held = slices.DeleteFunc(x.held, func(e Entry) bool {
		matches := match(e)
		if matches {
			released = append(released, e)
		}
		return matches
	})
	for len(released) > 0 {
		n := 1
		for n < len(released) && released[n].First == released[n-1].end() && released[n].Count == released[0].Count {
			n++
		}
		x.ComeDue(released[0].First, released[0].Count, n)
		released = released[n:]
	}
}

func (x *fickleIndex) Advance(now time.Time) {
	x.clock = now.UnixMilli()
	x.release(func(e Entry) bool { return e.DeliverAt <= x.clock })
}

func (x *fickleIndex) NextDue() (time.Time, bool) { return x.now, len(x.held) > 0 }

func (x *fickleIndex) search(seq int64) int {
	i, _ := slices.BinarySearchFunc(x.held, seq, func(e Entry, seq int64) int { return int(e.end() - 1 - seq) })
	return i
}

func (x *fickleIndex) Hold(first int64, count int, deliverAt int64) bool {
	if deliverAt <= max(x.clock, 0) {
		return false
	}
	if i := x.search(first); i == len(x.held) || x.held[i].First != first {
		x.held = slices.Insert(x.held, i, Entry{First: first, Count: count, DeliverAt: deliverAt})
	}
	return true
}

func (x *fickleIndex) NextHeld(from int64) (start, end int64, ok bool) {
	for _, e := range x.held[x.search(from):] {
		if !ok {
			start, ok = max(e.First, from), true
		} else if e.First != end {
			break
		}
		end = e.end()
	}
	return start, end, ok
}

func (x *fickleIndex) CountHeld(from, to int64) int { return max(x.search(to)-x.search(from), 0) }

func (x *fickleIndex) ReadAhead(int64) bool { return x.reading }

func TestPushTypesMatchModelWithAnIndex(t *testing.T) {
	for kind, seeds := range map[Type]uint64{Failover: 10, Shared: 150, KeyShared: 200} {
		for seed := range seedCount(seeds) {
			t.Run(fmt.Sprint(kind, " seed ", seed), func(t *testing.T) {
				runPushModel(t, kind, seed, new(fickleIndex))
			})
		}
	}
}

func TestAHeldFloorKeepsNothingOfTheEntriesAfterIt(t *testing.T) {
	const entries, perEntry = 200_000, 10
	r := newFixture(t, Config{Type: Shared})
	r.attach(1, 1<<30, ConsumerOptions{})
	r.publish(1, Entry{Count: perEntry, DeliverAt: r.now.Add(time.Hour).UnixMilli()})
	var unacked []int64
	for round := range entries / 1000 {
		r.publish(1000, Entry{Count: perEntry})
		r.run()
		got := r.got[1]
		if round%50 == 0 {
			unacked = append(unacked, got[0])
			r.Ack(got[0], got[0]+3)
			got = got[1:]
		}
		for _, first := range got {
			r.Ack(first, first+perEntry)
		}
	}
	if size := r.bounds.marks.bytes(); size > 2*smallBounds {
		t.Errorf("the bounds of the entries take %d bytes", size)
	}
	for _, first := range append(unacked, 0) {
		end, _ := r.EntryEnd(first)
		equal(t, "the end of an unacknowledged entry", end, first+perEntry)
	}
	_, known := r.EntryEnd(5 * perEntry)
	equal(t, "an acknowledged entry is known", known, true)
	r.AckBelow(unacked[2] + 5)
	equal(t, "unacked", r.Stats().Unacked, 5+perEntry-3)
}
