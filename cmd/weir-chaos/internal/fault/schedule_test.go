package fault

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

func TestASeedGivesOneSchedule(t *testing.T) {
	plan := func(seed uint64) []Step { return Plan(seed, time.Minute, Names(false)) }
	for seed := range uint64(50) {
		if !slices.Equal(plan(seed), plan(seed)) {
			t.Errorf("seed %d gives two schedules", seed)
		}
		if slices.Equal(plan(seed), plan(seed+uint64(len(kinds)))) {
			t.Errorf("seed %d gives the schedule of another", seed)
		}
	}
}

func TestSuccessiveSeedsCoverEveryFault(t *testing.T) {
	for compose, seeds := range map[bool]uint64{false: 4, true: 2} {
		names, err := Choose(nil, compose)
		if err != nil {
			t.Fatal(err)
		}
		for first := range uint64(40) {
			missing, replications := slices.Clone(names), map[string]bool{}
			for seed := first; seed < first+seeds; seed++ {
				replications[Replication(seed)] = true
				for _, step := range Plan(seed, 30*time.Second, names) {
					missing = slices.DeleteFunc(missing, func(name string) bool { return name == step.Kind })
				}
			}
			if len(missing) > 0 || len(replications) != 2 {
				t.Errorf("%d seeds from %d miss %v, and use %v", seeds, first, missing, replications)
			}
		}
	}
}

func TestOnlyOneNodeHasUnseenDamage(t *testing.T) {
	for seed := range uint64(200) {
		damagedNode := -1
		for _, step := range Plan(seed, 10*time.Minute, Names(false)) {
			harm := kindOf(step.Kind).harm
			if harm != harmless && damagedNode >= 0 && step.Node != damagedNode {
				t.Fatalf("seed %d does %s to node %d while node %d is damaged", seed, step.Kind, step.Node, damagedNode)
			}
			if harm == silentDamage {
				damagedNode = step.Node
			} else if step.Kind == "wipe" {
				damagedNode = -1
			}
		}
	}
}

func TestDamageChangesUsedBytes(t *testing.T) {
	file := append(bytes.Repeat([]byte{0x5a}, 1000), make([]byte, 100_000)...)
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		flipped := flip(random, bytes.Clone(file))
		if bytes.Equal(flipped[:1000], file[:1000]) || !bytes.Equal(flipped[1000:], file[1000:]) {
			t.Errorf("seed %d flips no used byte, or an unused one", seed)
		}
		if cut := truncate(random, file); len(cut) >= 1000 {
			t.Errorf("seed %d cuts only padding", seed)
		}
	}
}
