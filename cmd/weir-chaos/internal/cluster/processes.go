package cluster

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/weir/weir/cmd/internal/localcluster"
)

// Spare is the number of a fourth process, which joins the cluster when it is started.
const Spare = Size

// Processes is a cluster of child processes, with a proxy on each link between the first three.
type Processes struct {
	Dir, Replication string
	// Binary is what the nodes run. If it is empty, Up builds one whose disks and clock can be made to fail.
	Binary string
	// Single makes it a cluster of one node, with no spare and the replication 1/1/1.
	Single bool

	built   string
	servers localcluster.Cluster
	wires   [Size][Size]Wire
	unplug  context.CancelFunc
	proxies sync.WaitGroup
}

func (p *Processes) Up(ctx context.Context) (err error) {
	if p.Binary == "" {
		if p.built, err = localcluster.BuildWeir(ctx, p.Dir, "-tags", "faults"); err != nil {
			return err
		}
		p.Binary = p.built
	}
	if p.Single {
		if p.servers, err = localcluster.NewWeir(p.Binary, p.Dir, 1, "--memory-limit", memoryLimit); err != nil {
			return err
		}
		return p.servers.Start(ctx)
	}
	p.servers, err = localcluster.NewWeir(p.Binary, p.Dir, Size+1,
		"--replication", p.Replication, "--memory-limit", memoryLimit)
	if err != nil {
		return err
	}
	var plugged context.Context
	plugged, p.unplug = context.WithCancel(context.Background())
	for from, s := range p.servers[:Size] {
		var peers []string
		for to, target := range p.servers[:Size] {
			addr := target.PeerAddr
			if to != from {
				listener, err := net.Listen("tcp", "127.0.0.1:0")
				if err != nil {
					return err
				}
				addr = listener.Addr().String()
				p.proxies.Go(func() { proxy(plugged, listener, target.PeerAddr, p.Wire(from, to), p.Wire(to, from)) })
			}
			peers = append(peers, target.Name+"="+addr)
		}
		s.Command[slices.Index(s.Command, "--peers")+1] = strings.Join(peers, ",")
	}
	return p.servers[:Size].Start(ctx)
}

func (p *Processes) Remove() (err error) {
	p.servers.Kill()
	if p.unplug != nil {
		p.unplug()
	}
	p.proxies.Wait()
	for node, s := range p.servers {
		err = errors.Join(err, os.RemoveAll(s.DataDir),
			p.Mend(node, StoreDisk), p.Mend(node, RaftDisk), p.Mend(node, Clock))
	}
	return errors.Join(err, os.RemoveAll(p.built))
}

func (p *Processes) Nodes() (nodes []Node) {
	for _, s := range p.servers[:min(Size, len(p.servers))] {
		nodes = append(nodes, Node{s.Name, s.PulsarAddr, s.NATSAddr, s.HTTPAddr})
	}
	return nodes
}

// Server returns a node's process.
func (p *Processes) Server(node int) *localcluster.Server { return p.servers[node] }

// Wire returns the wire from one node to another.
func (p *Processes) Wire(from, to int) *Wire { return &p.wires[from][to] }

func (p *Processes) Start(_ context.Context, node int) error { return p.servers[node].Start() }

func (p *Processes) Alive(_ context.Context, node int) error { return p.servers[node].Signal(0) }

func (p *Processes) Kill(ctx context.Context, node int) error {
	defer p.servers[node].Kill()
	return p.Alive(ctx, node)
}

func (p *Processes) Stop(ctx context.Context, node int) error {
	ctx, cancel := context.WithTimeout(ctx, stopTimeout)
	defer cancel()
	return p.servers[node].Stop(ctx)
}

func (p *Processes) Pause(_ context.Context, node int, paused bool) error {
	if paused {
		return p.servers[node].Signal(syscall.SIGSTOP)
	}
	return p.servers[node].Signal(syscall.SIGCONT)
}

func (p *Processes) Isolate(_ context.Context, node int, isolated bool) error {
	delay := time.Duration(0)
	if isolated {
		delay = Cut
	}
	for other := range Size {
		p.Wire(node, other).Delay(delay)
		p.Wire(other, node).Delay(delay)
	}
	return nil
}

func (p *Processes) Wipe(_ context.Context, node int) error {
	return os.RemoveAll(p.servers[node].DataDir)
}

// Part is a part of a node's machine that can be made to fail, in a build with the tag "faults".
type Part struct {
	name string
	// suffix makes the path of the file that steers it from that of the data directory.
	suffix string
}

// The parts of a machine. A disk takes a duration, which is added to each sync, and the store's also
// takes "full". The clock takes a duration to add to the time of day.
var (
	StoreDisk = Part{"the store's disk", ".fault"}
	RaftDisk  = Part{"Raft's disk", ".raft-fault"}
	Clock     = Part{"the clock", ".clock-fault"}
)

func (p Part) String() string { return p.name }

func (p *Processes) control(node int, part Part) string { return p.servers[node].DataDir + part.suffix }

// Break gives a part a fault, which lasts through restarts until it is mended.
func (p *Processes) Break(node int, part Part, fault string) error {
	return errors.Join(p.Mend(node, part), os.WriteFile(p.control(node, part), []byte(fault), 0o644))
}

// Hit returns nil once the node has met the part's fault.
func (p *Processes) Hit(node int, part Part) error {
	_, err := os.Stat(p.control(node, part) + ".hit")
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%s has not met the fault of %s, for which it must be built with the tag faults",
			Name(node), part)
	}
	return err
}

// Mend undoes Break.
func (p *Processes) Mend(node int, part Part) error {
	return errors.Join(os.RemoveAll(p.control(node, part)), os.RemoveAll(p.control(node, part)+".hit"))
}
