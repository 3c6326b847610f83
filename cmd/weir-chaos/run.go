package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/weir/weir/cmd/internal/localcluster"
	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
	"github.com/weir/weir/cmd/weir-chaos/internal/fault"
	"github.com/weir/weir/cmd/weir-chaos/internal/history"
	"github.com/weir/weir/cmd/weir-chaos/internal/report"
	"github.com/weir/weir/cmd/weir-chaos/internal/upgrade"
	"github.com/weir/weir/cmd/weir-chaos/internal/workload"
)

const progressInterval = 5 * time.Second

// run returns nil only if every check held. The verdict goes to stdout, and progress to stderr.
func run(ctx context.Context, o *options, stdout, stderr io.Writer) error {
	steps, err := o.steps()
	if err != nil {
		return err
	}
	if o.Plan {
		printPlan(stdout, o, steps)
		return nil
	}
	dir, err := makeDir(o)
	if err != nil {
		return err
	}
	r := &runner{options: o, dir: dir, progress: log.New(stderr, "", 0), cluster: newCluster(o, dir)}
	r.progress.Printf("%s\nstarting the cluster in %s", o.command(), dir)
	h, failure := r.execute(ctx, steps)
	if err := r.cluster.Remove(); err != nil {
		r.progress.Printf("could not remove the cluster: %v", err)
		failure = errors.Join(failure, err)
	}
	if h == nil || ctx.Err() != nil {
		if os.Remove(dir) != nil {
			r.progress.Printf("the cluster is gone; the nodes' logs are in %s", dir)
		}
		return errors.Join(failure, ctx.Err())
	}
	panics, err := cluster.Crashes(dir, o.Nodes)
	h.Crashes = append(panics, h.Crashes...)
	result := report.Run{
		Command: o.command(), Failure: errors.Join(failure, err), History: h, Verdict: history.Check(h, o.limits()),
	}
	if o.Backups > 0 {
		result.Verdict.Results = append(result.Verdict.Results, history.CheckBackups(h, r.restored))
	}
	result.Passed = result.Failure == nil && result.Verdict.Passed()
	printVerdict(stdout, result)
	if r.reclaimed != nil {
		fmt.Fprintln(stdout, "seen on the nodes:", r.reclaimed.Total())
	}
	return save(stdout, dir, result)
}

func newCluster(o *options, dir string) cluster.Cluster {
	if o.compose() {
		return &cluster.Compose{Dir: dir, Replication: o.Replication}
	}
	return &cluster.Processes{
		Dir: dir, Replication: o.Replication, Binary: cmp.Or(o.UpgradeFrom, o.Binary), Single: o.Nodes == 1,
	}
}

func makeDir(o *options) (string, error) {
	if o.Out != "" {
		if err := os.MkdirAll(o.Out, 0o755); err != nil {
			return "", err
		}
	}
	dir, err := os.MkdirTemp(o.Out, fmt.Sprintf("weir-chaos-%d-", o.Seed))
	if err != nil {
		return "", err
	}
	return filepath.Abs(dir)
}

// runner drives the part of a run in which the cluster is up.
type runner struct {
	*options
	dir      string
	cluster  cluster.Cluster
	recorder *history.Recorder
	progress *log.Logger
	restored []history.Restored
	// reclaimed is nil unless the workload poison runs.
	reclaimed *cluster.ReclaimCounter
	loaded    time.Duration // when all clients had started, from which the schedule counts
}

func (r *runner) say(format string, args ...any) {
	r.progress.Printf("%6.1fs  %s", r.recorder.Now().Seconds(), fmt.Sprintf(format, args...))
}

// execute starts the cluster and runs the faults or the upgrade. It returns no history if the cluster didn't start.
// After a failed fault it still drains and reads back, so that the checks can tell what was lost.
func (r *runner) execute(ctx context.Context, steps []fault.Step) (*history.History, error) {
	newBinary := r.Binary
	if r.upgrading() && newBinary == "" {
		var err error
		if newBinary, err = localcluster.BuildWeir(ctx, r.dir); err != nil {
			return nil, err
		}
		defer os.Remove(newBinary)
	}
	if err := r.cluster.Up(ctx); err != nil {
		return nil, err
	}
	admins, err := cluster.Admins(ctx, r.cluster.Nodes())
	if err != nil {
		return nil, err
	}
	clientLog, err := os.Create(filepath.Join(r.dir, "clients.log"))
	if err != nil {
		return nil, err
	}
	defer clientLog.Close()
	r.recorder = history.NewRecorder()
	load := workload.New(ctx, workload.Config{
		Nodes: r.cluster.Nodes(), Admins: admins, Recorder: r.recorder, Relayed: r.compose(), Timeout: r.Patience,
		Log: slog.New(slog.NewTextHandler(clientLog, &slog.HandlerOptions{Level: slog.LevelWarn})),
	})
	defer load.Close()
	showing, stopShowing := context.WithCancel(ctx)
	defer stopShowing()
	if slices.Contains(r.Workloads, workload.Poison) {
		r.reclaimed = cluster.CountReclaimed(showing, r.cluster.Nodes())
	}
	go r.showProgress(showing)
	if r.upgrading() {
		err = r.upgrade(ctx, admins, load, newBinary)
	} else {
		err = r.runFaults(ctx, admins, load, steps)
	}
	h := r.recorder.History()
	for node := range r.Nodes {
		if err := r.cluster.Alive(ctx, node); err != nil {
			h.Crashes = append(h.Crashes, history.Crash{Node: cluster.Name(node), Text: err.Error()})
		}
	}
	return h, err
}

func (r *runner) startLoad(load *workload.Load, steps []fault.Step) error {
	err := load.Start(r.mix(steps))
	r.loaded = r.recorder.Now()
	return err
}

func (r *runner) runFaults(ctx context.Context, admins []cluster.Admin, load *workload.Load, steps []fault.Step) error {
	if err := r.startLoad(load, steps); err != nil {
		return err
	}
	injector := &fault.Injector{
		Cluster: r.cluster, Admins: admins, Recorder: r.recorder, Topics: load.Topics,
		Timeout: r.Patience, Report: r.showFault,
	}
	backups := r.startBackups(ctx)
	err := errors.Join(r.inject(ctx, injector, steps), backups.end())
	if err == nil && r.reclaimed != nil {
		// The load goes on meanwhile, since a short run may not have written enough yet.
		err = fault.Retry(ctx, r.Patience, func() error { return r.reclaimed.Total().Missing() })
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	err = errors.Join(err, r.drain(ctx, load))
	r.say("moving the topics to one node")
	err = errors.Join(err, injector.MoveToDamagedNode(ctx), r.readBack(ctx, load))
	r.say("waiting for repair")
	return errors.Join(err, injector.WaitForRepair(ctx), backups.restore(ctx, load))
}

func (r *runner) inject(ctx context.Context, injector *fault.Injector, steps []fault.Step) error {
	for i, step := range steps {
		if err := fault.Sleep(ctx, r.loaded+step.At-r.recorder.Now()); err != nil {
			return err
		}
		r.say("fault %d of %d: %s", i+1, len(steps), step.Kind)
		if err := injector.Inject(ctx, step); err != nil {
			return err
		}
	}
	return fault.Sleep(ctx, r.loaded+r.Duration-r.recorder.Now())
}

func (r *runner) upgrade(ctx context.Context, admins []cluster.Admin, load *workload.Load, newBinary string) error {
	scenario := &upgrade.Scenario{
		Cluster: r.cluster.(*cluster.Processes), Admins: admins, Recorder: r.recorder,
		Old: r.UpgradeFrom, New: newBinary, Seed: r.Seed, Timeout: r.Patience,
		Say: r.say, Report: r.showFault,
		StartLoad: func() error { return r.startLoad(load, nil) },
		Upgraded:  func() error { return load.Start(r.upgradedMix()) },
	}
	err := scenario.Run(ctx)
	if err == nil {
		err = fault.Sleep(ctx, r.loaded+r.Duration-r.recorder.Now())
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if err = errors.Join(err, r.drain(ctx, load)); err == nil {
		err = scenario.Finish(ctx)
	}
	return errors.Join(err, r.readBack(ctx, load))
}

func (r *runner) drain(ctx context.Context, load *workload.Load) error {
	r.say("draining")
	stopping, cancel := context.WithTimeout(ctx, r.Patience)
	defer cancel()
	return errors.Join(
		load.StopProducing(stopping),
		fault.Retry(ctx, r.Patience, func() error { return r.recorder.CaughtUp(history.Forever, true) }))
}

func (r *runner) readBack(ctx context.Context, load *workload.Load) error {
	r.say("reading the topics back")
	// Reading takes time in proportion to the run.
	reading, cancel := context.WithTimeout(ctx, r.Patience+r.Duration)
	defer cancel()
	return load.ReadBack(reading)
}

func (r *runner) showProgress(ctx context.Context) {
	for fault.Sleep(ctx, progressInterval) == nil {
		acknowledged, unanswered := r.recorder.Counts()
		behind := ""
		if err := r.recorder.CaughtUp(r.recorder.Now()-progressInterval, false); err != nil {
			behind = "; " + err.Error()
		}
		reclaimed := ""
		if r.reclaimed != nil {
			reclaimed = "; " + r.reclaimed.Total().String()
		}
		r.say("  %d acknowledged, %d waiting%s%s", acknowledged, unanswered, reclaimed, behind)
	}
}

func (r *runner) showFault(f history.Fault) {
	if f.Error != "" {
		r.say("  %s FAILED (%s): %s", f.Kind, f.Detail, f.Error)
	} else {
		r.say("  %s done in %.1fs (%s)", f.Kind, (f.To - f.From).Seconds(), f.Detail)
	}
}
