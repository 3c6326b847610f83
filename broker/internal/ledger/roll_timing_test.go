package ledger

import (
	"testing"
	"time"

	"github.com/weir/weir/metadata"
)

// longestPut appends for a while, in virtual time, and returns the longest wait for a confirmation.
func (l *testLog) longestPut(length time.Duration) (longest time.Duration) {
	for end := time.Now().Add(length); time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
		began := time.Now()
		l.put(1)
		longest = max(longest, time.Since(began))
	}
	return longest
}

func TestLedgerGoesOnWhileRaftIsSlow(t *testing.T) {
	for name, cause := range map[string]func(*cluster, *testLog){
		"a store fails":      func(c *cluster, _ *testLog) { c.setIntercept(unreachable("n3")) },
		"the ledger is full": func(_ *cluster, l *testLog) { l.size = 64 << 10 },
		"a trim":             func(_ *cluster, l *testLog) { l.trim(l.next, func(error) {}) },
	} {
		for _, kind := range []metadata.LogKind{metadata.MessageLog, metadata.StateLog} {
			t.Run(name+" in "+string(kind), func(t *testing.T) {
				setUp := func(c *cluster) { c.config.MaxLedgerBytes = 100 << 10 }
				scripted(t, 3, setUp, func(t *testing.T, c *cluster) {
					ref := c.topic("a")
					ref.Kind = kind
					l := c.node("n1").open(ref)
					l.put(1)
					first := c.ledgers(ref)[0].ID
					isOpen := func() bool {
						ledgers := c.ledgers(ref)
						return len(ledgers) > 0 && ledgers[0].ID == first && !ledgers[0].Sealed
					}
					c.commitTime.Store(int64(2 * time.Second))
					cause(c, l)
					if longest := l.longestPut(5 * time.Second); longest > quickCommit || !isOpen() {
						t.Fatalf("an append waited %v; the ledgers are %+v", longest, c.ledgers(ref))
					}
					c.commitTime.Store(0)
					l.longestPut(3 * time.Second)
					if isOpen() {
						t.Fatal("the roll is still put off, though Raft is quick again")
					}
					l.expect(1, l.next)
				})
			})
		}
	}
}

func TestRollIsNotPutOffForEver(t *testing.T) {
	scripted(t, 3, nil, func(t *testing.T, c *cluster) {
		ref := c.topic("a")
		l := c.node("n1").open(ref)
		l.put(1)
		c.commitTime.Store(int64(time.Second))
		c.setIntercept(unreachable("n3"))
		l.longestPut(maxRollDelay + 5*time.Second)
		if c.shape(ref) != "2/2/2" {
			t.Fatalf("it still writes at %s", c.shape(ref))
		}
		c.commitTime.Store(0)
		l.expect(0, l.next)
	})
}

func TestRollThatCannotWaitCostsOneSlowCommit(t *testing.T) {
	scripted(t, 3, replicated(3, 2, 2), func(t *testing.T, c *cluster) {
		l := c.node("n1").open(c.topic("a"))
		l.put(1)
		c.commitTime.Store(int64(time.Second))
		c.setIntercept(unreachable("n3"))
		if longest := l.longestPut(5 * time.Second); longest != time.Second {
			t.Fatalf("an append waited %v", longest)
		}
		c.commitTime.Store(0)
		l.expect(0, l.next)
	})
}

func TestRollEndsThoughEveryProposalTimesOut(t *testing.T) {
	scripted(t, 3, nil, func(t *testing.T, c *cluster) {
		l := c.node("n1").open(c.topic("a"))
		c.commitTime.Store(int64(6 * time.Second))
		outcome := l.send()
		c.eventually("the append is confirmed", func() bool { return !pendingOutcome(outcome) })
		c.must(<-outcome)
		c.commitTime.Store(0)
		time.Sleep(time.Minute) // the sweep's commits end
	})
}
