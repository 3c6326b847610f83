package balance

import (
	"fmt"
	"math"
	"slices"
	"testing"
	"testing/fstest"
	"time"

	"pgregory.net/rapid"

	"github.com/weir/weir/metadata"
)

func TestCgroupQuota(t *testing.T) {
	for name, c := range map[string]struct {
		files map[string]string
		want  float64
	}{
		"none": {nil, noQuota},
		"unlimited": {map[string]string{"proc/self/cgroup": "0::/\n",
			"sys/fs/cgroup/cpu.max": "max 100000\n"}, noQuota},
		"container": {map[string]string{"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "50000 100000\n"}, 0.5},
		"parent's": {map[string]string{"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/cpu.max": "150000 100000\n",
			"sys/fs/cgroup/a/b/cpu.max": "400000 100000\n"}, 1.5},
		"version 1": {map[string]string{"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "25000\n",
			"sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n"}, 0.25},
	} {
		root := fstest.MapFS{}
		for path, text := range c.files {
			root[path] = &fstest.MapFile{Data: []byte(text)}
		}
		if got := cgroupQuota(root); got != c.want {
			t.Errorf("%s: got %v cores, want %v", name, got, c.want)
		}
	}
}

func FuzzCgroupQuota(f *testing.F) {
	f.Add("0::/a/../b\n", "50000 100000")
	f.Add("0::", "Inf Inf")
	f.Fuzz(func(t *testing.T, groups, quota string) {
		cores := cgroupQuota(fstest.MapFS{"proc/self/cgroup": {Data: []byte(groups)},
			"sys/fs/cgroup/cpu.max": {Data: []byte(quota)}})
		if !(cores > 0 && cores <= noQuota) {
			t.Errorf("got %v cores", cores)
		}
	})
}

func TestMeterIgnoresCountersThatStartOrRestart(t *testing.T) {
	var m meter
	for i, step := range []struct {
		counter uint64
		want    float64
	}{{1e9, 0}, {1e9 + 2000, 1000}, {10, 0}, {410, 200}} {
		var in float64
		m, in, _ = m.measure([]TopicLoad{{Name: "t", BytesIn: step.counter}}, 2*time.Second)
		if in != step.want {
			t.Errorf("sample %d: got %v bytes a second, want %v", i, in, step.want)
		}
	}
}

func TestEvenCutIsTheBestThereIs(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		points := rapid.SliceOf(rapid.Custom(func(t *rapid.T) point {
			return point{rapid.Uint32Range(0, 40).Draw(t, "hash"), float64(rapid.IntRange(0, 9).Draw(t, "weight"))}
		})).Draw(t, "points")
		imbalance := func(at uint32) float64 {
			var below, above float64
			for _, p := range points {
				if p.hash < at {
					below += p.weight
				} else {
					above += p.weight
				}
			}
			if below == 0 || above == 0 {
				return math.Inf(1)
			}
			return math.Abs(below - above)
		}
		best := math.Inf(1)
		for at := range uint32(42) {
			best = min(best, imbalance(at))
		}
		if at, ok := evenCut(slices.Clone(points)); ok == math.IsInf(best, 1) || ok && imbalance(at) != best {
			t.Fatalf("cut at %d (%v) leaves %v; the best leaves %v", at, ok, imbalance(at), best)
		}
	})
}

func TestCutByLoadEvensTheMeasureThatIsOverItsLimit(t *testing.T) {
	limits := Limits{Sessions: 10, MessageRate: 10, ByteRate: 10}
	for name, c := range map[string]struct {
		loads []Load // of the topics at 100, 200 and 300
		want  uint32
	}{
		"within limits": {[]Load{{3, 3, 3}, {3, 3, 3}, {4, 4, 4}}, 0},
		"sessions":      {[]Load{{9, 1, 1}, {4, 1, 1}, {4, 8, 8}}, 150},
		"messages":      {[]Load{{8, 4, 1}, {1, 4, 1}, {1, 9, 1}}, 250},
		"worst of two":  {[]Load{{1, 4, 90}, {1, 4, 40}, {1, 9, 40}}, 150},
		"one hot topic": {[]Load{{1, 0, 0}, {1, 99, 99}, {1, 0, 0}}, 0},
	} {
		var bundle busyBundle
		for i, load := range c.loads {
			bundle.total.add(load)
			bundle.topics = append(bundle.topics, hashedLoad{uint32(100 * (i + 1)), load})
		}
		if got, _ := limits.cutByLoad(&bundle); got.at != c.want {
			t.Errorf("%s: cut at %d, want %d", name, got.at, c.want)
		}
	}
}

func TestTopicsAreCountedOnlyWhenABundleMayBeOverTheLimit(t *testing.T) {
	const limit = 10
	b := &Balancer{state: metadata.NewState(), config: Config{Limits: Limits{Topics: limit}}}
	counts := map[uint64]bool{}
	for created := 1; ; created++ {
		if err := b.state.Apply(metadata.CreateTopic{Name: topicName(created)}); err != nil {
			t.Fatal(err)
		}
		over := slices.ContainsFunc(b.state.Namespace(namespace).Bundles, func(bundle metadata.Bundle) bool {
			return b.state.TopicCountIn(namespace, bundle) > limit
		})
		if cuts := b.cutsByTopics(); over != (len(cuts) > 0) {
			t.Fatalf("with %d topics the cuts are %+v", created, cuts)
		}
		counts[b.recountAt] = true
		if over {
			if len(counts) > (created-limit)/2 {
				t.Errorf("%d topics were counted %d times", created, len(counts))
			}
			return
		}
	}
}

func TestSpreadFollowsLoadAndThenNumber(t *testing.T) {
	last := report{Usage: Usage{CPU: 0.6}}
	var bundles []metadata.Assignment
	for i, rate := range []float64{0, 0, 1000, 0, 3000, 2000, 0, 0} {
		bundles = append(bundles, metadata.Assignment{Bundle: metadata.Bundle{Lower: uint32(i)}})
		last.Bundles = append(last.Bundles, bundleLoad{Lower: uint32(i), Load: Load{MessageRate: rate}})
	}
	p := planner{candidates: []candidate{
		{name: "hot", score: 0.9}, {name: "x", score: 0.1}, {name: "y", score: 0.1}}}
	p.placeAll(bundles, last)
	for i, want := range []candidate{{"hot", 0.9, 0}, {"x", 0.4, 4}, {"y", 0.4, 4}} {
		if got := p.candidates[i]; got.bundles != want.bundles || math.Abs(got.score-want.score) > 1e-9 {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
}

func TestEventLogsConvergeAndStayBounded(t *testing.T) {
	var a, b eventLog
	start := time.Now()
	for i := range 3 * maxEvents {
		[]*eventLog{&a, &b}[i%2].merge([]Event{{Time: start.Add(time.Duration(i / 3)), Bundle: fmt.Sprint(i)}})
	}
	if !a.merge(b.Events) || !b.merge(a.Events) || a.merge(b.Events) {
		t.Error("want changes in the first exchange each way, and none after")
	}
	if !slices.Equal(a.Events, b.Events) || len(a.Events) != maxEvents ||
		!a.Events[0].Time.Equal(start.Add(maxEvents-1)) {
		t.Errorf("the logs differ or lack the newest:\n%v\n%v", a.Events, b.Events)
	}
}
