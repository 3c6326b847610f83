package soak

import (
	"math"
	"math/rand/v2"
	"strings"
	"testing"
	"time"
)

func TestOnlyASeriesThatStopsRisingLevelsOff(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	sawtooth := func(x float64) float64 { return 60 * math.Mod(x*23, 1) }
	for _, c := range []struct {
		name   string
		levels bool
		at     func(x float64) float64 // x goes from 0 to 1 over the run
	}{
		{"flat", true, func(float64) float64 { return 100 }},
		{"warming up", true, func(x float64) float64 { return 100 * min(1, 4*x) }},
		{"falling", true, func(x float64) float64 { return 100 - 50*x }},
		{"a sawtooth", true, func(x float64) float64 { return 100 + sawtooth(x) }},
		{"noise", true, func(float64) float64 { return 90 + 20*random.Float64() }},
		{"a spike at the end", true, func(x float64) float64 { return 100 + 9000*max(0, x-0.95) }},
		{"a rise within the margin", true, func(x float64) float64 { return 3 * x }},

		{"a steady leak", false, func(x float64) float64 { return 100 * x }},
		{"a leak of a sixth over the run", false, func(x float64) float64 { return 100 + 17*x }},
		{"a leak under a sawtooth", false, func(x float64) float64 { return 100 + 30*x + sawtooth(x) }},
		{"a leak that starts late", false, func(x float64) float64 { return 100 + 100*max(0, x-0.7) }},
		{"a leak that grows by doubling", false, func(x float64) float64 {
			return math.Exp2(math.Ceil(math.Log2(1 + 140*x)))
		}},
	} {
		samples := make([]float64, sampleCount)
		for i := range samples {
			samples[i] = c.at(float64(i) / sampleCount)
		}
		if got := trendOf(samples, 2); got.levelsOff() != c.levels {
			t.Errorf("%s: levels off is %t, with %+v", c.name, got.levelsOff(), got)
		}
	}
}

func TestARunFailsForEachReason(t *testing.T) {
	for want, change := range map[string]func(i int, s *sample){
		"":                        func(int, *sample) {},
		"n2's heap":               func(i int, s *sample) { s.nodes[1].values[heap] += float64(i) },
		"n3's Raft file":          func(i int, s *sample) { s.nodes[2].values[raft] += float64(i) },
		"n1's disk was low":       func(i int, s *sample) { s.nodes[0].lowDisk = i == 7 },
		"no ledger was rewritten": func(_ int, s *sample) { s.rewrites = 0 },
		"no topic was unloaded":   func(_ int, s *sample) { s.unloads = 0 },
		"stayed loaded":           func(_ int, s *sample) { s.unloads /= 2 },
		"too little to show":      func(_ int, s *sample) { s.written /= 100 },
	} {
		samples := make([]sample, sampleCount)
		for i := range samples {
			samples[i] = sample{
				at: time.Duration(i) * time.Second, written: int64(i) << 24, rewrites: 1, unloads: 400,
			}
			change(i, &samples[i])
		}
		err := judge(&strings.Builder{}, samples)
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
