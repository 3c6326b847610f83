package ledger

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"
)

func TestSweepLooksOnlyAtTopicsThatChangeOrNeedWork(t *testing.T) {
	const topics = 100
	scripted(t, 2, func(c *cluster) { c.config.SweepEvery = time.Millisecond }, func(t *testing.T, c *cluster) {
		n := c.node("n1")
		write := func(name string) {
			l := n.open(c.topic(name))
			l.put(1)
			c.must(l.Close(c.context()))
		}
		expect := func(when string, ledgers, underReplicated, watched int) {
			t.Helper()
			time.Sleep(5 * time.Second)
			synctest.Wait()
			h, seen := n.sweeper.health(), len(n.sweeper.index.watched)
			if h.Ledgers != ledgers || h.UnderReplicated != underReplicated || seen != watched {
				t.Fatalf("%s there are %d ledgers, %d that lack copies and %d watched topics; want %d, %d and %d",
					when, h.Ledgers, h.UnderReplicated, seen, ledgers, underReplicated, watched)
			}
		}
		for i := range topics {
			write(fmt.Sprint("t", i))
		}
		expect("at rest", topics, 0, 0)

		state := n.cfg.Metadata.State()
		listed := state.TopicsListed()
		write("another")
		expect("after a write", topics+1, 0, 0)
		if more := state.TopicsListed() - listed; more > 0 {
			t.Errorf("one write and five idle seconds took passes over %d topics", more)
		}

		c.node("n2").stop()
		expect("while a store is down", topics+1, topics+1, topics+1)
		c.node("n2").restart()
		expect("at rest again", topics+1, 0, 0)
	})
}
