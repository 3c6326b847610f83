package sched

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
)

// simulate runs a task in a process of a new simulation, until nothing is left to do.
func simulate(task func(p *Process)) {
	sim := NewSim(1)
	defer sim.Close()
	p := sim.Start()
	p.Spawn(func() { task(p) })
	for sim.Step() {
	}
}

func TestWaitEndsByItsEventItsTimeoutOrItsContext(t *testing.T) {
	var got []string
	simulate(func(p *Process) {
		start := p.Now()
		note := func(errs ...error) { got = append(got, fmt.Sprint(p.Now().Sub(start), errs)) }
		note(Sleep(context.Background(), p, time.Hour))

		ctx, cancel := p.WithTimeout(context.Background(), time.Hour)
		child, cancelChild := context.WithCancel(ctx)
		note(p.Wait(child, nil), ctx.Err())
		cancelChild()
		cancel()

		ctx, cancel = p.WithTimeout(context.Background(), time.Hour)
		p.AfterFunc(time.Minute, cancel)
		note(p.Wait(ctx, nil), ctx.Err())
	})
	want := []string{
		"1h0m0s [<nil>]",
		"2h0m0s [context deadline exceeded context deadline exceeded]",
		"2h1m0s [context canceled context canceled]",
	}
	if !slices.Equal(got, want) {
		t.Errorf("the waits ended with %q, want %q", got, want)
	}
}

func TestAwaitGivesTheResultOfAStep(t *testing.T) {
	var got error
	want := errors.New("failed")
	simulate(func(p *Process) {
		got = AwaitError(context.Background(), p, func(done func(error)) { p.Go(func() { done(want) }) })
	})
	if !errors.Is(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestForEachKeepsToItsLimitAndReusesCoroutines(t *testing.T) {
	var took time.Duration
	sum, coroutines := 0, 0
	simulate(func(p *Process) {
		start := p.Now()
		for range 2 {
			ForEach(p, []int{1, 2, 3, 4, 5, 6}, 3, func(item int) {
				_ = Sleep(context.Background(), p, time.Second) // That context never ends.
				sum += item
			})
		}
		took, coroutines = p.Now().Sub(start), len(p.coroutines)
	})
	if sum != 42 || took != 4*time.Second || coroutines != 4 {
		t.Errorf("the sum is %d after %v with %d coroutines, want 42 after 4s with 4", sum, took, coroutines)
	}
}

func TestKillUnwindsEveryTask(t *testing.T) {
	var got []string
	simulate(func(p *Process) {
		task := func(name string, first func()) func() {
			return func() {
				defer func() { got = append(got, name) }()
				first()
				_ = Sleep(context.Background(), p, time.Hour) // It never returns.
				t.Errorf("%s went on in a killed process", name)
			}
		}
		p.Spawn(task("waiting", func() {}))
		p.Spawn(task("killing", p.Kill))
		p.Spawn(task("unstarted", func() {}))
	})
	if want := []string{"waiting", "killing"}; !slices.Equal(got, want) {
		t.Errorf("unwound %v, want %v", got, want)
	}
}

func TestPanicOfATaskKeepsItsStack(t *testing.T) {
	defer func() {
		if text := fmt.Sprint(recover()); !strings.Contains(text, "broken") || !strings.Contains(text, t.Name()) {
			t.Errorf("the panic is %q", text)
		}
	}()
	simulate(func(*Process) { panic("broken") })
}
