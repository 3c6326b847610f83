package dispatcher

import (
	"errors"
	"fmt"
	"math"
	"testing"

	"github.com/weir/weir/cursor"
)

var allTypes = []Type{Exclusive, Shared, Failover, KeyShared, Pull}

// consumeInRounds grants 1,000 permits twenty times, and returns the entries read and messages sent.
func consumeInRounds(t *testing.T, config Config, batch int) (entries, messages int) {
	r := newFixture(t, config)
	r.publish(25_000, Entry{Count: batch})
	for range 20 {
		if r.byID[1] == nil {
			r.attach(1, 0, ConsumerOptions{})
		}
		r.Flow(1, 1000)
		r.run()
		if c := r.consumer(1); c.Permits > 0 || c.Permits <= -int64(batch) {
			t.Fatalf("%d permits are left", c.Permits)
		}
	}
	return int(r.Stats().EntriesRead), int(r.Stats().Unacked)
}

func TestEntriesReadFollowPermitsOverTheAverage(t *testing.T) {
	for _, kind := range allTypes {
		for _, batch := range []int{1, 500} {
			t.Run(fmt.Sprint(kind, " batch ", batch), func(t *testing.T) {
				entries, messages := consumeInRounds(t, Config{Type: kind}, batch)
				equal(t, "messages", messages, 20_000)
				equal(t, "entries read", entries, 20_000/batch)
			})
		}
	}
}

func TestImpreciseReadsWasteEntriesButNotPermits(t *testing.T) {
	entries, messages := consumeInRounds(t, Config{Type: Shared, ImpreciseReads: true}, 500)
	equal(t, "messages", messages, 20_000)
	equal(t, "entries read", entries, 20*500)
}

func TestFirstSampleReplacesTheAverage(t *testing.T) {
	r := newFixture(t, Config{Type: Exclusive})
	average := func() float64 { c := r.consumer(1); return c.MessagesPerEntry }
	r.attach(1, 1000, ConsumerOptions{})
	equal(t, "average", average(), 1000)
	r.publish(400, Entry{})
	equal(t, "reads", r.run(), 2)
	equal(t, "average", average(), 1)
	r.publish(1, Entry{Count: 101})
	r.run()
	equal(t, "average", math.Round(average()), 11)
}

func TestReadIsSummedOverEachConsumersOwnAverage(t *testing.T) {
	r := newFixture(t, Config{Type: Shared})
	r.attach(1, 10, ConsumerOptions{})
	r.publish(1000, Entry{Count: 10})
	r.run()
	r.Flow(1, 100)
	r.attach(2, 1500, ConsumerOptions{}) // has no sample yet
	read, _ := r.NextRead(r.now, r.end)
	equal(t, "entries", read.MaxEntries, 10+2)
}

func TestHandOutIsExactWhenBatchesGrow(t *testing.T) {
	r := newFixture(t, Config{Type: Shared})
	r.attach(1, 10, ConsumerOptions{})
	r.publish(1, Entry{})
	r.publish(20, Entry{Count: 500})
	r.expect(seqs(0, 1))
	r.expectStall(StallNoPermits)
}

func TestOverdrawnConsumerDoesNotStarveOthers(t *testing.T) {
	r := newFixture(t, Config{Type: Shared})
	r.publish(3, Entry{Count: 1000})
	r.attach(1, 1, ConsumerOptions{})
	r.expect(seqs(0))
	r.attach(2, 1, ConsumerOptions{})
	r.expect(nil, seqs(1000))
}

func TestPartlyAckedEntryCostsOnlyTheRest(t *testing.T) {
	r := newFixture(t, Config{Type: Exclusive})
	r.publish(2, Entry{Count: 10})
	r.Ack(1, 10)
	r.attach(1, 2, ConsumerOptions{})
	r.expect(seqs(0, 10))
}

func TestStuckConsumersDoNotStallOthers(t *testing.T) {
	r := newFixture(t, Config{Type: Shared, maxUnacked: 2})
	r.expectStall(StallNone)
	r.publish(6, Entry{})
	r.expectStall(StallNoConsumer)
	r.attach(1, 100, ConsumerOptions{})
	r.expect(seqs(0, 1))
	r.expectStall(StallUnackedCap)
	r.attach(2, 100, ConsumerOptions{})
	r.SetWritable(2, false)
	r.attach(3, 100, ConsumerOptions{Priority: 1})
	r.expect(nil, nil, seqs(2, 3))
	r.Remove(1)
	r.expectStall(StallSocketFull)
	r.SetWritable(2, true)
	r.expect(nil, seqs(0, 1))
}

func TestSharedRotatesWithinTheBestPriority(t *testing.T) {
	r := newFixture(t, Config{Type: Shared})
	r.attach(1, 9, ConsumerOptions{Priority: 1})
	r.attach(2, 2, ConsumerOptions{})
	r.attach(3, 3, ConsumerOptions{})
	r.publish(1, Entry{})
	r.expect(nil, seqs(0))
	r.publish(6, Entry{})
	r.expect(seqs(5, 6), seqs(2), seqs(1, 3, 4))
}

func TestRedeliveryReadsOnlyWhatItNeeds(t *testing.T) {
	r := newFixture(t, Config{Type: Shared})
	r.attach(1, 1<<20, ConsumerOptions{})
	r.publish(1000, Entry{Count: 3})
	r.run()
	r.Redeliver(1, seqs(3, 9, 12, 2700))
	equal(t, "reads", r.run(), 2)
	equal(t, "entries read", r.Stats().EntriesRead, 1000+4+1)
	c := r.consumer(1)
	equal(t, "redelivered", c.Redelivered, 4*3)
}

func TestAddRefusals(t *testing.T) {
	claim := func(ranges ...SlotRange) ConsumerOptions { return ConsumerOptions{Ranges: ranges} }
	for name, c := range map[string]struct {
		kind          Type
		first, second ConsumerOptions
		want          error
	}{
		"second exclusive": {Exclusive, claim(), claim(), errBusy},
		"overlap": {KeyShared, claim(SlotRange{10, 20}),
			claim(SlotRange{30, 40}, SlotRange{0, 10}), ErrRanges},
		"overlap with self": {KeyShared, claim(SlotRange{0, 1}), claim(SlotRange{5, 9}, SlotRange{9, 9}), ErrRanges},
		"backwards":         {KeyShared, claim(SlotRange{0, 1}), claim(SlotRange{9, 5}), ErrRanges},
		"sticky and split":  {KeyShared, claim(), claim(SlotRange{0, 1}), errKeyPolicy},
		"order waived":      {KeyShared, claim(), ConsumerOptions{AllowOutOfOrder: true}, errKeyPolicy},
	} {
		r := newFixture(t, Config{Type: c.kind})
		r.attach(1, 0, c.first)
		if err := r.Add(2, c.second); !errors.Is(err, c.want) || len(r.Stats().Consumers) != 1 {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
		if r.Add(1, c.first) == nil {
			t.Errorf("%s: an id was used twice", name)
		}
	}
}

// feed dispatches endless entries of one size until n have been delivered to consumer 1.
func feed(d *Dispatcher, n, batch int, each func(e *Entry)) {
	entries := make([]Entry, 0, 500)
	for n > 0 {
		read, _ := d.NextRead(epoch, math.MaxInt64/4)
		entries = entries[:0]
		for i := range min(n, read.MaxEntries) {
			entries = append(entries, Entry{First: read.From + int64(i*batch), Count: batch, Key: uint16(i)})
		}
		for _, delivery := range d.Dispatch(read, entries, epoch) {
			each(&entries[delivery.Index])
			n--
		}
	}
}

func endless(t testing.TB, kind Type) *Dispatcher {
	r := newFixture(t, Config{Type: kind, Cursor: cursor.New(0)})
	r.attach(1, math.MaxInt, ConsumerOptions{})
	return r.Dispatcher
}

func TestEntryEndAsTheFloorMoves(t *testing.T) {
	for _, batch := range []int{1, 7, 500} {
		d := endless(t, Exclusive)
		feed(d, 200_000/batch, batch, func(e *Entry) {
			for _, seq := range seqs(e.First, e.end()-1) {
				if end, known := d.EntryEnd(seq); !known || end != e.end() {
					t.Fatalf("the entry of %d ends at %d (known: %t), want %d", seq, end, known, e.end())
				}
			}
			d.AckBelow(e.First + 1)
		})
		if end, known := d.EntryEnd(0); !known || end > int64(batch) {
			t.Errorf("the first entry ends at %d (known: %t)", end, known)
		}
		_, known := d.EntryEnd(d.Position())
		equal(t, "an entry never dispatched is known", known, false)
		if marks := d.bounds.marks.len(); marks > 4*boundsSweepInterval {
			t.Errorf("%d marks are kept", marks)
		}
	}
}

func TestConsumerThatNeverAcksCostsLittle(t *testing.T) {
	for batch, limit := range map[int]int64{1: 64 << 10, 500: 5_000_000} {
		d := endless(t, Exclusive)
		if used := heapGrowth(func() { feed(d, 500_000, batch, func(*Entry) {}) }); used > limit+128<<10 {
			t.Errorf("500,000 entries of %d take %d bytes", batch, used)
		}
		end, _ := d.EntryEnd(0)
		equal(t, "end of the first entry", end, int64(batch))
	}
}

func TestAcksDoNotAllocate(t *testing.T) {
	for _, kind := range allTypes {
		d := endless(t, kind)
		feed(d, 2000, 2, func(*Entry) {})
		var first int64
		allocs := testing.AllocsPerRun(900, func() {
			end, _ := d.EntryEnd(first)
			d.Ack(first, end)
			d.Ack(end, end+1)
			d.Ack(end+1, end+2)
			first += 4
		})
		equal(t, kind.String()+" allocations", allocs, 0)
		equal(t, "unacked", d.Stats().Unacked, 4000-first)
	}
}

// BenchmarkDeliverAndAck reports the cost of one unbatched message, from its read to its ack.
func BenchmarkDeliverAndAck(b *testing.B) {
	for _, kind := range allTypes {
		for name, stuck := range map[string]int64{"in order": -1, "above a hole": 0} {
			b.Run(fmt.Sprint(kind, " ", name), func(b *testing.B) {
				d := endless(b, kind)
				b.ReportAllocs()
				feed(d, b.N, 1, func(e *Entry) {
					if end, _ := d.EntryEnd(e.First); e.First != stuck {
						d.Ack(e.First, end)
					}
				})
			})
		}
	}
}
