package main

import (
	"context"
	"fmt"
	"io"
	"os"

	"github.com/weir/weir/cmd/internal/localcluster"
	"github.com/weir/weir/cmd/weir-chaos/internal/soak"
)

// runSoak returns nil only if every check held. The table and the verdict go to stdout.
func runSoak(ctx context.Context, o *options, stdout, stderr io.Writer) error {
	dir, err := makeDir(o)
	if err != nil {
		return err
	}
	fmt.Fprintf(stderr, "starting the cluster in %s, with the replication %s\n", dir, o.Replication)
	binary := o.Binary
	if binary == "" {
		if binary, err = localcluster.BuildWeir(ctx, dir); err != nil {
			return err
		}
		defer os.Remove(binary)
	}
	err = soak.Run(ctx, soak.Config{
		Dir: dir, Binary: binary, Replication: o.Replication, Duration: o.Duration, Patience: o.Patience, Out: stdout,
	})
	if err != nil {
		fmt.Fprintln(stdout, "FAIL")
		return fmt.Errorf("the soak failed; the nodes' logs and profiles are in %s\n%w", dir, err)
	}
	fmt.Fprintln(stdout, "PASS")
	return nil
}
