// Package cluster starts the nodes of a run, as processes or with compose, and provides the operations that
// faults are built from. It touches only the processes, containers and files that it made.
package cluster

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/weir/weir/cmd/internal/endpoint"
	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

const (
	// Size is the number of nodes that a cluster starts with.
	Size = 3
	// RaftFile is where Raft's log and snapshot are, in a node's data directory.
	RaftFile = "metadata/raft.db"
	// MemoryLimit is small, so that a short run fills journals, writes segments and misses caches.
	MemoryLimit = "32MiB"
	// UnloadSoon makes a node unload an idle topic within a short run. It is an environment variable, because an
	// older release would refuse the flag.
	UnloadSoon = "WEIR_UNLOAD_AFTER=2s"
	// stopTimeout is how long a node may take to drain.
	stopTimeout = 30 * time.Second
)

// Cluster is a set of nodes, numbered from 0. Its methods aren't safe for concurrent use.
type Cluster interface {
	// Up creates the nodes and starts them. The caller must call Remove, even if Up fails.
	Up(ctx context.Context) error
	// Remove stops the nodes and deletes their data, but leaves each one's log in the directory.
	Remove() error
	Nodes() []Node

	// Start doesn't wait until the node is ready.
	Start(ctx context.Context, node int) error
	// Alive returns an error if the node isn't running.
	Alive(ctx context.Context, node int) error
	// Kill and Stop fail if the node wasn't running. Stop also fails unless the node exits cleanly.
	Kill(ctx context.Context, node int) error
	Stop(ctx context.Context, node int) error
	Pause(ctx context.Context, node int, paused bool) error
	// Isolate cuts a node off from the others without resetting its connections, or reconnects it.
	Isolate(ctx context.Context, node int, isolated bool) error
	// Wipe deletes the data of a node that isn't running.
	Wipe(ctx context.Context, node int) error
}

// Node is where clients on this machine reach a node.
type Node struct{ Name, PulsarAddr, NATSAddr, HTTPAddr string }

// Name returns the name of the node with an index: n1 for 0, and so on.
func Name(node int) string { return fmt.Sprint("n", node+1) }

// Endpoint names all the nodes, on their ports for Pulsar or NATS.
func Endpoint(nodes []Node, protocol endpoint.Protocol) (endpoint.Endpoint, error) {
	var addrs []string
	for _, n := range nodes {
		if protocol == endpoint.NATS {
			addrs = append(addrs, n.NATSAddr)
		} else {
			addrs = append(addrs, n.PulsarAddr)
		}
	}
	return endpoint.Parse(strings.Join(addrs, ","), protocol)
}

// Segments returns the paths of the segments in a node's data directory.
func Segments(dataDir string) (paths []string) {
	names, _ := fs.Glob(os.DirFS(dataDir), "segments/*.seg") // it fails only on a bad pattern
	for _, name := range names {
		paths = append(paths, filepath.Join(dataDir, name))
	}
	return paths
}

// crashLine matches Go's reports, and the log lines of panics that were recovered.
var crashLine = regexp.MustCompile(`(?m)^(panic: |fatal error: |WARNING: DATA RACE|.*"msg":"[^"]*panic).*`)

// Crashes returns the first panic in each node's log in dir. The first size nodes must have a log.
func Crashes(dir string, size int) (crashes []history.Crash, err error) {
	for node := range Spare + 1 {
		log, err := os.ReadFile(filepath.Join(dir, Name(node)+".log"))
		if err != nil && (node < size || !errors.Is(err, fs.ErrNotExist)) {
			return nil, err
		}
		if line := crashLine.Find(log); line != nil {
			crashes = append(crashes, history.Crash{Node: Name(node), Text: fmt.Sprintf("%.300s", line)})
		}
	}
	return crashes, nil
}
