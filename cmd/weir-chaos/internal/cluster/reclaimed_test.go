package cluster

import "testing"

func TestCountsAddUpOverNodesAndRestarts(t *testing.T) {
	c := &ReclaimCounter{seen: map[boot]Reclaimed{}}
	note := func(node string, started, rewrites, unloads float64) {
		c.note(node, map[string]float64{
			"process_start_time_seconds": started, RewritesMetric: rewrites, UnloadsMetric: unloads,
		})
	}
	note("n1", 10, 1, 0)
	note("n1", 10, 3, 0)
	if c.Total().Missing() == nil {
		t.Error("a run without an unload passes")
	}
	note("n1", 20, 4, 1)
	note("n2", 10, 1, 1)
	if got := c.Total(); got != (Reclaimed{Rewrites: 8, Unloads: 2}) || got.Missing() != nil {
		t.Errorf("got %s, %v", got, got.Missing())
	}
}
