package cluster

import (
	"context"
	"errors"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/weir/weir/cmd/internal/localcluster"
)

// Spare is the index of a fourth node, which joins the cluster when it is started.
const Spare = Size

// Processes is a cluster of child processes, with a proxy on each link between the first three.
type Processes struct {
	Dir, Replication string
	// Binary is what the nodes run. If it is empty, Up builds one whose disks and clock can be made to fail.
	Binary string
	// Single makes it a cluster of one node, with no spare and the replication 1/1/1.
	Single bool

	built       string
	servers     localcluster.Cluster
	wires       [Size][Size]Wire
	stopProxies context.CancelFunc
	proxies     sync.WaitGroup
}

func (p *Processes) Up(ctx context.Context) (err error) {
	if p.Binary == "" {
		if p.built, err = localcluster.BuildWeir(ctx, p.Dir, "-tags", "faults"); err != nil {
			return err
		}
		p.Binary = p.built
	}
	if p.Single {
		if p.servers, err = localcluster.NewWeir(p.Binary, p.Dir, 1, "--memory-limit", MemoryLimit); err != nil {
			return err
		}
		return p.servers.Start(ctx)
	}
	p.servers, err = localcluster.NewWeir(p.Binary, p.Dir, Size+1,
		"--replication", p.Replication, "--memory-limit", MemoryLimit)
	if err != nil {
		return err
	}
	for i, s := range p.servers {
		// These aren't flags, because the first release refuses a flag that it doesn't know.
		// The spare shares the first node's zone.
		s.Env = []string{UnloadSoon, "WEIR_ZONE=zone-" + strconv.Itoa(i%Size)}
	}
	var proxying context.Context
	proxying, p.stopProxies = context.WithCancel(context.Background())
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
				p.proxies.Go(func() { proxy(proxying, listener, target.PeerAddr, p.Wire(from, to), p.Wire(to, from)) })
			}
			peers = append(peers, target.Name+"="+addr)
		}
		s.Command[slices.Index(s.Command, "--peers")+1] = strings.Join(peers, ",")
	}
	return p.servers[:Size].Start(ctx)
}

func (p *Processes) Remove() (err error) {
	p.servers.Kill()
	if p.stopProxies != nil {
		p.stopProxies()
	}
	p.proxies.Wait()
	for node, s := range p.servers {
		err = errors.Join(err, os.RemoveAll(s.DataDir),
			p.Restore(node, StoreDisk), p.Restore(node, RaftDisk), p.Restore(node, Clock))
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
