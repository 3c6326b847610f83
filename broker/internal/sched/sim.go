package sched

import (
	"container/heap"
	"math/rand/v2"
	"time"
)

// Sim runs tasks one at a time in virtual time. The same seed and the same calls give the same
// run. It is not safe for concurrent use.
type Sim struct {
	now    time.Time
	random *rand.Rand
	due    events
	issued uint64
	// running is the coroutine that runs now, if any.
	running *coroutine
	waiting []*coroutine
}

// NewSim returns a simulation with nothing to do.
func NewSim(seed uint64) *Sim {
	return &Sim{now: time.Unix(1_700_000_000, 0), random: rand.New(rand.NewPCG(seed, 0))}
}

// Now returns the virtual time.
func (s *Sim) Now() time.Time { return s.now }

// Step moves time to the next task and runs it. It reports whether there was one.
func (s *Sim) Step() bool {
	for len(s.due) > 0 {
		e := heap.Pop(&s.due).(*event)
		if e.task == nil || e.process.killed {
			continue
		}
		if e.at.Before(e.process.pausedUntil) {
			s.schedule(e, e.process.pausedUntil)
			continue
		}
		task := e.task
		s.now, e.task = e.at, nil
		task()
		s.resumeReady()
		return true
	}
	return false
}

func (s *Sim) schedule(e *event, at time.Time) {
	s.issued++
	e.at, e.order = at, s.issued
	heap.Push(&s.due, e)
}

// Process is the Scheduler of one simulated process.
type Process struct {
	sim *Sim
	// Jitter is the most by which Go delays a task, which shuffles the tasks that are due together.
	Jitter time.Duration
	// Skew is how far the process's clock is ahead.
	Skew        time.Duration
	pausedUntil time.Time
	killed      bool
	coroutines  []*coroutine
}

// Start returns a new process.
func (s *Sim) Start() *Process { return &Process{sim: s} }

// Kill drops the process's tasks, those yet to come included. Tasks that wait are unwound.
func (p *Process) Kill() {
	p.killed = true
	for _, c := range p.coroutines {
		if c != p.sim.running {
			c.stop()
		}
	}
	p.coroutines = nil
}

// Pause holds the process's tasks back for d.
func (p *Process) Pause(d time.Duration) { p.pausedUntil = p.sim.now.Add(d) }

// Now implements Scheduler.
func (p *Process) Now() time.Time { return p.sim.now.Add(p.Skew) }

// Go implements Scheduler.
func (p *Process) Go(task func()) {
	p.AfterFunc(time.Duration(p.sim.random.Int64N(int64(p.Jitter)+1)), task)
}

// AfterFunc implements Scheduler. Tasks that are due at the same time run in the order of the calls.
func (p *Process) AfterFunc(d time.Duration, task func()) Timer {
	e := &event{process: p, task: task}
	p.sim.schedule(e, p.sim.now.Add(max(d, 0)))
	return e
}

type event struct {
	at      time.Time
	order   uint64
	process *Process
	task    func()
}

func (e *event) Stop() bool {
	pending := e.task != nil
	e.task = nil
	return pending
}

// events is a heap with the earliest on top.
type events []*event

func (h events) Len() int      { return len(h) }
func (h events) Swap(i, j int) { h[i], h[j] = h[j], h[i] }
func (h *events) Push(x any)   { *h = append(*h, x.(*event)) }

func (h events) Less(i, j int) bool {
	if order := h[i].at.Compare(h[j].at); order != 0 {
		return order < 0
	}
	return h[i].order < h[j].order
}

func (h *events) Pop() any {
	last := len(*h) - 1
	e := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return e
}
