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

// Processes is a cluster of child processes, built with the disk that can fail, with a proxy on
// each link between the first three.
type Processes struct {
	Dir, Replication string

	binary  string
	servers localcluster.Cluster
	wires   [Size][Size]Wire
	unplug  context.CancelFunc
	proxies sync.WaitGroup
}

func (p *Processes) Up(ctx context.Context) (err error) {
	if p.binary, err = localcluster.BuildWeir(ctx, p.Dir, "-tags", "faults"); err != nil {
		return err
	}
	if p.servers, err = localcluster.NewWeir(p.binary, p.Dir, Size+1, "--replication", p.Replication, "--memory-limit", memoryLimit); err != nil {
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
		err = errors.Join(err, os.RemoveAll(s.DataDir), p.MendDisk(node))
	}
	return errors.Join(err, os.RemoveAll(p.binary))
}

func (p *Processes) Nodes() (nodes []Node) {
	for _, s := range p.servers[:Size] {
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

func (p *Processes) diskControl(node int) string { return p.servers[node].DataDir + ".fault" }

// BreakDisk makes a node's store see its disk as "full", or adds a duration to each of its syncs.
func (p *Processes) BreakDisk(node int, fault string) error {
	return errors.Join(p.MendDisk(node), os.WriteFile(p.diskControl(node), []byte(fault), 0o644))
}

// DiskHit returns nil once the store has met the fault.
func (p *Processes) DiskHit(node int) error {
	_, err := os.Stat(p.diskControl(node) + ".hit")
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("the store of %s has not met the fault", Name(node))
	}
	return err
}

// MendDisk undoes BreakDisk.
func (p *Processes) MendDisk(node int) error {
	return errors.Join(os.RemoveAll(p.diskControl(node)), os.RemoveAll(p.diskControl(node)+".hit"))
}
