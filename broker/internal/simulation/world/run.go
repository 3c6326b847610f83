package world

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime/debug"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/sched"
	"github.com/weir/weir/metadata"
)

var (
	seedCount  = flag.Uint64("sim.seeds", 0, "how many seeds to run (default 300; 20 with -short or -race)")
	firstSeed  = flag.Uint64("sim.first", 1, "the first of those seeds")
	replaySeed = flag.Uint64("sim.seed", 0, "replay this seed alone, and print its events")
)

const (
	maxFailures = 5
	// largeRun is the number of seeds from which a run must reach every rare event.
	largeRun = 300
)

func seeds() (first, count uint64) {
	switch {
	case *replaySeed != 0:
		return *replaySeed, 1
	case *seedCount != 0:
		return *firstSeed, *seedCount
	case testing.Short() || raceDetector:
		return *firstSeed, 20
	}
	return *firstSeed, largeRun
}

// RunSeeds runs a scenario for each seed that the flags ask for. A large run fails unless it reaches each of the
// events, since a simulation that no longer gets to a race passes without testing it.
func RunSeeds(t *testing.T, scenario func(*World), events []string) {
	defer debug.SetGCPercent(debug.SetGCPercent(1000)) // The heap is tiny, and turns over fast.
	first, count := seeds()
	reached, failures := map[string]int{}, 0
	for seed := first; seed < first+count && failures < maxFailures; seed++ {
		if _, failure := runSeed(seed, *replaySeed != 0, reached, scenario); failure != "" {
			failures++
			t.Errorf("seed %d: %s\nreplay it with: -run '^%s$' -sim.seed=%d", seed, failure, t.Name(), seed)
		}
	}
	t.Log(reached)
	if count < largeRun || t.Failed() {
		return
	}
	for _, event := range events {
		if reached[event] == 0 {
			t.Errorf("no seed reached: %s", event)
		}
	}
}

// CheckReplays runs a twentieth of the seeds twice, and fails if two runs of one seed differ.
func CheckReplays(t *testing.T, scenario func(*World)) {
	first, count := seeds()
	for seed := first; seed < first+max(count/20, 1); seed++ {
		once, _ := runSeed(seed, false, map[string]int{}, scenario)
		again, _ := runSeed(seed, false, map[string]int{}, scenario)
		if once != again {
			t.Errorf("two runs of seed %d differ", seed)
		}
	}
}

func runSeed(seed uint64, verbose bool, reached map[string]int, scenario func(*World)) (trace uint64, failed string) {
	sim := sched.NewSim(seed)
	w := &World{
		Sim: sim, Outside: sim.Start(), Random: rand.New(rand.NewPCG(seed, 1)), Truth: metadata.NewState(),
		Reached: reached, cut: map[link]bool{}, lastArrival: map[link]time.Time{}, verbose: verbose,
	}
	defer func() {
		trace = w.trace
		switch r := recover().(type) {
		case nil:
		case failure:
			failed = string(r)
		default:
			failed = fmt.Sprintf("%v\n%s", r, debug.Stack())
		}
	}()
	scenario(w)
	for _, n := range w.Nodes {
		if n.Up != nil {
			n.Up.countEvents()
		}
	}
	// A failed seed isn't closed, since its panic may have left a lock held.
	sim.Close()
	return w.trace, ""
}
