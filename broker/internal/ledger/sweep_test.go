package ledger

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"
)

func TestScansSlowDownWhileThereIsNothingToDo(t *testing.T) {
	const topics, tick = 100, time.Millisecond
	scripted(t, 2, func(c *cluster) { c.config.SweepEvery = tick }, func(t *testing.T, c *cluster) {
		n := c.node("n1")
		for i := range topics {
			l := n.open(c.topic(fmt.Sprint("t", i)))
			l.put(1)
			c.must(l.Close(c.context()))
		}
		// untilScan lets time pass up to the next scan, which shows by counting the ledgers again.
		untilScan := func() time.Duration {
			synctest.Wait()
			start := time.Now()
			n.sweeper.mu.Lock()
			n.sweeper.ledgers = 0
			n.sweeper.mu.Unlock()
			for n.sweeper.health().Ledgers == 0 && time.Since(start) < time.Second {
				time.Sleep(tick)
				synctest.Wait()
			}
			return time.Since(start)
		}
		expectPause := func(when string, want time.Duration) {
			t.Helper()
			if got := untilScan(); got != want {
				t.Fatalf("%s the next scan came after %s, want %s", when, got, want)
			}
		}
		finishWork := func() {
			time.Sleep(time.Second)
			untilScan()
		}

		finishWork()
		expectPause("at rest", 25*time.Millisecond)
		c.node("n2").stop()
		expectPause("when a store went down", tick)
		expectPause("while ledgers lack copies", 5*time.Millisecond)
		c.node("n2").restart()
		finishWork()
		expectPause("at rest again", 25*time.Millisecond)
	})
}
