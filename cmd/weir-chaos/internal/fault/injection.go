package fault

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
)

// injection is a step in progress. Each fault is one of its methods, built from the helpers in this file.
type injection struct {
	*Injector
	Step
	ctx       context.Context
	random    *rand.Rand
	topic     string
	details   []string
	clockSkew time.Duration
}

// processes returns the cluster as processes. Only faults that Choose refuses for containers may call it.
func (f *injection) processes() *cluster.Processes { return f.Cluster.(*cluster.Processes) }

func (f *injection) retry(check func() error) error { return Retry(f.ctx, f.Timeout, check) }

func (f *injection) note(format string, args ...any) {
	f.details = append(f.details, fmt.Sprintf(format, args...))
}

func (f *injection) waitUntilReady(node int) error {
	return f.retry(func() error {
		if err := f.Admins[node].Ready(f.ctx); err != nil {
			return fmt.Errorf("%s is not ready: %w", cluster.Name(node), errors.Join(err, f.Cluster.Alive(f.ctx, node)))
		}
		return nil
	})
}

func (f *injection) waitForRecovery(healed time.Duration) error {
	for node := range cluster.Size {
		if err := f.waitUntilReady(node); err != nil {
			return err
		}
	}
	return f.retry(func() error {
		return errors.Join(f.Recorder.ServedSince(healed), f.Recorder.CaughtUp(healed, false))
	})
}

// waitForStatus waits until a node's view of the cluster satisfies holds. claim describes that condition.
func (f *injection) waitForStatus(node int, claim string, holds func(cluster.Status) bool) error {
	return f.retry(func() error {
		status, err := f.Admins[node].Status(f.ctx)
		if err == nil && !holds(status) {
			return fmt.Errorf("%s doesn't see that %s", cluster.Name(node), claim)
		}
		return err
	})
}

// inOrder runs the parts of a fault up to the first that fails.
func inOrder(parts ...func() error) error {
	for _, part := range parts {
		if err := part(); err != nil {
			return err
		}
	}
	return nil
}

// pick returns a seeded choice.
func pick[T any](f *injection, choices ...T) T { return choices[f.random.IntN(len(choices))] }

// brokenComponent names a component of one node.
type brokenComponent struct {
	node      int
	component cluster.Component
}

// whileBroken gives components a fault, calls meanwhile, and always restores them. It fails unless the fault
// affected each of them.
func (f *injection) whileBroken(fault string, broken []brokenComponent, meanwhile func() error) (err error) {
	p := f.processes()
	for _, b := range broken {
		defer func() { err = errors.Join(err, p.Restore(b.node, b.component)) }()
		if err := p.Break(b.node, b.component, fault); err != nil {
			return err
		}
	}
	if err := meanwhile(); err != nil {
		return err
	}
	for _, b := range broken {
		err = errors.Join(err, p.Hit(b.node, b.component))
	}
	return err
}

// next is a node other than the one given.
func next(node int) int { return (node + 1) % cluster.Size }

// find waits until name returns the name of a node, and returns that node's index.
func (f *injection) find(role string, name func() (string, error)) (node int, err error) {
	err = f.retry(func() error {
		found, err := name()
		for node = range cluster.Size {
			if err == nil && found == cluster.Name(node) {
				f.note("%s, %s", found, role)
				return nil
			}
		}
		return errors.Join(fmt.Errorf("no node is %s", role), err)
	})
	return node, err
}

func (f *injection) owner() (int, error) {
	return f.find("owner of "+f.topic, func() (string, error) {
		bundle, err := f.Admins[f.Node].BundleOf(f.ctx, f.topic)
		return bundle.Owner, err
	})
}

func (f *injection) leader() (int, error) {
	return f.find("Raft's leader", func() (string, error) {
		status, err := f.Admins[f.Node].Status(f.ctx)
		return status.Leader, err
	})
}

func (f *injection) ownerOrLeader() (int, error) {
	if f.random.IntN(2) == 0 {
		return f.owner()
	}
	return f.leader()
}

// hold lets a fault last for a seeded time.
func (f *injection) hold(least, most time.Duration) error {
	return Sleep(f.ctx, between(f.random, least, most))
}

// holdUntilWritable lets a fault last for a seeded time, and then until every topic takes writes in spite of it.
func (f *injection) holdUntilWritable(least, most time.Duration) error {
	if err := f.hold(least, most); err != nil {
		return err
	}
	since := f.Recorder.Now()
	if err := f.retry(func() error { return f.Recorder.ServedSince(since) }); err != nil {
		return fmt.Errorf("while the fault lasts: %w", err)
	}
	return nil
}

// waitUntilWritable waits until every topic takes writes.
func (f *injection) waitUntilWritable() error { return f.holdUntilWritable(0, pollInterval) }

// waitForFailover waits until the other nodes have declared a node dead and taken its bundles.
func (f *injection) waitForFailover(node int) error {
	return f.retry(func() error {
		bundles, err := f.Admins[next(node)].Bundles(f.ctx)
		for _, b := range bundles {
			if b.Owner == cluster.Name(node) {
				return fmt.Errorf("%s still owns bundle %s", b.Owner, b)
			}
		}
		return err
	})
}
