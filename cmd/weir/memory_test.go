package main

import (
	"testing"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

func TestDefaultMemoryLimitFollowsTheTightestSource(t *testing.T) {
	none := func() (uint64, error) { return 0, memlimit.ErrNoLimit }
	for name, c := range map[string]struct {
		machine, container memlimit.Provider
		want               int64
	}{
		"no container":                  {memlimit.Limit(2 << 30), none, 512 << 20},
		"a small container":             {memlimit.Limit(2 << 30), memlimit.Limit(512 << 20), 128 << 20},
		"a container above the machine": {memlimit.Limit(1 << 30), memlimit.Limit(1 << 63), 256 << 20},
		"a tiny container":              {none, memlimit.Limit(1 << 20), minDefaultMemory},
		"nothing known":                 {none, none, maxDefaultMemory},
	} {
		if got := quarterOfLeast(c.machine, c.container); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}

func TestSoftLimitLeavesRoomForGarbageAndForTheBinary(t *testing.T) {
	const limit, binary = 128 << 20, 32 << 20
	for needed := int64(0); needed < 8*limit; needed += 1 << 20 {
		soft := softLimit(limit, needed)
		if soft < needed+limit/8 || needed <= limit*3/2 && soft > 2*limit-binary {
			t.Fatalf("with %d MiB needed, the soft limit is %d MiB", needed>>20, soft>>20)
		}
	}
}
