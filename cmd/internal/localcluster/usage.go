package localcluster

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

// Usage is what a process has used since its last start.
type Usage struct {
	CPU                    time.Duration // user and system time, in steps of 10 ms
	Resident, PeakResident int64         // bytes
}

// Usage reads /proc, so it needs Linux.
func (s *Server) Usage() (Usage, error) {
	if !s.Running() {
		return Usage{}, s.failure("isn't running")
	}
	dir := "/proc/" + strconv.Itoa(s.cmd.Process.Pid)
	stat, err := os.ReadFile(dir + "/stat")
	if err != nil {
		return Usage{}, fmt.Errorf("measuring a process needs Linux: %w", err)
	}
	status, err := os.ReadFile(dir + "/status")
	if err != nil {
		return Usage{}, err
	}
	var usage Usage
	// User and system time are the 12th and 13th fields after the command's name, which may hold spaces.
	for _, field := range strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))[11:13] {
		ticks, _ := strconv.Atoi(field)
		usage.CPU += time.Duration(ticks) * 10 * time.Millisecond
	}
	for name, size := range map[string]*int64{"VmRSS:": &usage.Resident, "VmHWM:": &usage.PeakResident} {
		_, rest, _ := strings.Cut(string(status), name)
		if _, err := fmt.Sscan(rest, size); err != nil {
			return Usage{}, fmt.Errorf("read %s in %s/status: %w", name, dir, err)
		}
		*size <<= 10
	}
	return usage, nil
}

// Usage is the sum over the servers.
func (c Cluster) Usage() (Usage, error) {
	var sum Usage
	for _, s := range c {
		usage, err := s.Usage()
		if err != nil {
			return Usage{}, err
		}
		sum = Usage{sum.CPU + usage.CPU, sum.Resident + usage.Resident, sum.PeakResident + usage.PeakResident}
	}
	return sum, nil
}
