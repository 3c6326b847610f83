package fault

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
)

// injection is one step under way. Each fault is a method of it, made of the parts in this file.
type injection struct {
	*Injector
	Step
	ctx       context.Context
	random    *rand.Rand
	topic     string
	details   []string
	clockSkew time.Duration
}

// processes is for the faults that Choose doesn't allow on containers.
func (f *injection) processes() *cluster.Processes { return f.Cluster.(*cluster.Processes) }

func (f *injection) await(check func() error) error { return Await(f.ctx, f.Patience, check) }

func (f *injection) note(format string, args ...any) {
	f.details = append(f.details, fmt.Sprintf(format, args...))
}

func (f *injection) awaitReady(node int) error {
	return f.await(func() error {
		if err := f.Admins[node].Ready(f.ctx); err != nil {
			return fmt.Errorf("%s is not ready: %w", cluster.Name(node), errors.Join(err, f.Cluster.Alive(f.ctx, node)))
		}
		return nil
	})
}

func (f *injection) awaitRecovery(healed time.Duration) error {
	for node := range cluster.Size {
		if err := f.awaitReady(node); err != nil {
			return err
		}
	}
	return f.await(func() error { return errors.Join(f.Recorder.ServedSince(healed), f.Recorder.CaughtUp(healed, false)) })
}

// awaitView waits until a node's view of the cluster is as claimed.
func (f *injection) awaitView(node int, claim string, holds func(cluster.Status) bool) error {
	return f.await(func() error {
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

// breakage is a part of one node's machine.
type breakage struct {
	node int
	part cluster.Part
}

// whileBroken gives parts a fault, does something, and mends them in any case. It fails unless the
// node of each has met the fault.
func (f *injection) whileBroken(fault string, broken []breakage, meanwhile func() error) (err error) {
	p := f.processes()
	for _, b := range broken {
		defer func() { err = errors.Join(err, p.Mend(b.node, b.part)) }()
		if err := p.Break(b.node, b.part, fault); err != nil {
			return err
		}
	}
	if err := meanwhile(); err != nil {
		return err
	}
	for _, b := range broken {
		err = errors.Join(err, p.Hit(b.node, b.part))
	}
	return err
}

// next is a node other than the one given.
func next(node int) int { return (node + 1) % cluster.Size }

// find waits until name gives that of a node, and returns its number.
func (f *injection) find(role string, name func() (string, error)) (node int, err error) {
	err = f.await(func() error {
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

// outlast holds a fault that the cluster must work around, until every topic takes writes.
func (f *injection) outlast(least, most time.Duration) error {
	if err := f.hold(least, most); err != nil {
		return err
	}
	since := f.Recorder.Now()
	if err := f.await(func() error { return f.Recorder.ServedSince(since) }); err != nil {
		return fmt.Errorf("while the fault lasts: %w", err)
	}
	return nil
}

// served waits until every topic takes writes.
func (f *injection) served() error { return f.outlast(0, poll) }

// failover waits until the others have given a node up and taken its bundles.
func (f *injection) failover(node int) error {
	return f.await(func() error {
		bundles, err := f.Admins[next(node)].Bundles(f.ctx)
		for _, b := range bundles {
			if b.Owner == cluster.Name(node) {
				return fmt.Errorf("%s still owns bundle %s", b.Owner, b)
			}
		}
		return err
	})
}
