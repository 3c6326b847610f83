package ledger

import (
	"sync/atomic"
	"testing"
	"time"
)

func TestTimesRecoverFromAClockThatWasAhead(t *testing.T) {
	const year = 365 * 24 * time.Hour
	var skew atomic.Int64
	setUp := func(c *cluster) {
		c.config.WallClock = func() time.Time { return time.Now().Add(time.Duration(skew.Load())) }
	}
	scripted(t, 3, setUp, func(t *testing.T, c *cluster) {
		n, ref, ctx, start := c.node("n1"), c.topic("a"), c.context(), time.Now()
		l := n.open(ref)
		// Ten entries are stored each second. Some are in flight when the clock is put right.
		for _, off := range []time.Duration{0, year, 0, 0, year, 0, -time.Minute} {
			skew.Store(int64(off))
			for range 5 {
				l.send()
			}
			if off == year {
				skew.Store(0)
			}
			l.put(5)
			time.Sleep(time.Second)
		}
		skew.Store(0)
		for range 2 {
			// The last ten have the time of those before them, since a small step back is not followed.
			for second, want := range []int64{0, 10, 20, 30, 40, 50, 70} {
				if found, err := l.FindTime(ctx, start.Add(time.Duration(second)*time.Second)); found != want ||
					err != nil {
					t.Errorf("second %d is found at %d, want %d (%v)", second, found, want, err)
				}
			}
			for _, ledger := range l.Ledgers() {
				if time.Unix(0, max(ledger.FirstTime, ledger.LastTime)).After(time.Now()) {
					t.Errorf("ledger %d is dated in the future", ledger.ID)
				}
			}
			n = n.restart()
			l = n.open(ref)
		}
		l.expect(0, 70)
	})
}
