// Weir-chaos starts a cluster, keeps stock clients busy while it injects faults or upgrades the
// cluster, and checks that the cluster kept its promises. With --soak it checks that what the nodes use levels off.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/alecthomas/kong"

	"github.com/weir/weir/cmd/weir-chaos/internal/fault"
	"github.com/weir/weir/cmd/weir-chaos/internal/history"
	"github.com/weir/weir/cmd/weir-chaos/internal/workload"
)

const (
	exitFailure = 1
	exitUsage   = 2
	defaultRate = 2000
	// maxMessages bounds a run, since its history is kept in memory at about 2 KiB a message.
	maxMessages = 5_000_000
)

type options struct {
	Seed        uint64        `default:"1" help:"Decides the mix of clients, the schedule of faults and the replication."`
	Duration    time.Duration `default:"30s" help:"How long the load lasts at least. There is a fault for every 6 s, and all are carried out."`
	Target      string        `enum:"processes,compose" default:"processes" help:"What to start the nodes as: ${enum}."`
	Binary      string        `type:"existingfile" placeholder:"FILE" help:"Run this weir binary, and build none. Faults of disks and clocks need one built with the tag faults."`
	Faults      []string      `placeholder:"NAME" help:"Only these faults, or none: ${faults}."`
	Workloads   []string      `enum:"${workloads}" placeholder:"NAME" help:"Only these workloads: ${workloads}."`
	Rate        int           `default:"${rate}" help:"Messages a second, over all workloads."`
	Replication string        `enum:"seed,3/3/2,3/2/2,2/2/2" default:"seed" help:"${enum}. The seed gives 3/3/2 if it is even, and else 3/2/2."`
	Patience    time.Duration `default:"30s" help:"The longest wait allowed for a failover, a recovery or the final drain."`
	Out         string        `placeholder:"DIR" help:"Make the run's directory in this one. Default: the temporary directory."`
	Backups     int           `placeholder:"N" help:"Take one backup after another during the faults. Restore N of them, and check those against the history."`
	Plan        bool          `help:"Print the mix and the schedule, and stop."`

	Soak bool `help:"In place of faults, keep three nodes with small disks under a steady load for --duration, and check that disk, heap, goroutines, ledgers and Raft's file level off. It needs Linux."`

	UpgradeFrom string        `type:"existingfile" placeholder:"FILE" help:"In place of faults, roll the cluster from this older weir binary to the new one, back and forward again, and upgrade it."`
	Nodes       int           `enum:"1,3" default:"3" help:"The number of nodes: 3, or with --upgrade-from also 1."`
	MaxStall    time.Duration `default:"5s" help:"With --upgrade-from, the longest that a producer or a consumer may wait, restarts included."`
}

func (o *options) Validate() error {
	switch {
	case o.Duration <= 0 || o.Rate <= 0 || o.Patience <= 0 || o.MaxStall <= 0:
		return errors.New("--duration, --rate, --patience and --max-stall must be above 0")
	case o.Soak && (o.compose() || o.upgrading() || o.Plan ||
		len(o.Faults)+len(o.Workloads) > 0 || o.Rate != defaultRate):
		return errors.New("--soak has a load of its own on processes, so leave out " +
			"--target, --faults, --workloads, --rate, --plan and --upgrade-from")
	case !o.Soak && o.Duration.Seconds()*float64(o.Rate) > maxMessages:
		return fmt.Errorf("--duration and --rate make over %d messages, whose history would fill the memory; "+
			"run several seeds instead", maxMessages)
	case slices.Contains(o.Workloads, workload.Poison) && (o.compose() || o.upgrading()):
		return errors.New("the workload poison needs --target processes, and no --upgrade-from")
	case o.compose() && (o.Binary != "" || o.upgrading()):
		return errors.New("--binary and --upgrade-from need --target processes, since compose builds its own image")
	case o.upgrading() && len(o.Faults) > 0:
		return errors.New("--upgrade-from takes the place of faults, so leave --faults out")
	case o.Backups < 0 || o.Backups > 0 && (o.Soak || o.upgrading()):
		return errors.New("--backups can't be negative, or go with --soak or --upgrade-from")
	case o.Nodes == 1 && !o.upgrading():
		return errors.New("--nodes 1 needs --upgrade-from, since the faults are made for three nodes")
	case o.Nodes == 1 && o.Replication != "seed":
		return errors.New("--nodes 1 has one copy of everything, so leave --replication out")
	}
	_, err := o.steps()
	return err
}

func (o *options) compose() bool   { return o.Target == "compose" }
func (o *options) upgrading() bool { return o.UpgradeFrom != "" }

func (o *options) steps() ([]fault.Step, error) {
	if o.upgrading() {
		return nil, nil
	}
	names, err := fault.Choose(o.Faults, o.compose())
	return fault.Plan(o.Seed, o.Duration, names), err
}

// mix is the load from the start of the run.
func (o *options) mix(steps []fault.Step) workload.Mix {
	return workload.Draw(workload.Options{
		Seed: o.Seed, Workloads: o.Workloads, Rate: float64(o.Rate), Nodes: o.Nodes, Version1: o.upgrading(),
		WrongClocks: slices.ContainsFunc(steps, func(s fault.Step) bool { return s.Kind == fault.SkewedClock }),
	})
}

// upgradedMix joins the load once the cluster is upgraded. It uses what a cluster at version 1 lacks.
func (o *options) upgradedMix() workload.Mix {
	names := []string{
		"mixed", "deletions", "compaction", "transactions", "key-value", "followers", "schedules", "objects",
	}
	names = slices.DeleteFunc(names, func(name string) bool { return !slices.Contains(o.Workloads, name) })
	return workload.Draw(workload.Options{
		Seed: o.Seed, Workloads: names, Rate: float64(o.Rate) / 3, Nodes: o.Nodes, Prefix: "upgraded-",
	})
}

func (o *options) limits() history.Limits {
	if o.upgrading() {
		return history.Limits{Timeout: o.Patience, Stall: o.MaxStall}
	}
	return history.Limits{Timeout: o.Patience}
}

// command returns the command line that repeats the run.
func (o *options) command() string {
	command := fmt.Sprintf("weir-chaos --seed %d --duration %s --target %s --replication %s --rate %d --patience %s",
		o.Seed, o.Duration, o.Target, o.Replication, o.Rate, o.Patience)
	command += " --workloads " + strings.Join(o.Workloads, ",")
	if len(o.Faults) > 0 {
		command += " --faults " + strings.Join(o.Faults, ",")
	}
	if o.Backups > 0 {
		command += fmt.Sprint(" --backups ", o.Backups)
	}
	if o.Binary != "" {
		command += " --binary " + o.Binary
	}
	if o.upgrading() {
		command += fmt.Sprintf(" --upgrade-from %s --nodes %d --max-stall %s", o.UpgradeFrom, o.Nodes, o.MaxStall)
	}
	return command
}

func parse(args []string) (*options, error) {
	var o options
	_, err := kong.Must(&o,
		kong.Name("weir-chaos"),
		kong.Description("Starts a cluster, injects faults under load, and checks that nothing was lost. "+
			"Run it inside Weir's source."),
		kong.Vars{
			"faults": strings.Join(fault.Names(false), ", "), "workloads": strings.Join(workload.Names(), ","),
			"rate": strconv.Itoa(defaultRate),
		},
	).Parse(args)
	if len(o.Workloads) == 0 && !o.Soak {
		// An old release neither rewrites nor unloads, and the containers unload only after minutes.
		o.Workloads = slices.DeleteFunc(workload.Names(), func(name string) bool {
			return name == workload.Poison && (o.compose() || o.upgrading())
		})
	}
	if o.Replication == "seed" && o.Nodes > 1 {
		o.Replication = fault.Replication(o.Seed)
	}
	return &o, err
}

func main() {
	o, err := parse(os.Args[1:])
	if err != nil {
		exit(exitUsage, fmt.Errorf("%w (see --help)", err))
	}
	// Later signals are caught too, so that nothing stops the cleaning up.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	signal.Ignore(syscall.SIGPIPE)
	if o.Soak {
		err = runSoak(ctx, o, os.Stdout, os.Stderr)
	} else {
		err = run(ctx, o, os.Stdout, os.Stderr)
	}
	if ctx.Err() != nil {
		exit(exitFailure, errors.New("interrupted"))
	} else if err != nil {
		exit(exitFailure, err)
	}
}

func exit(code int, err error) {
	fmt.Fprintln(os.Stderr, "weir-chaos:", err)
	os.Exit(code)
}
