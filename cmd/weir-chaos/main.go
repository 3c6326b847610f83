// Weir-chaos starts a cluster, keeps stock clients busy while it injects faults, and checks that
// the cluster kept its promises.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/alecthomas/kong"

	"github.com/weir/weir/cmd/weir-chaos/internal/fault"
	"github.com/weir/weir/cmd/weir-chaos/internal/workload"
)

const (
	exitFailure = 1
	exitUsage   = 2
	// maxMessages bounds a run, since its history is kept in memory at about 2 KiB a message.
	maxMessages = 5_000_000
)

type options struct {
	Seed        uint64        `default:"1" help:"Decides the schedule of faults and the replication."`
	Duration    time.Duration `default:"30s" help:"How long the load lasts at least. There is a fault for every 6 s, and all are carried out."`
	Target      string        `enum:"processes,compose" default:"processes" help:"What to start the nodes as: ${enum}."`
	Faults      []string      `placeholder:"NAME" help:"Only these faults, or none: ${faults}."`
	Workloads   []string      `enum:"${workloads}" default:"${workloads}" help:"The workloads to run."`
	Rate        int           `default:"2000" help:"Messages a second, over all workloads."`
	Replication string        `enum:"seed,3/3/2,3/2/2,2/2/2" default:"seed" help:"${enum}. The seed gives 3/3/2 if it is even, and else 3/2/2."`
	Patience    time.Duration `default:"30s" help:"The longest wait allowed for a failover, a recovery or the final drain."`
	Out         string        `placeholder:"DIR" help:"Make the run's directory in this one. Default: the temporary directory."`
	Plan        bool          `help:"Print the schedule and stop."`
}

func (o *options) Validate() error {
	switch {
	case o.Duration <= 0 || o.Rate <= 0 || o.Patience <= 0:
		return errors.New("--duration, --rate and --patience must be above 0")
	case o.Duration.Seconds()*float64(o.Rate) > maxMessages:
		return fmt.Errorf("--duration and --rate make over %d messages, whose history would fill the memory; run several seeds instead", maxMessages)
	case len(o.Workloads) == 0:
		return errors.New("--workloads is empty")
	}
	_, err := o.steps()
	return err
}

func (o *options) compose() bool { return o.Target == "compose" }

func (o *options) steps() ([]fault.Step, error) {
	names, err := fault.Choose(o.Faults, o.compose())
	return fault.Plan(o.Seed, o.Duration, names), err
}

func (o *options) workloads() []workload.Workload {
	return slices.DeleteFunc(slices.Clone(workload.All), func(w workload.Workload) bool { return !slices.Contains(o.Workloads, w.Name) })
}

// command repeats the run.
func (o *options) command() string {
	command := fmt.Sprintf("weir-chaos --seed %d --duration %s --target %s --replication %s --rate %d --patience %s --workloads %s",
		o.Seed, o.Duration, o.Target, o.Replication, o.Rate, o.Patience, strings.Join(o.Workloads, ","))
	if len(o.Faults) > 0 {
		command += " --faults " + strings.Join(o.Faults, ",")
	}
	return command
}

func parse(args []string) (*options, error) {
	var o options
	var workloads []string
	for _, w := range workload.All {
		workloads = append(workloads, w.Name)
	}
	_, err := kong.Must(&o,
		kong.Name("weir-chaos"),
		kong.Description("Starts a cluster, injects faults under load, and checks that nothing was lost. Run it inside Weir's source."),
		kong.Vars{"faults": strings.Join(fault.Names(false), ", "), "workloads": strings.Join(workloads, ",")},
	).Parse(args)
	if o.Replication == "seed" {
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
	if err := run(ctx, o, os.Stdout, os.Stderr); ctx.Err() != nil {
		exit(exitFailure, errors.New("interrupted"))
	} else if err != nil {
		exit(exitFailure, err)
	}
}

func exit(code int, err error) {
	fmt.Fprintln(os.Stderr, "weir-chaos:", err)
	os.Exit(code)
}
