package balance

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"
)

// world simulates a cluster for the shedder: usage is noisy, and reports are a round old.
type world struct {
	t       *testing.T
	rand    *rand.Rand
	shedder shedder
	nodes   []string
	demand  []float64 // of each bundle, as a share of one node
	owner   []string
	reports []nodeSample
	moves   []shedding
}

func newWorld(t *testing.T, seed uint64, nodes int) *world {
	w := &world{t: t, rand: rand.New(rand.NewPCG(seed, 0))}
	for range nodes {
		w.addNode()
	}
	return w
}

func (w *world) addNode() { w.nodes = append(w.nodes, fmt.Sprint("n", len(w.nodes))) }

func (w *world) addBundles(node, count int, demand float64) {
	for range count {
		w.demand, w.owner = append(w.demand, demand), append(w.owner, w.nodes[node])
	}
}

func (w *world) load(node string) float64 {
	load := 0.02 // an idle node's own
	for i, owner := range w.owner {
		if owner == node {
			load += w.demand[i]
		}
	}
	return load
}

// run plays rounds and returns the moves made in them.
func (w *world) run(rounds int) []shedding {
	first := len(w.moves)
	for range rounds {
		w.shedder.observe(w.reports, func(id bundleID) string { return w.owner[id.lower] })
		w.reports = nil
		for _, node := range w.nodes {
			sample := nodeSample{name: node, usage: max(0, w.load(node)+w.rand.NormFloat64()*0.02)}
			for i, owner := range w.owner {
				if owner == node {
					rate := w.demand[i] * 1e5 * (0.95 + 0.1*w.rand.Float64())
					sample.bundles = append(sample.bundles, bundleLoad{Lower: uint32(i), Load: Load{MessageRate: rate}})
				}
			}
			w.reports = append(w.reports, sample)
		}
		for _, move := range w.shedder.decide() {
			if w.owner[move.bundle.lower] != move.from {
				w.t.Fatalf("%+v takes a bundle that %s owns", move, w.owner[move.bundle.lower])
			}
			w.owner[move.bundle.lower] = move.to
			w.moves = append(w.moves, move)
		}
	}
	return w.moves[first:]
}

// imbalance returns the greatest distance of a node's true load from the average.
func (w *world) imbalance() (worst float64) {
	average := 0.0
	for _, node := range w.nodes {
		average += w.load(node) / float64(len(w.nodes))
	}
	for _, node := range w.nodes {
		worst = max(worst, math.Abs(w.load(node)-average))
	}
	return worst
}

// converge runs for well over a bundle's cooldown, and checks the outcome.
func (w *world) converge(phase string) {
	w.t.Helper()
	before := w.imbalance()
	moves := w.run(2*cooldownRounds + 50)
	left := map[shedding]bool{}
	for _, m := range moves {
		if left[shedding{bundle: m.bundle, from: m.to}] {
			w.t.Errorf("%s: bundle %d went back to %s", phase, m.bundle.lower, m.to)
		}
		left[shedding{bundle: m.bundle, from: m.from}] = true
	}
	if w.imbalance() > scoreThreshold {
		w.t.Errorf("%s: a node ends %.3f from the average, after %d moves", phase, w.imbalance(), len(moves))
	}
	w.t.Logf("%s: furthest from the average %.2f, then %.2f after %d moves", phase, before, w.imbalance(), len(moves))
}

func TestSheddingSimulation(t *testing.T) {
	seeds := uint64(10)
	if testing.Short() {
		seeds = 1
	}
	for seed := range seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			w := newWorld(t, seed, 10)
			demand := func() float64 { return min(0.12, w.rand.ExpFloat64()*0.03) }
			for range 128 {
				w.addBundles(min(w.rand.IntN(10), w.rand.IntN(10)), 1, demand())
			}
			w.converge("skewed")

			for i := range w.demand {
				if w.rand.IntN(2) == 0 {
					w.demand[i] = demand()
				}
			}
			w.converge("shifted")

			w.addNode()
			w.converge("node added")
		})
	}
}

func TestIdleNodeIsFilledThoughNoNodeIsAboveTheThreshold(t *testing.T) {
	w := newWorld(t, 1, 11)
	for node := range 10 {
		w.addBundles(node, 13, 0.06)
	}
	w.converge("ten at 80% and one idle")
}

func TestLoadIsNotShedTwice(t *testing.T) {
	w := newWorld(t, 1, 2)
	w.addBundles(0, 9, 0.1)
	w.addBundles(1, 1, 0.1)
	if moves := w.run(100); len(moves) != 4 {
		t.Errorf("90/10 takes 4 moves of 10 points, got %+v", moves)
	}
}

func TestNothingMovesWhenItWouldNotHelp(t *testing.T) {
	t.Run("one hot bundle", func(t *testing.T) {
		w := newWorld(t, 1, 3)
		w.addBundles(0, 1, 0.9)
		w.addBundles(0, 5, 0)
		if moves := w.run(100); len(moves) > 0 {
			t.Errorf("moved %+v", moves)
		}
	})
	t.Run("a burst that has passed", func(t *testing.T) {
		w := newWorld(t, 1, 3)
		for node := range 3 {
			w.addBundles(node, 10, 0.01)
		}
		w.run(20)
		for _, demand := range []float64{0.2, 0.01} {
			for i := range 10 {
				w.demand[i] = demand
			}
			w.run(triggerRounds - 1)
		}
		w.run(100)
		if len(w.moves) > 0 {
			t.Errorf("moved %+v", w.moves)
		}
	})
	t.Run("usage that bundles do not explain", func(t *testing.T) {
		s := shedder{}
		trickle := Load{MessageRate: 5}
		hot := nodeSample{name: "hot", usage: 0.9,
			bundles: []bundleLoad{{Lower: 1, Load: trickle}, {Lower: 2, Load: trickle}}}
		for range 100 {
			s.observe([]nodeSample{hot, {name: "idle"}}, func(bundleID) string { return "hot" })
			if moves := s.decide(); len(moves) > 0 {
				t.Fatalf("moved %+v", moves)
			}
		}
	})
}

func TestMovedBundleStaysForItsCooldown(t *testing.T) {
	w := newWorld(t, 1, 2)
	w.addBundles(0, 4, 0.15)
	moved := w.run(20)
	if len(moved) != 2 {
		t.Fatalf("want 2 of 4 bundles moved, got %+v", moved)
	}
	for i := range w.demand {
		w.demand[i] = 0
	}
	for _, m := range moved {
		w.demand[m.bundle.lower] = 0.4
	}
	if moves := w.run(cooldownRounds - 30); len(moves) > 0 {
		t.Errorf("moved %+v during their cooldown", moves)
	}
	if moves := w.run(60); len(moves) != 1 {
		t.Errorf("want one move after the cooldown, got %+v", moves)
	}
}
