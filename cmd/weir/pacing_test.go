package main

import (
	"os"
	"os/exec"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"testing"
	"time"
)

func TestPacingFollowsWhatIsLive(t *testing.T) {
	const inChild = "WEIR_TEST_PACING"
	if os.Getenv(inChild) == "" { // pacing lasts as long as its process
		child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), inChild+"=1", "GOMEMLIMIT=", "GOGC=")
		if output, err := child.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
		return
	}
	collectUntil := func(what string, holds func(softLimit int64) bool) {
		for deadline := time.Now().Add(time.Minute); !holds(debug.SetMemoryLimit(-1)); runtime.GC() {
			if time.Now().After(deadline) {
				t.Fatalf("the soft limit is %d, and should be %s", debug.SetMemoryLimit(-1), what)
			}
		}
	}
	const limit, held = 64 << 20, 256 << 20
	paceGC(limit)
	topics := make([]byte, held)
	collectUntil("well above what is live", func(softLimit int64) bool { return softLimit > held*3/2 })
	collectUntil("beside a GOGC that ignores what holds no pointers", func(int64) bool {
		percent := []metrics.Sample{{Name: "/gc/gogc:percent"}}
		metrics.Read(percent)
		return percent[0].Value.Uint64() <= 100*minGarbage/held+1
	})
	runtime.KeepAlive(topics)
	collectUntil("1.5 times the limit again", func(softLimit int64) bool { return softLimit == limit*3/2 })
}
