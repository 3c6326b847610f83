package plan

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

const kiB, miB = 1 << 10, 1 << 20

var limits = Limits{Slack: 4 * miB, Tiny: 32 * kiB, Full: 256 * miB}

// model is a log that takes every step of its plan at once.
type model struct {
	ledgers         []Ledger
	written, copied int64
}

func (m *model) add(bytes int64) {
	m.ledgers, m.written = append(m.ledgers, Ledger{Bytes: bytes, Live: bytes, Known: true}), m.written+bytes
}

func (m *model) settle(t *testing.T) {
	for steps := 0; ; steps++ {
		over := limits.Over(m.ledgers)
		for i, l := range m.ledgers {
			m.ledgers[i].Waited = over && l.Suspect()
		}
		switch step := limits.Next(m.ledgers, false); {
		case steps > 10_000:
			t.Fatalf("the plan never ends: %+v of %+v", step, m.ledgers)
		case step.Action == Nothing:
			return
		case step.Action == Measure:
			m.ledgers[step.From].Known = true
		default:
			_, live := sum(m.ledgers[step.From:step.To])
			m.ledgers = slices.Replace(m.ledgers, step.From, step.To, Ledger{Bytes: live, Live: live, Known: true})
			m.copied += live
		}
	}
}

func sum(ledgers []Ledger) (bytes, live int64) {
	for _, l := range ledgers {
		bytes, live = bytes+l.Bytes, live+l.Live
	}
	return bytes, live
}

func (m *model) checkBounds(t *testing.T) {
	t.Helper()
	bytes, live := sum(m.ledgers)
	if bytes > live*3/2+limits.Slack {
		t.Fatalf("%d live bytes take %d", live, bytes)
	}
	tiers := 1 + limits.tier(Ledger{Bytes: min(bytes, limits.Full)})
	if most := 6*tiers + int(bytes/limits.Full) + spareLedgers; len(m.ledgers) > most {
		t.Fatalf("%d bytes are in %d ledgers, and the bound is %d", bytes, len(m.ledgers), most)
	}
}

func TestBoundsHoldWhateverTheSizesAndRemovals(t *testing.T) {
	sizes := map[string]func(r *rand.Rand, i int) int64{
		"equal":          func(*rand.Rand, int) int64 { return miB },
		"any":            func(r *rand.Rand, _ int) int64 { return int64(math.Exp2(r.Float64() * 28)) },
		"rising":         func(_ *rand.Rand, i int) int64 { return 100 * kiB * int64(i+1) },
		"falling":        func(_ *rand.Rand, i int) int64 { return 100 * kiB * int64(1000-i) },
		"full and small": func(_ *rand.Rand, i int) int64 { return []int64{limits.Full, 100}[i%2] },
		"a ruler":        func(_ *rand.Rand, i int) int64 { n := int64((i + 1) & -(i + 1)); return 100 * n * n },
	}
	for name, size := range sizes {
		for _, removals := range []int{0, 1, 5} {
			t.Run(fmt.Sprint(name, " with ", removals, " removals a write"), func(t *testing.T) {
				r, m := rand.New(rand.NewPCG(1, 2)), new(model)
				for i := range 1000 {
					m.add(size(r, i))
					for range removals {
						l := &m.ledgers[r.IntN(len(m.ledgers))]
						l.Live, l.Known = int64(float64(l.Live)*r.Float64()), false
					}
					m.settle(t)
					m.checkBounds(t)
				}
				if copies := float64(m.copied) / float64(m.written); copies > 5 {
					t.Errorf("each byte was copied %.1f times", copies)
				}
			})
		}
	}
}

func TestSparseLogHasAFewLedgers(t *testing.T) {
	var m model
	for i := range 100_000 {
		m.add(100)
		m.settle(t)
		if most := 3 * (1 + limits.tier(Ledger{Bytes: m.written})); len(m.ledgers) > most {
			t.Fatalf("%d writes are in %d ledgers", i+1, len(m.ledgers))
		}
	}
}

// A queue of that many live bytes takes a MiB at each step, and drops its oldest.
func TestQueueIsRolledAndTrimmedButNotCopied(t *testing.T) {
	for _, capacity := range []int64{0, miB, 10 * miB, 100 * miB, 1000 * miB} {
		ledgers := []Ledger{{Open: true, Known: true}}
		for written := int64(miB); written < 5000*miB; written += miB {
			ledgers[len(ledgers)-1].Bytes += miB
			left := capacity
			for i, l := range slices.Backward(ledgers) {
				ledgers[i].Live = min(left, l.Bytes)
				left -= ledgers[i].Live
			}
			ledgers = slices.DeleteFunc(ledgers, func(l Ledger) bool { return l.Live == 0 && !l.Open })
			// The first ledger was written before anything was removed, and so is larger.
			if written > 3*capacity && (limits.Over(ledgers) || limits.Next(ledgers, false).Action != Nothing) {
				t.Fatalf("a queue of %d bytes is copied after %d: %+v", capacity, written, ledgers)
			}
			if open := &ledgers[len(ledgers)-1]; open.Bytes >= limits.Full || limits.Roll(ledgers, written > capacity) {
				open.Open = false
				ledgers = append(ledgers, Ledger{Open: true, Known: true})
			}
		}
	}
}

func TestNextStep(t *testing.T) {
	half := Ledger{Bytes: 30 * miB, Live: 10 * miB, Known: true, Waited: true}
	young, unknown, failed, open := half, half, half, half
	young.Waited, unknown.Known, failed.Failed, open.Open = false, false, true, true
	live := Ledger{Bytes: 30 * miB, Live: 30 * miB, Known: true}
	dead := Ledger{Bytes: 30 * miB, Known: true}
	tiny := Ledger{Bytes: 100, Live: 100, Known: true}
	apart := tiny
	apart.Apart = true
	for name, test := range map[string]struct {
		ledgers []Ledger
		lowDisk bool
		want    Step
	}{
		"what may yet die waits":        {[]Ledger{young, open}, false, Step{}},
		"a guess is checked first":      {[]Ledger{live, unknown}, false, Step{Measure, 1, 2}},
		"what is dead goes at once":     {[]Ledger{live, dead, live}, false, Step{Rewrite, 1, 2}},
		"neighbours go together":        {[]Ledger{live, tiny, half, half, open}, false, Step{Rewrite, 1, 4}},
		"a low disk copies little":      {[]Ledger{half, half}, true, Step{Rewrite, 0, 1}},
		"a low disk merges nothing":     {[]Ledger{tiny, tiny, tiny, tiny}, true, Step{}},
		"a clock jump parts a rewrite":  {[]Ledger{tiny, half, apart}, false, Step{Rewrite, 0, 2}},
		"a clock jump parts a merge":    {[]Ledger{tiny, apart, tiny, tiny, tiny}, false, Step{Rewrite, 1, 5}},
		"a failure holds up no rewrite": {[]Ledger{failed, half}, false, Step{Rewrite, 1, 2}},
		"a failure holds up no merge":   {[]Ledger{tiny, failed, tiny, tiny, tiny, tiny}, false, Step{Rewrite, 2, 6}},
	} {
		if got := limits.Next(test.ledgers, test.lowDisk); got != test.want {
			t.Errorf("%s: got %+v, want %+v", name, got, test.want)
		}
	}
}
