package fault

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/weir/weir/cmd/internal/localcluster"
	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
)

const (
	// scrubTimeout covers the pause between two passes of the scrub, plus one pass over what a run has written.
	scrubTimeout = 2 * time.Minute
	// rottenBits is more than one, because a flipped bit in a deleted ledger is not damage.
	rottenBits = 8
)

// rot flips bits in a segment of a running node. The node must find them by itself, and repair must
// leave its files intact.
func (f *injection) rot() error {
	server := f.processes().Server(f.Node)
	var before map[string]float64
	err := inOrder(
		func() (err error) { before, err = f.Cluster.Nodes()[f.Node].Metrics(f.ctx); return err },
		func() error { return f.retry(func() error { return f.flipInPlace(server.DataDir) }) },
		func() error {
			return Retry(f.ctx, scrubTimeout+f.Timeout, func() error { return f.checkRepaired(before) })
		},
		func() error { return f.Cluster.Stop(f.ctx, f.Node) },
	)
	if err != nil {
		return err
	}
	inspect := exec.CommandContext(f.ctx, server.Command[0], "inspect", "--data-dir", server.DataDir)
	inspect.Env = localcluster.Environ()
	output, err := inspect.CombinedOutput()
	if err != nil {
		err = fmt.Errorf("after the repair, weir inspect says: %s", output)
	}
	return errors.Join(err, f.Cluster.Start(f.ctx, f.Node))
}

// waitForScrub waits until the node that was damaged last has verified all its segments since it
// restarted. Until then repair may not know of the damage.
func (in *Injector) waitForScrub(ctx context.Context) error {
	return Retry(ctx, scrubTimeout, func() error {
		metrics, err := in.Cluster.Nodes()[in.victim].Metrics(ctx)
		// The first pass may be the rest of one that began before the damage. The first release has no scrub.
		if passes, scrubs := metrics["weir_store_scrub_passes_total"]; err == nil && scrubs && passes < 2 {
			err = fmt.Errorf("the scrub of %s has not finished a whole pass", cluster.Name(in.victim))
		}
		return err
	})
}

// flipInPlace damages the second half of the largest segment, which holds entries and not its header.
func (f *injection) flipInPlace(dataDir string) error {
	var path string
	var data []byte
	for _, other := range cluster.Segments(dataDir) {
		read, _ := os.ReadFile(other) // the node may have removed it meanwhile
		if len(read) > len(data) {
			path, data = other, read
		}
	}
	if path == "" {
		return errors.New("found no segment to damage")
	}
	f.note("%d bits of %s of %s", rottenBits, filepath.Base(path), cluster.Name(f.Node))
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	half := len(data) / 2
	for range rottenBits {
		offset := half + usedOffset(f.random, data[half:])
		_, writeErr := file.WriteAt([]byte{data[offset] ^ 1<<f.random.IntN(8)}, int64(offset))
		err = errors.Join(err, writeErr)
	}
	return errors.Join(err, file.Close())
}

func (f *injection) checkRepaired(before map[string]float64) error {
	const found = "weir_store_damage_found_total"
	metrics, err := f.Cluster.Nodes()[f.Node].Metrics(f.ctx)
	switch {
	case err != nil:
		return err
	case metrics[found] <= before[found]:
		return errors.New("the node has not found the damage")
	case metrics["weir_store_damaged_segments"] > 0 || metrics["weir_store_in_doubt"] > 0:
		return errors.New("the node has found the damage, and not repaired it")
	}
	return nil
}
