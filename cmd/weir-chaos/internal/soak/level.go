package soak

import "slices"

// toleratedRise is the share of its earlier value by which a measure may rise, on top of its own margin.
const toleratedRise = 0.05

// trend is what a series of samples, evenly spread over a run, did after its first quarter, which is for warming up.
type trend struct {
	// early and late are the medians of the second quarter and of the last. A median ignores a spike, and the phase
	// of a sawtooth. The late one is taken over twice as far into the run as the early one, so a leak shows even
	// in something that grows only by doubling.
	early, late float64
	// limit is the most that late may be.
	limit float64
}

// trendOf needs at least four samples.
func trendOf(samples []float64, margin float64) trend {
	quarter := len(samples) / 4
	early := median(samples[quarter : 2*quarter])
	return trend{early, median(samples[len(samples)-quarter:]), early*(1+toleratedRise) + margin}
}

func (t trend) levelsOff() bool { return t.late <= t.limit }

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}
