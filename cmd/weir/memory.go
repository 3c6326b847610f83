package main

import (
	"io/fs"
	"os"
	"path"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"strconv"
	"strings"
)

const (
	minDefaultMemory = 16 << 20
	maxDefaultMemory = 1 << 30
	// maxGCPercent lets the heap grow to five times what is live, so that a node with
	// empty caches doesn't spend its time collecting. The soft limit caps that growth.
	maxGCPercent = 400
	// minGarbage keeps collections apart when there is little to scan.
	minGarbage = 32 << 20
	// minHeapHeadroom is room for what the memory limit doesn't cover: stacks, metadata, garbage.
	minHeapHeadroom = 32 << 20
)

// defaultMemoryLimit is a quarter of what the machine or container allows, at most 1 GiB.
func defaultMemoryLimit() int64 {
	allowed := cgroupMemory(os.DirFS("/"), physicalMemory())
	return min(max(allowed/4, minDefaultMemory), maxDefaultMemory)
}

// cgroupMemory lowers allowed to the tightest limit on this process's control group and its ancestors.
func cgroupMemory(root fs.FS, allowed int64) int64 {
	memberships, _ := fs.ReadFile(root, "proc/self/cgroup")
	for line := range strings.Lines(string(memberships)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		mount, file := "sys/fs/cgroup", "memory.max"
		if len(fields) == 3 && strings.Contains(fields[1], "memory") {
			mount, file = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
		} else if len(fields) != 3 || fields[1] != "" {
			continue
		}
		for group := path.Join("/", fields[2]); ; group = path.Dir(group) {
			text, _ := fs.ReadFile(root, path.Join(mount, group, file))
			if limit, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64); err == nil && limit > 0 {
				allowed = min(allowed, limit)
			}
			if group == "/" {
				break
			}
		}
	}
	return allowed
}

// paceGC keeps resident memory under twice the limit. Go's runtime gets 1.5 times the limit, and the rest is for the
// binary and for overshoot. If GOMEMLIMIT or GOGC is set, it takes precedence.
func paceGC(limit int64) {
	if os.Getenv("GOMEMLIMIT") == "" {
		followHeap(limit)
	}
	if os.Getenv("GOGC") == "" {
		followScanWork(maxGCPercent)
	}
}

// followScanWork sets GOGC, now and after each collection. The cost of a collection depends on the memory that it
// must scan, and messages hold no pointers to scan. So the garbage allowed follows the scanned bytes, not the whole
// live heap. Allowing more would save no work, and the system would fault in new pages instead of reusing old ones.
func followScanWork(most int) {
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/total:bytes"}}
	metrics.Read(samples)
	live, scanned := max(samples[0].Value.Uint64(), 1), samples[1].Value.Uint64()
	debug.SetGCPercent(min(most, int(max(scanned*uint64(most), 100*minGarbage)/live)+1))
	runtime.AddCleanup(new(*byte), followScanWork, most)
}

// followHeap sets Go's soft limit, now and after each collection. The memory limit doesn't cover topics and
// connections, and if the soft limit were below what they need, Go would collect without pause. So for each byte
// that is needed beyond the memory limit, the soft limit allows one more byte of garbage.
func followHeap(limit int64) {
	debug.SetMemoryLimit(max(limit+max(limit/2, minHeapHeadroom), 2*neededMemory()-limit))
	runtime.AddCleanup(new(*byte), followHeap, limit) // the next collection finds it unreachable
}

// neededMemory is what counts against the soft limit and is not garbage.
func neededMemory() int64 {
	samples := []metrics.Sample{
		{Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/total:bytes"},
		{Name: "/memory/classes/heap/objects:bytes"}, {Name: "/memory/classes/heap/free:bytes"},
		{Name: "/memory/classes/heap/released:bytes"},
	}
	metrics.Read(samples)
	size := func(i int) int64 { return int64(samples[i].Value.Uint64()) }
	live, total, heap := size(0), size(1), size(2)+size(3)+size(4)
	return live + total - heap
}
