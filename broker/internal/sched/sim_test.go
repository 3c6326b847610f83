package sched

import (
	"slices"
	"testing"
	"time"
)

func TestSimOrderFollowsTheSeed(t *testing.T) {
	run := func(seed uint64) (order []int) {
		sim := NewSim(seed)
		p := sim.Start()
		p.Jitter = time.Millisecond
		for i := range 20 {
			p.Go(func() { order = append(order, i) })
		}
		for sim.Step() {
		}
		return order
	}
	if a, b := run(1), run(1); len(a) != 20 || !slices.Equal(a, b) {
		t.Errorf("one seed gave %v and %v", a, b)
	}
	if slices.Equal(run(1), run(2)) {
		t.Error("two seeds gave one order")
	}
}

func TestSimStopsKillsAndPauses(t *testing.T) {
	sim := NewSim(1)
	start := sim.Now()
	live, killed, paused := sim.Start(), sim.Start(), sim.Start()
	var ran []string
	note := func(name string) func() {
		return func() { ran = append(ran, name+" at "+sim.Now().Sub(start).String()) }
	}
	fired := live.AfterFunc(2*time.Second, note("live"))
	stopped := live.AfterFunc(time.Second, note("stopped"))
	killed.Go(note("killed"))
	paused.Go(note("paused"))
	killed.Kill()
	paused.Pause(time.Minute)
	if !stopped.Stop() {
		t.Error("Stop did not report that it kept the task from running")
	}
	for sim.Step() {
	}
	if want := []string{"live at 2s", "paused at 1m0s"}; !slices.Equal(ran, want) {
		t.Errorf("ran %v, want %v", ran, want)
	}
	if fired.Stop() {
		t.Error("Stop claims to have stopped a task that ran")
	}
}
