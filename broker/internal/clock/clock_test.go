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

// rig is a clock on a machine whose time the test moves.
type rig struct {
	*Clock
	awake, asleep, skew time.Duration
	logs                *observer.ObservedLogs
}

func newRig(skew time.Duration) *rig {
	core, logs := observer.New(zap.InfoLevel)
	r := &rig{skew: skew, logs: logs}
	r.Clock = newClock(machine{
		wall:      func() time.Time { return r.truth().Add(r.skew) },
		awake:     func() time.Duration { return r.awake },
		suspended: func() time.Duration { return r.asleep },
	}, zap.New(core))
	return r
}

func (r *rig) truth() time.Time { return time.Unix(1_800_000_000, 0).Add(r.awake + r.asleep) }

func (r *rig) hear(skews ...time.Duration) {
	for i, skew := range skews {
		r.Observe(string(rune('a'+i)), r.truth().Add(skew))
	}
}

func (r *rig) expectError(t *testing.T, want time.Duration, when string) {
	t.Helper()
	if got := r.Now().Sub(r.truth()); got != want {
		t.Errorf("%s, the time is off by %v, want %v", when, got, want)
	}
}

func TestNothingIsCutOffEarlyHoweverTheClockJumps(t *testing.T) {
	const age = time.Hour
	for seed := range uint64(50) {
		random, r := rand.New(rand.NewPCG(seed, 0)), newRig(0)
		type message struct{ stamp, stored time.Time }
		var messages []message
		for range 300 {
			switch pause := time.Duration(random.Int64N(int64(age) / int64(1+seed*4))); random.IntN(4) {
			case 0:
				r.asleep += pause
			case 1:
				r.awake += pause
			default:
				r.skew = time.Duration(random.Int64N(3)-1) * time.Duration(random.Int64N(int64(year))>>random.IntN(30))
			}
			messages = append(messages, message{r.Now(), r.truth()})
			cutoff := r.Cutoff(age)
			for _, m := range messages {
				if trueAge := r.truth().Sub(m.stored); m.stamp.Before(cutoff) && trueAge < age-2*minJump {
					t.Fatalf("seed %d: a message is cut off at the age of %v", seed, trueAge)
				}
			}
		}
		r.awake += age
		if want := r.Now().Add(-age); !r.Cutoff(age).Equal(want) || len(r.past) > maxJumps {
			t.Fatalf("seed %d: an hour after the last jump the cutoff is %v, want %v; %d jumps are kept", seed,
				r.Cutoff(age), want, len(r.past))
		}
	}
}

func TestSuspensionCountsAsTimeAndIsNoJump(t *testing.T) {
	r := newRig(0)
	stamp, uptime := r.Now(), r.Uptime()
	r.asleep = 8 * time.Hour
	if !stamp.Before(r.Cutoff(7*time.Hour)) || r.Uptime()-uptime != 8*time.Hour || r.logs.Len() > 0 {
		t.Errorf("after 8 hours asleep the cutoff is %v, the uptime %v and the log %v", r.Cutoff(7*time.Hour),
			r.Uptime(), r.logs.All())
	}
}

func TestStampsAreDatedAcrossJumps(t *testing.T) {
	r := newRig(0)
	stamps := map[time.Duration]time.Time{-time.Minute: r.Now().Add(-time.Minute)}
	for _, r.skew = range []time.Duration{0, year, -time.Hour, 0} {
		r.Now()
		r.awake += 10 * time.Second
		stamps[r.awake] = r.Now()
		r.awake += 10 * time.Second
	}
	stamps[r.awake] = r.Now().Add(5 * year)
	for want, stamp := range stamps {
		if got := r.UptimeAt(stamp); got != want {
			t.Errorf("the stamp %v is dated %v, want %v", stamp, got, want)
		}
	}
}

func TestMajorityDecidesTheTime(t *testing.T) {
	r := newRig(year)
	r.SetMembers(3)
	if cutoff := r.Cutoff(0); cutoff.Unix() != 0 {
		t.Errorf("before any peer is heard the cutoff is %v", cutoff)
	}
	r.hear(0)
	if cutoff := r.Cutoff(0); !cutoff.Equal(r.truth()) {
		t.Errorf("while two clocks disagree the cutoff is %v, not the earlier", cutoff)
	}
	r.hear(0, time.Second)
	r.expectError(t, 0, "against two that agree")
	if r.Skew("") != year || r.Skew("b") != 0 || r.logs.FilterMessageSnippet("far from").Len() != 1 {
		t.Errorf("the skews are %v and %v, and the log is %v", r.Skew(""), r.Skew("b"), r.logs.All())
	}
	r.skew = 2 * time.Second
	r.expectError(t, 2*time.Second, "within the tolerance")
	r.skew = -year
	r.expectError(t, 0, "straight after a jump")
	r.awake += time.Minute
	r.hear(0)
	r.expectError(t, 0, "with one peer gone")
	r.skew = time.Hour
	r.hear(time.Hour, time.Hour)
	r.expectError(t, time.Hour, "once all clocks are put forward")
	r.skew = 0
	r.SetMembers(1)
	r.expectError(t, 0, "once it is alone")
}

func TestDisputeIsReportedAndEndsTheWait(t *testing.T) {
	r := newRig(0)
	r.SetMembers(2)
	if !r.awaitsCheck() {
		t.Error("an unchecked clock doesn't wait")
	}
	r.hear(time.Minute)
	r.AwaitCheck(context.Background())
	r.expectError(t, 0, "in a dispute")
	if r.Skew("a") != time.Minute || r.logs.FilterMessageSnippet("no majority").Len() != 1 {
		t.Errorf("the peer's skew is %v, and the log is %v", r.Skew("a"), r.logs.All())
	}
}

func TestDisputeWithANodeDownIsReportedOnceItLasts(t *testing.T) {
	r := newRig(year)
	r.SetMembers(3)
	for readings := 1; readings <= patience+1; readings++ {
		r.hear(0)
		if reported := r.logs.FilterMessageSnippet("no majority").Len() > 0; reported != (readings > patience) {
			t.Errorf("after %d readings the log is %v", readings, r.logs.All())
		}
	}
}

func TestArrivalsAreExactAndBounded(t *testing.T) {
	r := newRig(0)
	r.Arrived(1, 0, r.truth())
	stamp := r.truth().Add(-time.Hour)
	r.Arrived(1, 1, stamp)
	r.awake = time.Minute
	r.Arrived(1, 2, stamp.Add(time.Minute))
	runs := r.Runs([]uint64{1})
	if len(runs) != 1 || runs[0].From != 1 || runs[0].Last != time.Minute {
		t.Fatalf("the runs are %+v", runs)
	}
	if arrival, found := runs[0].Arrival(1, stamp); !found || arrival != 0 {
		t.Errorf("the first entry arrived at %v, %v", arrival, found)
	}
	for i := range int64(2 * maxRuns) {
		r.awake += time.Minute
		r.Arrived(1, 3+i, stamp)
	}
	if count := len(r.Runs([]uint64{1})); count != maxRuns {
		t.Errorf("a ledger has %d runs", count)
	}
	for ledger := range uint64(maxLedgers) {
		r.Arrived(2+ledger, 0, stamp)
	}
	if len(r.arrivals.runs) != maxLedgers || len(r.Runs([]uint64{1})) > 0 {
		t.Errorf("%d ledgers are remembered", len(r.arrivals.runs))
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
