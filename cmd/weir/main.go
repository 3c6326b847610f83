// Weir is a pub-sub broker for Pulsar and NATS clients, and the command line that goes with it.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/alecthomas/kong"
)

const (
	exitFailure = 1
	exitUsage   = 2
	// stopGrace bounds the time from a signal to the exit. It is longer than a node's drain.
	stopGrace = 20 * time.Second
)

var errInterrupted = errors.New("interrupted")

func main() {
	forgetEmptyVariables()
	args := os.Args[1:]
	if len(args) == 0 || args[0] == "help" {
		args = append(args[min(1, len(args)):], "--help")
	} else if args[0] == "--version" {
		args[0] = "version"
	}
	parser := kong.Must(&commands{},
		kong.Name("weir"),
		kong.Description("A pub-sub broker for Pulsar and NATS clients that syncs before it acknowledges."),
		kong.DefaultEnvars("WEIR"),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true, NoExpandSubcommands: true}),
		kong.BindTo(untilSignal(), (*context.Context)(nil)),
	)
	command, err := parser.Parse(args)
	if err != nil {
		exit(exitUsage, fmt.Errorf("%w (see --help)", err))
	}
	if err := command.Run(); err != nil {
		if strings.HasSuffix(err.Error(), "AuthorizationError") { // The Pulsar client drops the node's words from a failed lookup.
			err = fmt.Errorf("%w: the token's role has no right on the namespace; see `weir namespace grant`", err)
		}
		exit(exitFailure, err)
	}
}

func exit(code int, err error) {
	notef("weir: %s", printable(strings.ReplaceAll(err.Error(), "\n", "; ")))
	os.Exit(code)
}

// untilSignal returns a context that ends at SIGINT or SIGTERM. A second signal ends the process.
func untilSignal() context.Context {
	// A write to a closed pipe then fails like any other, and the command can finish its work.
	signal.Ignore(syscall.SIGPIPE)
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	ctx, cancel := context.WithCancelCause(context.Background())
	go func() {
		<-signals
		cancel(errInterrupted)
		select {
		case <-signals:
			exit(exitFailure, errors.New("stopped at once by a second signal"))
		case <-time.After(stopGrace):
			exit(exitFailure, fmt.Errorf("gave up on a clean stop after %s", stopGrace))
		}
	}()
	return ctx
}

// forgetEmptyVariables makes WEIR_X= mean the default, as templates and compose files expect.
func forgetEmptyVariables() {
	for _, variable := range os.Environ() {
		if name, value, _ := strings.Cut(variable, "="); value == "" && strings.HasPrefix(name, "WEIR_") {
			_ = os.Unsetenv(name)
		}
	}
}
