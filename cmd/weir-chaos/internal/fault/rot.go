package fault

import (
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
	// scrubPatience covers the rest between two passes of the scrub, and a pass over what a run has written.
	scrubPatience = 2 * time.Minute
	// rottenBits is several, since a bit of a deleted ledger is no damage.
	rottenBits = 8
)

// rot flips bits in a segment of a running node, behind all its consumers. The scrub must find them,
// and repair must leave the node's files intact.
func (f *injection) rot() error {
	server := f.processes().Server(f.Node)
	restart := func(meanwhile func() error) error {
		if err := f.Cluster.Stop(f.ctx, f.Node); err != nil {
			return err
		}
		return errors.Join(meanwhile(), f.Cluster.Start(f.ctx, f.Node), f.awaitReady(f.Node))
	}
	inspect := func() error {
		cmd := exec.CommandContext(f.ctx, server.Command[0], "inspect", "--data-dir", server.DataDir)
		cmd.Env = localcluster.Environ()
		if output, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("after the repair, weir inspect says: %s", output)
		}
		return nil
	}
	return inOrder(
		// A restart writes the journal out as a segment, and starts the node's counts again.
		func() error { return restart(func() error { return nil }) },
		func() error { return f.flipInPlace(filepath.Join(server.DataDir, "segments")) },
		func() error { return Await(f.ctx, scrubPatience+f.Patience, f.mended) },
		func() error { return restart(inspect) },
	)
}

// flipInPlace damages the second half of the largest segment, which holds entries and not its header.
func (f *injection) flipInPlace(dir string) error {
	paths, _ := filepath.Glob(filepath.Join(dir, "*.seg"))
	var path string
	var data []byte
	for _, other := range paths {
		if read, _ := os.ReadFile(other); len(read) > len(data) { // one may be removed meanwhile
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

func (f *injection) mended() error {
	metrics, err := f.Cluster.Nodes()[f.Node].Metrics(f.ctx)
	switch {
	case err != nil:
		return err
	case metrics["weir_store_damage_found_total"] == 0:
		return errors.New("the node has not found the damage")
	case metrics["weir_store_damaged_segments"] > 0 || metrics["weir_store_in_doubt"] > 0:
		return errors.New("the node has found the damage, and not mended it")
	}
	return nil
}
