package workload

import (
	"slices"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

func everything(seed uint64) Options {
	return Options{Seed: seed, Workloads: Names(), Rate: 2000, Nodes: 3}
}

func TestASeedGivesOneMix(t *testing.T) {
	seen := map[string]bool{}
	for seed := range uint64(50) {
		mix := Draw(everything(seed)).String()
		if mix != Draw(everything(seed)).String() || seen[mix] {
			t.Errorf("seed %d gives two mixes, or that of another seed", seed)
		}
		seen[mix] = true
	}
}

func TestAWorkloadIsTheSameAlone(t *testing.T) {
	for seed := range uint64(20) {
		all := everything(seed)
		all.Rate = 170_000
		alone := Draw(Options{Seed: seed, Workloads: []string{"mixed"}, Rate: 40_000, Nodes: 3}).String()
		if !strings.Contains(Draw(all).String(), alone) {
			t.Errorf("seed %d draws this only when no other workload runs:\n%s", seed, alone)
		}
	}
}

func TestAFewSeedsHaveEveryKindOfProducerWithDeduplication(t *testing.T) {
	var drawn strings.Builder
	for seed := range uint64(4) {
		mix := slices.DeleteFunc(Draw(everything(seed+1)), func(t topic) bool {
			return !t.deduplicated || !strings.HasPrefix(t.name, "mixed")
		})
		drawn.WriteString(mix.String())
	}
	for _, trait := range []string{
		": batched", "unbatched", "key-batched", "chunked", "lz4", "zlib", "zstd", "snappy", "senders", "delayed",
		"automatic", "dense", "sparse", "shuffled", "resends", "partitions", "schema",
	} {
		if !strings.Contains(drawn.String(), trait) {
			t.Errorf("seeds 1 to 4 lack %q", trait)
		}
	}
}

func TestEverySeedHasIdsThatOvertakeUnlessTheClusterIsAtVersion1(t *testing.T) {
	for seed := range uint64(200) {
		o := everything(seed)
		o.Rate = 100
		if !slices.ContainsFunc(Draw(o), func(t topic) bool {
			return t.deduplicated && slices.ContainsFunc(t.producers, producer.overtakes)
		}) {
			t.Errorf("seed %d has none", seed)
		}
		o.Version1 = true
		for _, topic := range Draw(o) {
			if topic.deduplicated && !topic.idsRise() || topic.lifetime > 0 && !topic.closesFirst {
				t.Errorf("seed %d asks more than version 1 promises:\n%s", seed, Mix{topic})
			}
		}
	}
}

func TestNoProducerSpoilsWhatASubscriptionPromises(t *testing.T) {
	for seed := range uint64(200) {
		for _, topic := range Draw(everything(seed)) {
			for _, c := range topic.consumers {
				for _, p := range topic.producers {
					scattersChunks := p.packing == chunked && (c.kind == pulsar.Shared || c.kind == pulsar.KeyShared)
					mixesKeys := c.kind == pulsar.KeyShared && (p.packing == batched || p.delayEvery > 0 || !p.keyed)
					if scattersChunks || mixesKeys || p.resends && p.ids == automatic {
						t.Errorf("seed %d:\n%s", seed, Mix{topic})
					}
				}
			}
		}
	}
}

func TestExplicitIdsAreAllDifferent(t *testing.T) {
	for _, ids := range []numbering{dense, sparse, shuffled} {
		var drawn []int64
		for nth := range int64(1000) {
			drawn = append(drawn, *ids.sequenceID(nth))
		}
		if slices.IsSorted(drawn) == (ids == shuffled) {
			t.Errorf("%s ids start with %v", ids, drawn[:20])
		}
		slices.Sort(drawn)
		if len(slices.Compact(drawn)) != 1000 {
			t.Errorf("%s ids repeat", ids)
		}
	}
}
