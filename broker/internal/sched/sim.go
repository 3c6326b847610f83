package sched

import (
	"container/heap"
	"math"
	"math/rand/v2"
	"time"
)

// Sim runs tasks one at a time in virtual time. The same seed and the same calls give the same
// run. It is not safe for concurrent use.
type Sim struct {
	// now and the other times count from the start of the simulation.
	now    time.Duration
	random *rand.Rand
	due    events
	issued uint64
	// running is the coroutine that runs now, if any.
	running   *coroutine
	waiting   []*coroutine
	processes []*Process
}

var simStart = time.Unix(1_700_000_000, 0)

// NewSim returns a simulation with nothing to do.
func NewSim(seed uint64) *Sim {
	return &Sim{random: rand.New(rand.NewPCG(seed, 0))}
}

// Now returns the virtual time.
func (s *Sim) Now() time.Time { return simStart.Add(s.now) }

// Close kills every process, which ends the goroutines of their coroutines.
func (s *Sim) Close() {
	for _, p := range s.processes {
		p.Kill()
	}
}

// Step moves time to the next task and runs it. It reports whether there was one.
func (s *Sim) Step() bool {
	for len(s.due) > 0 {
		e := heap.Pop(&s.due).(*event)
		if e.task == nil || e.process.killed {
			continue
		}
		if e.at < e.process.pausedUntil {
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

func (s *Sim) schedule(e *event, at time.Duration) {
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
	pausedUntil time.Duration
	killed      bool
	coroutines  []*coroutine
}

// Start returns a new process.
func (s *Sim) Start() *Process {
	p := &Process{sim: s}
	s.processes = append(s.processes, p)
	return p
}

// Kill drops the process's tasks, those yet to come included. Tasks that wait are unwound by a panic,
// which runs their deferred calls. So a task that takes a lock again after a wait must release it in a deferred call.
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
func (p *Process) Pause(d time.Duration) { p.pausedUntil = p.sim.now + d }

// Now implements Scheduler.
func (p *Process) Now() time.Time { return simStart.Add(p.sim.now + p.Skew) }

// Go implements Scheduler.
func (p *Process) Go(task func()) {
	p.AfterFunc(time.Duration(p.sim.random.Int64N(int64(p.Jitter)+1)), task)
}

// AfterFunc implements Scheduler. Tasks that are due at the same time run in the order of the calls.
func (p *Process) AfterFunc(d time.Duration, task func()) Timer {
	e := &event{process: p, task: task}
	p.sim.schedule(e, p.sim.now+min(max(d, 0), math.MaxInt64-p.sim.now))
	return e
}

type event struct {
	at      time.Duration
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
	if h[i].at != h[j].at {
		return h[i].at < h[j].at
	}
	return h[i].order < h[j].order
}

func (h *events) Pop() any {
	last := len(*h) - 1
	e := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return e
}
