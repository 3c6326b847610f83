package fault

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

const (
	pollInterval = 100 * time.Millisecond
	// steadyFor is how long the count of under-replicated ledgers must stay at zero before it is trusted, because
	// a node updates it only at each sweep.
	steadyFor = 2500 * time.Millisecond
)

// Injector injects faults into a cluster under load.
type Injector struct {
	Cluster  cluster.Cluster
	Admins   []cluster.Admin
	Recorder *history.Recorder
	Topics   []string
	// Timeout bounds each wait for an effect or a recovery.
	Timeout time.Duration
	// Report is called for each fault and operation once it is over. Calls may be concurrent.
	Report func(history.Fault)

	damaged  bool
	lastHarm harm // of the previous step
	victim   int  // the node that was damaged last
}

// Inject does one step, and returns once the cluster and its clients have recovered.
func (in *Injector) Inject(ctx context.Context, step Step) error {
	f := &injection{Injector: in, Step: step, ctx: ctx, random: rand.New(rand.NewPCG(step.Seed, 0))}
	f.topic = in.Topics[f.random.IntN(len(in.Topics))]
	k := kindOf(step.Kind)
	// Until damage is repaired, some entries have only one copy. Taking that copy's node down, even briefly, would
	// be a second fault on top of the first, which the cluster doesn't promise to survive.
	if in.lastHarm == silentDamage {
		if err := in.waitForScrub(ctx); err != nil {
			return err
		}
	}
	if in.lastHarm != harmless || k.harm != harmless {
		if err := in.WaitForRepair(ctx); err != nil {
			return err
		}
	}
	in.lastHarm = k.harm
	if k.harm != harmless {
		in.damaged, in.victim = true, step.Node
	}
	over, operated := make(chan struct{}), make(chan error, 1)
	go func() { operated <- f.operate(over) }()
	record := history.Fault{Kind: step.Kind, From: in.Recorder.Now()}
	err := k.inject(f)
	record.To, record.Detail = in.Recorder.Now(), strings.Join(f.details, "; ")
	record.ClockSkew = f.clockSkew
	if err == nil {
		err = f.waitForRecovery(record.To)
	}
	close(over)
	return errors.Join(in.record(ctx, record, err), <-operated)
}

func (in *Injector) record(ctx context.Context, fault history.Fault, err error) error {
	if ctx.Err() != nil {
		return ctx.Err()
	} else if err != nil {
		fault.Error = err.Error()
		err = fmt.Errorf("%s failed", fault.Kind)
	}
	in.Recorder.Fault(fault)
	in.Report(fault)
	return err
}

// Retry calls check until it returns nil. After the timeout, it returns check's last error.
func Retry(ctx context.Context, timeout time.Duration, check func() error) error {
	for deadline := time.Now().Add(timeout); ; {
		err := check()
		if err == nil {
			return nil
		} else if time.Now().After(deadline) {
			return fmt.Errorf("after %s, %w", timeout, err)
		} else if err := Sleep(ctx, pollInterval); err != nil {
			return err
		}
	}
}

// Sleep returns early, with an error, if ctx ends.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// WaitForRepair returns once every node has said for a while that no copy is missing or in doubt.
func (in *Injector) WaitForRepair(ctx context.Context) error {
	if !in.damaged {
		return nil
	}
	since := time.Now()
	return Retry(ctx, 2*in.Timeout+steadyFor, func() error {
		for _, admin := range in.Admins {
			status, err := admin.Status(ctx)
			inDoubt := slices.ContainsFunc(status.Nodes, func(m cluster.Member) bool { return m.InDoubt })
			if err == nil && (status.UnderReplicated > 0 || inDoubt) {
				err = errors.New(strings.Join(status.Problems, "; "))
			}
			if err != nil {
				since = time.Now()
				return fmt.Errorf("damage is not repaired: %w", err)
			}
		}
		if time.Since(since) < steadyFor {
			return errors.New("repair does not come to rest")
		}
		return nil
	})
}

// MoveToDamagedNode moves every topic to the node that was damaged last, so that reads try its files first.
func (in *Injector) MoveToDamagedNode(ctx context.Context) error {
	for _, topic := range in.Topics {
		if err := Retry(ctx, in.Timeout, func() error { return in.move(ctx, topic, in.victim) }); err != nil {
			return fmt.Errorf("move %s to %s: %w", topic, cluster.Name(in.victim), err)
		}
	}
	return nil
}

func (in *Injector) move(ctx context.Context, topic string, node int) error {
	bundle, err := in.Admins[0].BundleOf(ctx, topic)
	if err != nil || bundle.Owner == cluster.Name(node) {
		return err
	}
	return in.Admins[0].Move(ctx, bundle, node)
}

// operate splits or moves a bundle while the fault is in effect. It asks random nodes until one succeeds, which must
// happen at the latest one Timeout after the recovery.
func (f *injection) operate(over <-chan struct{}) error {
	if err := Sleep(f.ctx, f.After); err != nil {
		return err
	}
	random := rand.New(rand.NewPCG(f.Seed, 1))
	topic := f.Topics[random.IntN(len(f.Topics))]
	record := history.Fault{Kind: f.Meanwhile, Operation: true, From: f.Recorder.Now()}
	timeout := f.Timeout / 6 // the node that is asked may be the faulty one
	try := func() error {
		ctx, cancel := context.WithTimeout(f.ctx, timeout)
		defer cancel()
		admin := f.Admins[random.IntN(cluster.Size)]
		bundle, err := admin.BundleOf(ctx, topic)
		if err != nil {
			return err
		}
		if f.Meanwhile == "split" {
			record.Detail = fmt.Sprintf("%s, with %s", bundle, topic)
			return admin.Split(ctx, bundle)
		}
		to := random.IntN(cluster.Size)
		if bundle.Owner == cluster.Name(to) {
			to = next(to)
		}
		record.Detail = fmt.Sprintf("%s from %s to %s", topic, bundle.Owner, cluster.Name(to))
		return admin.Move(ctx, bundle, to)
	}
	err := try()
	for waiting := true; err != nil && waiting; {
		select {
		case <-over:
			timeout = f.Timeout
			err, waiting = f.retry(try), false
		case <-time.After(2 * pollInterval):
			err = try()
		}
	}
	record.To = f.Recorder.Now()
	return f.record(f.ctx, record, err)
}
