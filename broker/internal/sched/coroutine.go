package sched

import (
	"context"
	"errors"
	"iter"
	"slices"
	"time"
)

// coroutine is a simulated task that may wait. It runs only inside Sim.Step, and never beside another task.
type coroutine struct {
	process *Process
	resume  func() (struct{}, bool)
	stop    func()
	yield   func(struct{}) bool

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
		c := &coroutine{process: p}
		c.resume, c.stop = iter.Pull(func(yield func(struct{}) bool) {
			defer func() {
				if r := recover(); r != nil && r != (killed{}) {
					panic(r)
				}
			}()
			c.yield = yield
			task()
		})
		p.coroutines = append(p.coroutines, c)
		c.run()
	})
}

func (c *coroutine) run() {
	p := c.process
	p.sim.running = c
	_, waits := c.resume()
	p.sim.running = nil
	if !waits {
		p.coroutines = slices.DeleteFunc(p.coroutines, func(other *coroutine) bool { return other == c })
	}
}

// Wait implements Scheduler. It always lets other tasks go first, as a real wait may.
func (p *Process) Wait(ctx context.Context, event <-chan struct{}) error {
	if p.killed {
		panic(killed{})
	}
	c := p.sim.running
	if c == nil {
		panic("sched: Wait was called by a task that Spawn didn't start")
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
			if c.err = c.ctx.Err(); c.err == nil {
				return false
			}
			if errors.Is(context.Cause(c.ctx), context.DeadlineExceeded) {
				c.err = context.DeadlineExceeded
			}
		}
		c.process.Go(c.run)
		return true
	})
}

// WithTimeout implements Scheduler. Wait reports the timeout as context.DeadlineExceeded.
func (p *Process) WithTimeout(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	timer := p.AfterFunc(d, func() { cancel(context.DeadlineExceeded) })
	return ctx, func() {
		timer.Stop()
		cancel(nil)
	}
}
