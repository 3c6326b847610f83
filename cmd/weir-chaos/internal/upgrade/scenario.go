// Package upgrade rolls a cluster under load from an old binary to a new one, back and forward again,
// and then raises its version.
//
// Each step is recorded as a fault or an operation, and the first that fails ends the scenario. The history's checks
// decide whether a message was lost or a client stalled.
package upgrade

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
	"github.com/weir/weir/cmd/weir-chaos/internal/fault"
	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

// loadInterval is how long the load runs after each restart, so that every mix of binaries writes.
const loadInterval = time.Second

// Scenario is one upgrade of a cluster that runs the old binary.
type Scenario struct {
	Cluster  *cluster.Processes
	Admins   []cluster.Admin
	Recorder *history.Recorder
	// Old and New are the paths of the binaries.
	Old, New string
	// Seed decides the order of the nodes in each roll.
	Seed uint64
	// Timeout bounds each wait for an effect or a recovery.
	Timeout time.Duration
	// Say is called when a stage starts, and Report when a step is over.
	Say    func(format string, args ...any)
	Report func(history.Fault)
	// StartLoad starts clients that keep to version 1, and Upgraded those that need the raised version.
	StartLoad, Upgraded func() error

	random   *rand.Rand
	isNew    []bool      // by node
	started  []time.Time // by node, when it last started
	version  int         // the version that the cluster must report
	settings []setting
}

var stages = []struct {
	name string
	run  func(*Scenario, context.Context) error
}{
	{"store settings and a Raft snapshot with the old binary", (*Scenario).store},
	{"start the load", func(s *Scenario, ctx context.Context) error {
		return errors.Join(s.StartLoad(), fault.Sleep(ctx, 2*loadInterval))
	}},
	{"roll forward", func(s *Scenario, ctx context.Context) error { return s.roll(ctx, s.New) }},
	{"store settings and a Raft snapshot with the new binary", (*Scenario).store},
	{"wait for segments of the new binary", (*Scenario).waitForSegments},
	{"roll back", func(s *Scenario, ctx context.Context) error { return s.roll(ctx, s.Old) }},
	{"roll forward again", func(s *Scenario, ctx context.Context) error { return s.roll(ctx, s.New) }},
	{"kill a node, start it on the old binary, and roll it forward", (*Scenario).crashBack},
	{"upgrade the cluster", (*Scenario).upgrade},
	{"restart each node", func(s *Scenario, ctx context.Context) error { return s.roll(ctx, s.New) }},
}

// Stages lists what Run does.
func Stages() (names []string) {
	for _, stage := range stages {
		names = append(names, stage.name)
	}
	return names
}

// Run goes through the stages.
func (s *Scenario) Run(ctx context.Context) error {
	s.random, s.isNew, s.version = rand.New(rand.NewPCG(s.Seed, 0)), make([]bool, len(s.Admins)), 1
	s.started = make([]time.Time, len(s.Admins))
	for i, stage := range stages {
		s.Say("stage %d of %d: %s", i+1, len(stages), stage.name)
		if err := stage.run(s, ctx); err != nil {
			return err
		}
	}
	return nil
}

// Finish shows that the old binary no longer starts on any node, and that trying it does no harm.
// It keeps each node down for longer than a restart does, so it is for after the load.
func (s *Scenario) Finish(ctx context.Context) error {
	s.Say("trying the old binary on the upgraded nodes")
	for node := range s.Admins {
		err := s.step(ctx, history.Fault{Kind: "old-binary", Detail: cluster.Name(node)}, func() error {
			if err := s.Cluster.Stop(ctx, node); err != nil {
				return err
			}
			return errors.Join(s.expectOldRefuses(ctx, node), s.start(ctx, node, s.New))
		})
		if err != nil {
			return err
		}
	}
	record := history.Fault{Kind: "verify", Detail: "at the end", Operation: true}
	return s.step(ctx, record, func() error { return s.verify(ctx) })
}

// step does something and records it.
func (s *Scenario) step(ctx context.Context, record history.Fault, do func() error) error {
	record.From = s.Recorder.Now()
	err := do()
	record.To = s.Recorder.Now()
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if err != nil {
		record.Error, err = err.Error(), fmt.Errorf("%s failed", record.Kind)
	}
	s.Recorder.Fault(record)
	s.Report(record)
	return err
}

func (s *Scenario) retry(ctx context.Context, check func() error) error {
	return fault.Retry(ctx, s.Timeout, check)
}

func (s *Scenario) roll(ctx context.Context, binary string) error {
	for _, node := range s.random.Perm(len(s.Admins)) {
		if err := s.restart(ctx, "restart", s.Cluster.Stop, node, binary); err != nil {
			return err
		}
	}
	return nil
}

// waitForSegments waits until each node has written a segment since it started.
func (s *Scenario) waitForSegments(ctx context.Context) error {
	written := func() error {
		for node, started := range s.started {
			if !slices.ContainsFunc(cluster.Segments(s.Cluster.Server(node).DataDir), func(path string) bool {
				info, err := os.Stat(path)
				return err == nil && info.ModTime().After(started)
			}) {
				return fmt.Errorf("%s has written no segment; a higher --rate would fill one", cluster.Name(node))
			}
		}
		return nil
	}
	record := history.Fault{Kind: "store", Detail: "a segment on each node", Operation: true}
	return s.step(ctx, record, func() error { return s.retry(ctx, written) })
}

// crashBack kills a new binary and starts the old one on the journal and the open ledgers that it left.
func (s *Scenario) crashBack(ctx context.Context) error {
	node := s.random.IntN(len(s.Admins))
	if err := s.restart(ctx, "kill", s.Cluster.Kill, node, s.Old); err != nil {
		return err
	}
	return s.restart(ctx, "restart", s.Cluster.Stop, node, s.New)
}

// restart ends a node and starts it on a binary. It returns once the clients have caught up and all
// that must hold between restarts has been checked.
func (s *Scenario) restart(
	ctx context.Context, kind string, end func(context.Context, int) error, node int, binary string,
) error {
	detail := fmt.Sprintf("%s, from the %s binary to the %s",
		cluster.Name(node), age(s.isNew[node]), age(binary == s.New))
	err := s.step(ctx, history.Fault{Kind: kind, Detail: detail}, func() error {
		if err := end(ctx, node); err != nil {
			return err
		}
		// The node starts in any case, so that the run can go on to tell what was lost.
		return errors.Join(s.checkStopped(ctx, node, binary), s.start(ctx, node, binary))
	})
	if err != nil {
		return err
	}
	record := history.Fault{Kind: "verify", Detail: "after " + cluster.Name(node), Operation: true}
	return s.step(ctx, record, func() error {
		ready := s.Recorder.Now()
		caughtUp := func() error {
			return errors.Join(s.Recorder.ServedSince(ready), s.Recorder.CaughtUp(ready, false))
		}
		if err := errors.Join(fault.Sleep(ctx, loadInterval), s.retry(ctx, caughtUp)); err != nil {
			return err
		}
		return s.verify(ctx)
	})
}

// age is the word for one of the two binaries.
func age(isNew bool) string {
	if isNew {
		return "new"
	}
	return "old"
}

// checkStopped runs while a node is down, before it starts on a binary.
func (s *Scenario) checkStopped(ctx context.Context, node int, binary string) error {
	if s.version > 1 {
		return nil
	}
	err := s.inspectWithOld(ctx, node)
	if other := (node + 1) % len(s.Admins); binary == s.Old && other != node && !slices.Contains(s.isNew, false) {
		// The cluster has recorded every node as new, but this one is about to go back to the old binary.
		err = errors.Join(err, s.expectUpgradeRefused(ctx, other, node))
	}
	return err
}

func (s *Scenario) start(ctx context.Context, node int, binary string) error {
	server := s.Cluster.Server(node)
	server.Command[0], s.isNew[node] = binary, binary == s.New
	s.started[node] = time.Now()
	if err := server.Start(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	return server.WaitReady(ctx)
}

// verify checks what must hold whenever all nodes are up.
func (s *Scenario) verify(ctx context.Context) error {
	if newNode, oldNode := slices.Index(s.isNew, true), slices.Index(s.isNew, false); newNode >= 0 && oldNode >= 0 {
		if err := s.expectUpgradeRefused(ctx, newNode, oldNode); err != nil {
			return err
		}
	}
	var checking errgroup.Group
	for node := range s.Admins {
		checking.Go(func() error { return s.expectVersion(ctx, node) })
		for _, stored := range s.settings {
			checking.Go(func() error { return s.expectSetting(ctx, node, stored) })
		}
	}
	return checking.Wait()
}

func (s *Scenario) upgrade(ctx context.Context) error {
	return s.step(ctx, history.Fault{Kind: "upgrade", Detail: "weir cluster upgrade", Operation: true}, func() error {
		raised, err := s.requestUpgrade(ctx, s.random.IntN(len(s.Admins)))
		if err != nil {
			return err
		} else if raised.From != s.version || raised.To <= raised.From {
			return fmt.Errorf("it went from version %d to %d", raised.From, raised.To)
		}
		s.version = raised.To
		for node := range s.Admins { // a node may see the raise a little later than its peers
			if err := s.retry(ctx, func() error { return s.expectVersion(ctx, node) }); err != nil {
				return err
			}
		}
		return errors.Join(s.Upgraded(), fault.Sleep(ctx, 2*loadInterval))
	})
}
