package fault

import (
	"errors"
	"slices"
	"time"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
)

// pastLiveness is longer than the silence after which a node counts as failed.
const pastLiveness = 3500 * time.Millisecond

func (f *injection) partition() error {
	node, err := f.ownerOrLeader()
	if err != nil {
		return err
	}
	if err := f.Cluster.Isolate(f.ctx, node, true); err != nil {
		return err
	}
	sleep := func() error { return Sleep(f.ctx, pastLiveness) }
	err = inOrder(sleep, func() error { return f.waitForFailover(node) }, f.waitUntilWritable)
	return errors.Join(err, f.Cluster.Isolate(f.ctx, node, false))
}

func (f *injection) oneWay() error {
	node, err := f.ownerOrLeader()
	if err != nil {
		return err
	}
	p, a, b := f.processes(), next(node), next(next(node))
	if f.random.IntN(2) == 0 {
		f.note("it hears and isn't heard")
		return f.delayWires(cluster.Cut, p.Wire(node, a), p.Wire(node, b))
	}
	f.note("it is heard and doesn't hear")
	return f.delayWires(cluster.Cut, p.Wire(a, node), p.Wire(b, node))
}

// bridge cuts one link, so that only the third node reaches both of its ends.
func (f *injection) bridge() error { return f.delayLink(cluster.Cut) }

func (f *injection) slowLink() error {
	delay := between(f.random, 50*time.Millisecond, 400*time.Millisecond)
	f.note("%s each way", delay)
	return f.delayLink(delay)
}

func (f *injection) delayLink(delay time.Duration) error {
	node, err := f.ownerOrLeader()
	if err != nil {
		return err
	}
	other := (node + 1 + f.random.IntN(cluster.Size-1)) % cluster.Size
	f.note("its link to %s", cluster.Name(other))
	return f.delayWires(delay, f.processes().Wire(node, other), f.processes().Wire(other, node))
}

func (f *injection) delayWires(delay time.Duration, wires ...*cluster.Wire) error {
	for _, wire := range wires {
		wire.Delay(delay)
		defer wire.Delay(0)
	}
	if err := f.holdUntilWritable(pastLiveness, pastLiveness+time.Second); err != nil {
		return err
	}
	if !slices.ContainsFunc(wires, (*cluster.Wire).Delayed) {
		return errors.New("no byte was held back")
	}
	return nil
}
