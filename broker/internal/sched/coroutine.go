package sched

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"runtime"
	"runtime/debug"
	"slices"
	"time"
)

// coroutine runs simulated tasks that may wait, one after another. It runs only inside Sim.Step, and never beside
// another task. A process reuses its coroutines, since growing a new stack costs more than most tasks do.
type coroutine struct {
	process *Process
	resume  func() (struct{}, bool)
	stop    func()
	yield   func(struct{}) bool
	// task is nil while the coroutine is free.
	task func()

	// These say what it waits for, and how the wait ended.
	ctx   context.Context
	event <-chan struct{}
	err   error
}

// killed is the panic that unwinds a coroutine whose process is killed.
type killed struct{}

// Spawn implements Scheduler.
func (p *Process) Spawn(task func()) {
	p.Go(func() {
		c := p.freeCoroutine()
		c.task = task
		c.run()
	})
}

func (p *Process) freeCoroutine() *coroutine {
	if i := slices.IndexFunc(p.coroutines, func(c *coroutine) bool { return c.task == nil }); i >= 0 {
		return p.coroutines[i]
	}
	c := &coroutine{process: p}
	c.resume, c.stop = iter.Pull(c.serve)
	p.coroutines = append(p.coroutines, c)
	return c
}

func (c *coroutine) serve(yield func(struct{}) bool) {
	defer func() {
		switch r := recover().(type) {
		case nil, killed:
		case runtime.Error, string:
			// The panic goes on in the caller of Step, where this stack can no longer be seen.
			panic(fmt.Sprintf("%v\n%s", r, debug.Stack()))
		default:
			panic(r)
		}
	}()
	c.yield = yield
	for {
		c.task()
		c.task = nil
		if c.process.killed || !yield(struct{}{}) {
			return
		}
	}
}

func (c *coroutine) run() {
	sim := c.process.sim
	sim.running = c
	c.resume()
	sim.running = nil
}

// Wait implements Scheduler. It always lets other tasks go first, as a real wait may.
func (p *Process) Wait(ctx context.Context, event <-chan struct{}) error {
	if p.killed {
		panic(killed{})
	}
	c := p.sim.running
	if c == nil || c.process != p {
		panic("sched: Wait was called by a task that this process's Spawn didn't start")
	}
	c.ctx, c.event = ctx, event
	p.sim.waiting = append(p.sim.waiting, c)
	if !c.yield(struct{}{}) {
		panic(killed{})
	}
	return c.err
}

// resumeReady schedules the coroutines whose wait is over. Channels send no signal, so it follows every task.
func (s *Sim) resumeReady() {
	s.waiting = slices.DeleteFunc(s.waiting, func(c *coroutine) bool {
		if c.process.killed {
			return true
		}
		select {
		case <-c.event:
			c.err = nil
		default:
			c.err = c.ctx.Err()
			if c.err == nil {
				return false
			}
			// A context that was made from a timeout has only its cause.
			if errors.Is(context.Cause(c.ctx), context.DeadlineExceeded) {
				c.err = context.DeadlineExceeded
			}
		}
		c.process.Go(c.run)
		return true
	})
}

// WithTimeout implements Scheduler. The context doesn't report the virtual deadline as its Deadline.
func (p *Process) WithTimeout(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	timer := p.AfterFunc(d, func() { cancel(context.DeadlineExceeded) })
	return timeoutContext{ctx}, func() {
		timer.Stop()
		cancel(nil)
	}
}

// timeoutContext reports a timeout as a real one does.
type timeoutContext struct{ context.Context }

func (c timeoutContext) Err() error {
	err := c.Context.Err()
	if err != nil && errors.Is(context.Cause(c.Context), context.DeadlineExceeded) {
		return context.DeadlineExceeded
	}
	return err
}
