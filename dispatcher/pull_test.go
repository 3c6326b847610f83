package dispatcher

import (
	"math"
	"testing"
	"time"
)

func TestPullsCutThroughAnEntryInTurn(t *testing.T) {
	r := newFixture(t, Config{Type: Pull, Pull: PullConfig{MaxAckPending: 4, AckWait: time.Second}})
	r.publish(1, Entry{Count: 9, Excluded: []uint64{0b10}})
	r.attach(1, 2, ConsumerOptions{})
	r.attach(2, 3, ConsumerOptions{})
	r.expect(seqs(0, 2), seqs(3, 4))
	r.expectStall(StallUnackedCap)
	r.Ack(0, 1)
	r.Remove(2)
	equal(t, "info", r.PullInfo(), PullInfo{
		Delivered: 5, DeliveredConsumerSeq: 4, AckFloor: 2, AckFloorConsumerSeq: 1, AckPending: 3,
	})

	r.Nak(3, math.MaxInt64, r.now)
	r.now = r.now.Add(time.Second)
	r.attach(3, 9, ConsumerOptions{})
	r.expect(nil, nil, seqs(2, 4, 5))
	r.SetPullConfig(PullConfig{MaxAckPending: 5})
	r.expect(nil, nil, seqs(6))
}

func TestLoweredMaxDeliverAndNewFilterApplyToPendingMessages(t *testing.T) {
	r := newFixture(t, Config{Type: Pull})
	r.publish(2, Entry{})
	r.attach(1, 9, ConsumerOptions{})
	r.expect(seqs(0, 1))
	r.Nak(0, 0, r.now)
	r.log[0].Excluded = []uint64{1}
	r.SetPullConfig(PullConfig{MaxDeliver: 1})
	r.Nak(1, 0, r.now)
	r.expect()
	equal(t, "floor", r.cursor.Floor(), 2)
	equal(t, "pending", r.PullInfo().AckPending, 0)
}

func TestOneSlowMessageKeepsLittleState(t *testing.T) {
	r := newFixture(t, Config{Type: Pull})
	r.attach(1, math.MaxInt, ConsumerOptions{})
	for seq := range int64(5000) {
		r.publish(1, Entry{})
		r.run()
		r.now = r.now.Add(time.Microsecond)
		r.InProgress(0, r.now)
		if seq > 0 {
			r.Ack(seq, seq+1)
		}
	}
	if p := r.strategy.(*puller); len(p.runs) > 2*staleSlack || len(p.timers) > 2*staleSlack {
		t.Errorf("%d runs and %d timers are kept", len(p.runs), len(p.timers))
	}
	r.now = r.now.Add(30 * time.Second)
	r.expect(seqs(0))
}
