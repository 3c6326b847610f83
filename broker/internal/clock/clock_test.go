package clock

import (
	"context"
	"math/rand/v2"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/weir/weir/broker/internal/sched"
)

const year = 365 * 24 * time.Hour

// testClock is a clock on a machine whose time the test moves.
type testClock struct {
	*Clock
	awake, asleep, skew time.Duration
	logs                *observer.ObservedLogs
}

func newTestClock(skew time.Duration) *testClock {
	core, logs := observer.New(zap.InfoLevel)
	c := &testClock{skew: skew, logs: logs}
	c.Clock = newClock(machine{
		wall:      func() time.Time { return c.truth().Add(c.skew) },
		awake:     func() time.Duration { return c.awake },
		suspended: func() time.Duration { return c.asleep },
	}, zap.New(core))
	return c
}

func (c *testClock) truth() time.Time { return time.Unix(1_800_000_000, 0).Add(c.awake + c.asleep) }

func (c *testClock) hear(skews ...time.Duration) {
	for i, skew := range skews {
		c.Observe(string(rune('a'+i)), c.truth().Add(skew))
	}
}

func (c *testClock) expectError(t *testing.T, want time.Duration, when string) {
	t.Helper()
	if got := c.Now().Sub(c.truth()); got != want {
		t.Errorf("%s, the time is off by %v, want %v", when, got, want)
	}
}

func TestNothingIsCutOffEarlyHoweverTheClockJumps(t *testing.T) {
	const age = time.Hour
	for seed := range uint64(50) {
		random, c := rand.New(rand.NewPCG(seed, 0)), newTestClock(0)
		type message struct{ stamp, stored time.Time }
		var messages []message
		for range 300 {
			switch pause := time.Duration(random.Int64N(int64(age) / int64(1+seed*4))); random.IntN(4) {
			case 0:
				c.asleep += pause
			case 1:
				c.awake += pause
			default:
				c.skew = time.Duration(random.Int64N(3)-1) * time.Duration(random.Int64N(int64(year))>>random.IntN(30))
			}
			messages = append(messages, message{c.Now(), c.truth()})
			cutoff := c.Cutoff(age)
			for _, m := range messages {
				if trueAge := c.truth().Sub(m.stored); m.stamp.Before(cutoff) && trueAge < age-2*minJump {
					t.Fatalf("seed %d: a message is cut off at the age of %v", seed, trueAge)
				}
			}
		}
		c.awake += age
		if want := c.Now().Add(-age); !c.Cutoff(age).Equal(want) || len(c.past) > maxJumps {
			t.Fatalf("seed %d: an hour after the last jump the cutoff is %v, want %v; %d jumps are kept", seed,
				c.Cutoff(age), want, len(c.past))
		}
	}
}

func TestSuspensionCountsAsTimeAndIsNoJump(t *testing.T) {
	c := newTestClock(0)
	stamp, uptime := c.Now(), c.Uptime()
	c.asleep = 8 * time.Hour
	if !stamp.Before(c.Cutoff(7*time.Hour)) || c.Uptime()-uptime != 8*time.Hour || c.logs.Len() > 0 {
		t.Errorf("after 8 hours asleep the cutoff is %v, the uptime %v and the log %v", c.Cutoff(7*time.Hour),
			c.Uptime(), c.logs.All())
	}
}

func TestStampsAreDatedAcrossJumps(t *testing.T) {
	c := newTestClock(0)
	stamps := map[time.Duration]time.Time{-time.Minute: c.Now().Add(-time.Minute)}
	for _, skew := range []time.Duration{0, year, -time.Hour, 0} {
		c.skew = skew
		c.Now()
		c.awake += 10 * time.Second
		stamps[c.awake] = c.Now()
		c.awake += 10 * time.Second
	}
	stamps[c.awake] = c.Now().Add(5 * year)
	for want, stamp := range stamps {
		if got := c.UptimeAt(stamp); got != want {
			t.Errorf("the stamp %v is dated %v, want %v", stamp, got, want)
		}
	}
}

func TestMajorityDecidesTheTime(t *testing.T) {
	c := newTestClock(year)
	c.SetMembers(3)
	if cutoff := c.Cutoff(0); cutoff.Unix() != 0 {
		t.Errorf("before any peer is heard the cutoff is %v", cutoff)
	}
	c.hear(0)
	if cutoff := c.Cutoff(0); !cutoff.Equal(c.truth()) {
		t.Errorf("while two clocks disagree the cutoff is %v, not the earlier", cutoff)
	}
	c.hear(0, time.Second)
	c.expectError(t, 0, "against two that agree")
	if c.Skew("") != year || c.Skew("b") != 0 || c.logs.FilterMessageSnippet("far from").Len() != 1 {
		t.Errorf("the skews are %v and %v, and the log is %v", c.Skew(""), c.Skew("b"), c.logs.All())
	}
	c.skew = 2 * time.Second
	c.expectError(t, 2*time.Second, "within the tolerance")
	c.skew = -year
	c.expectError(t, 0, "straight after a jump")
	c.awake += time.Minute
	c.hear(0)
	c.expectError(t, 0, "with one peer gone")
	c.skew = time.Hour
	c.hear(time.Hour, time.Hour)
	c.expectError(t, time.Hour, "once all clocks are put forward")
	c.skew = 0
	c.SetMembers(1)
	c.expectError(t, 0, "once it is alone")
}

func TestDisputeIsReportedAndEndsTheWait(t *testing.T) {
	c := newTestClock(0)
	c.SetMembers(2)
	if !c.checkPending() {
		t.Error("an unchecked clock doesn't wait")
	}
	c.hear(time.Minute)
	c.AwaitCheck(context.Background())
	c.expectError(t, 0, "in a dispute")
	if c.Skew("a") != time.Minute || c.logs.FilterMessageSnippet("no majority").Len() != 1 {
		t.Errorf("the peer's skew is %v, and the log is %v", c.Skew("a"), c.logs.All())
	}
}

func TestDisputeWithANodeDownIsReportedOnceItLasts(t *testing.T) {
	c := newTestClock(year)
	c.SetMembers(3)
	for readings := 1; readings <= maxUndecidedReadings+1; readings++ {
		c.hear(0)
		reported := c.logs.FilterMessageSnippet("no majority").Len() > 0
		if reported != (readings > maxUndecidedReadings) {
			t.Errorf("after %d readings the log is %v", readings, c.logs.All())
		}
	}
}

func TestArrivalsAreExactAndBounded(t *testing.T) {
	c := newTestClock(0)
	c.Arrived(1, 0, c.truth())
	stamp := c.truth().Add(-time.Hour)
	c.Arrived(1, 1, stamp)
	c.awake = time.Minute
	c.Arrived(1, 2, stamp.Add(time.Minute))
	runs := c.Runs([]uint64{1})
	if len(runs) != 1 || runs[0].From != 1 || runs[0].Last != time.Minute {
		t.Fatalf("the runs are %+v", runs)
	}
	if arrival, found := runs[0].Arrival(1, stamp); !found || arrival != 0 {
		t.Errorf("the first entry arrived at %v, %v", arrival, found)
	}
	for i := range int64(2 * maxRuns) {
		c.awake += time.Minute
		c.Arrived(1, 3+i, stamp)
	}
	if count := len(c.Runs([]uint64{1})); count != maxRuns {
		t.Errorf("a ledger has %d runs", count)
	}
	for ledger := range uint64(maxLedgers) {
		c.Arrived(2+ledger, 0, stamp)
	}
	if len(c.arrivals.runs) != maxLedgers || len(c.Runs([]uint64{1})) > 0 {
		t.Errorf("%d ledgers are remembered", len(c.arrivals.runs))
	}
}

func TestSimulatedClockWaitsAndAgesInVirtualTime(t *testing.T) {
	sim := sched.NewSim(1)
	defer sim.Close()
	process := sim.Start()
	c := NewSimulated(process, zap.NewNop())
	c.SetMembers(3)
	process.Spawn(func() { c.AwaitCheck(context.Background()) })
	for sim.Step() {
	}
	if c.Uptime() != firstCheckWait || !c.Now().Equal(sim.Now()) {
		t.Errorf("after a wait for peers that never answer, the uptime is %v and the time %v", c.Uptime(), c.Now())
	}
}
