// Package sched is the clock and the goroutines of ledger and store.
//
// Code written against a Scheduler never waits for another task: it passes a callback. So a
// simulation can run all of it on one goroutine, in an order and a time that a seed decides.
package sched

import "time"

// Scheduler tells the time and runs tasks. No method runs its task before it returns.
type Scheduler interface {
	Now() time.Time
	// Go runs task soon. The task may block on the disk, but not on another task.
	Go(task func())
	// AfterFunc runs task after d, unless the timer is stopped first.
	AfterFunc(d time.Duration, task func()) Timer
}

// Timer is a task that has yet to run.
type Timer interface {
	// Stop reports whether it kept the task from running.
	Stop() bool
}

// Real uses the wall clock and goroutines.
type Real struct{}

// Now implements Scheduler.
func (Real) Now() time.Time { return time.Now() }

// Go implements Scheduler.
func (Real) Go(task func()) { go task() }

// AfterFunc implements Scheduler.
func (Real) AfterFunc(d time.Duration, task func()) Timer { return time.AfterFunc(d, task) }
