package nats

import (
	"context"
	"fmt"
	"net"
	"time"

	"github.com/weir/weir/broker/internal/peer"
	"github.com/weir/weir/metadata"
)

const (
	clusterName = "weir"
	// linkInterval is how often missing routes are dialled, and links to dead nodes closed.
	linkInterval = 100 * time.Millisecond
	// linkGrace spares a new link, since a node that has just returned may still count as dead.
	linkGrace = time.Second
)

// link is a route, or either end of a tunnel.
type link struct {
	node    string
	isRoute bool
	since   time.Time
}

func (d *Door) addLink(socket net.Conn, node string, isRoute bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for old, l := range d.links {
		if isRoute && l.isRoute && l.node == node {
			old.Close() // the other node has given it up, and two would deliver twice
		}
	}
	d.links[socket] = link{node, isRoute, time.Now()}
}

func (d *Door) removeLink(socket net.Conn) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.links, socket)
}

// dial opens a route or a tunnel.
func (d *Door) dial(ctx context.Context, node string, isRoute bool) (net.Conn, error) {
	socket, err := d.config.Cluster.Peers.Dial(ctx, node, peer.NATS)
	if err != nil {
		return nil, err
	}
	hello := options{Headers: true, Node: d.config.Self.Name, Route: isRoute}
	if _, err := fmt.Fprintf(socket, "CONNECT %s\r\n", mustJSON(hello)); err != nil {
		socket.Close()
		return nil, err
	}
	d.addLink(socket, node, isRoute)
	return socket, nil
}

// tendLinks closes the links to nodes that have gone silent, which answers what waits on them, and
// opens the routes that are missing. Of each pair, the node with the lower name dials.
func (d *Door) tendLinks() {
	alive := map[string]bool{}
	for _, node := range d.config.Group.State().Nodes() {
		alive[node.Name] = d.config.Cluster.Alive(node.Name)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	for socket, l := range d.links {
		if !alive[l.node] && time.Since(l.since) > linkGrace {
			socket.Close()
		}
	}
	for node := range alive {
		if alive[node] && node > d.config.Self.Name && !d.dialled[node] {
			d.dialled[node] = true
			d.workers.Go(func() { d.serveRoute(node) })
		}
	}
}

func (d *Door) serveRoute(node string) {
	if socket, err := d.dial(d.ctx, node, true); err == nil {
		if c := d.newConn(socket, route); c != nil {
			d.interests.addRoute(c)
			c.out.Send(pingLine) // the answer is what an idle route has to show for its handshake
			c.serve()
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.dialled, node)
}

// retireTunnels has the other nodes stop forwarding to this one, which is draining, and waits until
// what they had sent by then has been answered by the streams' next owners.
func (d *Door) retireTunnels() {
	if self := d.config.Group.State().Node(d.config.Self.Name); self == nil || self.State == metadata.Active {
		return
	}
	for deadline := time.Now().Add(holdLimit); time.Now().Before(deadline); time.Sleep(retryPause) {
		busy := false
		for _, c := range d.connections() {
			if c.tunnelState.CompareAndSwap(tunnelInUse, tunnelRetiring) {
				c.out.Send(retireLine)
			}
			busy = busy || c.tunnelState.Load() == tunnelRetiring
		}
		if !busy && d.relaying.Load() == 0 {
			return
		}
	}
}
