package balance

import (
	"io/fs"
	"os"
	"path"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// Usage is the share of each resource that a node uses, where 1 is all of it.
type Usage struct {
	CPU        float64 `json:"cpu"`
	NetworkIn  float64 `json:"networkIn"`
	NetworkOut float64 `json:"networkOut"`
	Memory     float64 `json:"memory"`
}

// highest is the node's usage as shedding sees it: that of its scarcest resource.
func (u Usage) highest() float64 { return max(u.CPU, u.NetworkIn, u.NetworkOut, u.Memory) }

// cpuMeter returns a function that gives the process's CPU over its quota since the last call.
func cpuMeter() func() float64 {
	cores := min(float64(runtime.NumCPU()), cgroupQuota(os.DirFS("/")))
	lastTime, lastCPU := time.Now(), processCPU()
	return func() float64 {
		now, cpu := time.Now(), processCPU()
		share := (cpu - lastCPU).Seconds() / max(now.Sub(lastTime), time.Millisecond).Seconds() / cores
		lastTime, lastCPU = now, cpu
		return share
	}
}

func processCPU() time.Duration {
	var r syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &r) // fails only on a bad argument
	return time.Duration(r.Utime.Nano() + r.Stime.Nano())
}

// noQuota stands for more cores than any machine has.
const noQuota = 1 << 20

// cgroupQuota returns the cores that the process's control group and its parents allow.
// GOMAXPROCS follows the quota too, but is rounded up and never under two.
func cgroupQuota(root fs.FS) float64 {
	read := func(name string) string {
		data, _ := fs.ReadFile(root, name) // a missing file sets no quota
		return strings.TrimSpace(string(data))
	}
	cores := float64(noQuota)
	limit := func(quota, period string) {
		q, _ := strconv.ParseFloat(quota, 64) // "max" and -1 set no quota
		p, _ := strconv.ParseFloat(period, 64)
		if p > 0 && q/p > 0 {
			cores = min(cores, q/p)
		}
	}
	limit(read("sys/fs/cgroup/cpu/cpu.cfs_quota_us"), read("sys/fs/cgroup/cpu/cpu.cfs_period_us"))
	for line := range strings.Lines(read("proc/self/cgroup")) {
		group, isV2 := strings.CutPrefix(strings.TrimSpace(line), "0::")
		for dir := path.Clean("/" + group); isV2; dir = path.Dir(dir) {
			quota, period, _ := strings.Cut(read(path.Join("sys/fs/cgroup", dir, "cpu.max")), " ")
			limit(quota, period)
			if dir == "/" {
				break
			}
		}
	}
	return cores
}
