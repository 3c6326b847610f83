package dispatcher

import (
	"testing"
	"time"
)

const lowKey, highKey = 100, 60_000

func TestSlotsMatchPulsarsAndReachBothConsumers(t *testing.T) {
	r := newFixture(t, Config{Type: KeyShared})
	r.attach(1, 10, ConsumerOptions{})
	r.attach(2, 10, ConsumerOptions{})
	for i, key := range []string{"key-shared-0", "key-shared-1", "key-shared-2"} {
		equal(t, key, Slot([]byte(key)), []uint16{30051, 9321, 34195}[i])
		r.publish(1, Entry{Key: Slot([]byte(key))})
	}
	r.expect(seqs(2), seqs(0, 1))
}

func TestOnlyMovedKeysWait(t *testing.T) {
	r := newFixture(t, Config{Type: KeyShared})
	r.attach(1, 10, ConsumerOptions{})
	r.publish(1, Entry{Key: lowKey})
	r.expect(seqs(0))
	r.attach(2, 10, ConsumerOptions{})
	for _, key := range []uint16{lowKey, lowKey + 1, highKey, lowKey} {
		r.publish(1, Entry{Key: key})
	}
	r.expect(seqs(3), seqs(2))
	r.expectStall(StallKeyHeld)
	r.Ack(0, 1)
	r.expect(nil, seqs(1, 4))
}

func TestUnclaimedKeysWaitForAnOwner(t *testing.T) {
	r := newFixture(t, Config{Type: KeyShared})
	r.attach(1, 10, ConsumerOptions{Ranges: []SlotRange{{highKey, highKey}}})
	r.publish(1, Entry{Key: lowKey})
	r.publish(1, Entry{Key: highKey})
	r.expect(seqs(1))
	r.expectStall(StallKeyUnowned)
	r.attach(2, 10, ConsumerOptions{Ranges: []SlotRange{{0, lowKey}}})
	r.expect(nil, seqs(0))
}

func TestLookAheadIsBounded(t *testing.T) {
	r := newFixture(t, Config{Type: KeyShared, lookAhead: 100})
	r.attach(1, 10, ConsumerOptions{})
	r.attach(2, 0, ConsumerOptions{})
	for range 2 {
		r.publish(99, Entry{Key: lowKey})
		r.publish(1, Entry{Key: highKey})
	}
	r.expect(seqs(99))
	equal(t, "waiting", r.waiting(), 100)
	r.expectStall(StallNoPermits)
	r.Remove(2)
	r.Flow(1, 1000)
	r.run()
	equal(t, "unacked", r.Stats().Unacked, 200)
}

func TestChunksFollowTheirFirstWhenTheKeyMoves(t *testing.T) {
	r := newFixture(t, Config{Type: KeyShared})
	r.attach(1, 10, ConsumerOptions{})
	r.publish(1, Entry{Key: lowKey, Chunk: 7})
	r.expect(seqs(0))
	r.attach(2, 10, ConsumerOptions{})
	r.publish(2, Entry{Key: lowKey, Chunk: 7})
	r.expect(seqs(1, 2))
	r.Redeliver(1, seqs(1))
	r.expect(nil, seqs(0, 1, 2))
}

func TestChunksWaitForTheirConsumerAlone(t *testing.T) {
	r := newFixture(t, Config{Type: Shared})
	r.attach(1, 1, ConsumerOptions{})
	r.attach(2, 10, ConsumerOptions{})
	r.publish(3, Entry{Chunk: 7})
	r.publish(1, Entry{})
	r.expect(seqs(0), seqs(3))
	r.Remove(1)
	r.expect(nil, seqs(0, 1, 2))
}

func TestMillionDelayedAreCheapAndHoldNothingUp(t *testing.T) {
	if testing.Short() {
		t.Skip("dispatches a million entries")
	}
	const waiting = 1_000_000
	r := newFixture(t, Config{Type: KeyShared})
	due := r.now.Add(time.Hour)
	r.attach(1, 1, ConsumerOptions{})
	r.publish(waiting, Entry{DeliverAt: due.UnixMilli()})
	r.publish(1, Entry{})
	var reads int
	used := heapGrowth(func() { reads = r.run() })
	t.Logf("%d reads, %d bytes", reads, used)
	if used > 32e6 || reads > waiting/400 || len(r.got[1]) != 1 {
		t.Fatalf("%d reads and %d bytes to deliver %v", reads, used, r.got)
	}

	r.Flow(1, 2)
	r.now = due.Add(-time.Nanosecond)
	r.expect()
	r.expectStall(StallDelayed)
	next, _ := r.NextDeadline()
	equal(t, "the deadline is the due time", next.Equal(due), true)
	r.now = due
	if grown := heapGrowth(func() { r.expect(seqs(0, 1)) }); grown > 0 {
		t.Errorf("coming due took %d more bytes", grown)
	}
}

func TestReadingPausesAtMaxDelayed(t *testing.T) {
	r := newFixture(t, Config{Type: Shared, maxDelayed: 2})
	r.attach(1, 10, ConsumerOptions{})
	r.publish(3, Entry{DeliverAt: r.now.UnixMilli() + 1})
	r.publish(1, Entry{})
	r.expect()
	equal(t, "delayed", r.Stats().Delayed, 2)
	r.expectStall(StallDelayed)
	r.AckBelow(2)
	r.expect(seqs(3))
}

// With the look-ahead full, a read for a consumer's own queue starts past the first due chunk.
func TestDueChunksKeepTheirOrderWhenReadInPassing(t *testing.T) {
	r := newFixture(t, Config{Type: KeyShared, lookAhead: 2})
	r.attach(1, 1, ConsumerOptions{})
	r.attach(2, 10, ConsumerOptions{})
	r.publish(1, Entry{Key: highKey})
	for range 2 {
		r.publish(1, Entry{Key: highKey, Chunk: 7, DeliverAt: r.now.UnixMilli() + 1})
		r.publish(1, Entry{Key: highKey})
	}
	r.expect(seqs(0))
	r.now = r.now.Add(time.Millisecond)
	r.Flow(1, 10)
	r.expect(seqs(2, 4, 1, 3))
}
