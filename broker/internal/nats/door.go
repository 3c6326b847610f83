package nats

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/weir/weir/broker/internal/auth"
	"github.com/weir/weir/broker/internal/cluster"
	"github.com/weir/weir/broker/internal/jetstream"
	"github.com/weir/weir/broker/internal/outbox"
	"github.com/weir/weir/broker/internal/peer"
	"github.com/weir/weir/broker/internal/registry"
	"github.com/weir/weir/metadata"
)

const (
	// serverVersion is the release of nats-server whose behaviour clients may assume.
	serverVersion = "2.10.29"
	// linger is how long a connection that is closing may take to write what it owes.
	linger = time.Second
)

// Config is what a Door needs.
type Config struct {
	// Listener is the client port. The door closes it.
	Listener net.Listener
	// Self is this node's record.
	Self     metadata.Node
	Group    *metadata.Group
	Cluster  *cluster.Cluster
	Topics   *registry.Registry
	Streams  jetstream.Service
	Outboxes *outbox.Pool
	Guard    *auth.Guard
	// Relay keeps clients on the addresses that they were given, by telling them of no others.
	Relay bool
	// MaxPayload bounds a message's headers and payload together.
	MaxPayload int
	Log        *zap.Logger
}

// Door serves NATS clients.
type Door struct {
	config    Config
	peerPort  net.Listener
	ctx       context.Context
	cancel    context.CancelFunc
	workers   sync.WaitGroup
	warnings  rate.Sometimes
	interests interests
	// maxPending is what may be queued for a core subscriber before it is closed as too slow.
	maxPending int64
	lastConnID atomic.Uint64

	catalog    atomic.Pointer[catalog]
	refreshing sync.Mutex
	syncer     cluster.Syncer
	// informed is closed once the catalog has caught up after the start, or has had its time to.
	informed chan struct{}
	// relaying counts the requests of other nodes that were passed on and await an answer.
	relaying atomic.Int64

	mu      sync.Mutex
	conns   map[*conn]struct{}
	links   map[net.Conn]link // every stream to another node
	dialled map[string]bool   // the nodes to which a route is open or being opened
}

// Start begins to serve.
func Start(config Config) *Door {
	d := &Door{
		config:     config,
		peerPort:   config.Cluster.Peers.Listen(peer.NATS),
		warnings:   rate.Sometimes{First: 10, Interval: time.Second},
		interests:  newInterests(),
		informed:   make(chan struct{}),
		maxPending: max(min(config.Topics.Env().Memory.Stalled.Limit(), 64<<20), 2*int64(config.MaxPayload)),
		conns:      map[*conn]struct{}{},
		links:      map[net.Conn]link{},
		dialled:    map[string]bool{},
	}
	d.ctx, d.cancel = context.WithCancel(context.Background())
	d.refresh()
	d.answerPeers()
	d.workers.Go(func() { d.accept(config.Listener, client) })
	d.workers.Go(func() { d.accept(d.peerPort, unknownPeer) })
	d.workers.Go(d.watch)
	d.workers.Go(d.inform)
	return d
}

// Close tells clients that the node is going, and closes them. Call it once the node's topics
// have moved, so that what was held for them is passed on first.
func (d *Door) Close() {
	d.config.Listener.Close()
	d.announce(true)
	d.peerPort.Close()
	d.retireTunnels()
	d.mu.Lock()
	d.cancel() // under the lock, so that no connection is added after this
	d.mu.Unlock()
	for _, c := range d.connections() {
		d.workers.Go(func() { c.out.Close(linger) })
	}
	d.workers.Wait()
}

// Stats describes the door at one moment.
type Stats struct {
	// Connections counts clients, and Subscriptions their core subscriptions.
	Connections, Subscriptions int
}

// Stats returns the current figures.
func (d *Door) Stats() (stats Stats) {
	for _, c := range d.connections() {
		if !c.fromPeer {
			c.mu.Lock()
			stats.Connections, stats.Subscriptions = stats.Connections+1, stats.Subscriptions+len(c.subscriptions)
			c.mu.Unlock()
		}
	}
	return stats
}

func (d *Door) connections() []*conn {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Keys(d.conns))
}

func (d *Door) accept(listener net.Listener, r role) {
	for {
		socket, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			d.warn("can't accept a NATS connection", zap.Error(err))
			time.Sleep(100 * time.Millisecond)
		} else if c := d.newConn(socket, r); c != nil {
			d.workers.Go(c.serve)
		}
	}
}

// warn logs what clients could make happen at any rate.
func (d *Door) warn(text string, fields ...zap.Field) {
	d.warnings.Do(func() { d.config.Log.Warn(text, fields...) })
}

// watch follows metadata and the health of the other nodes.
func (d *Door) watch() {
	ticker := time.NewTicker(linkInterval)
	defer ticker.Stop()
	for urls := d.connectURLs(); ; {
		changed := d.config.Group.Changed()
		d.refresh()
		select {
		case <-changed:
		case <-ticker.C:
			d.tendLinks()
			if now := d.connectURLs(); !slices.Equal(now, urls) {
				urls = now
				d.announce(false)
			}
		case <-d.ctx.Done():
			return
		}
	}
}

// connectURLs lists where clients may connect, unless they are to stay where they are.
func (d *Door) connectURLs() (urls []string) {
	nodes := d.config.Group.State().Nodes()
	for _, node := range nodes {
		if len(nodes) > 1 && !d.config.Relay && node.State != metadata.Leaving {
			urls = append(urls, node.NATSAddr)
		}
	}
	return urls
}

// announce sends a new INFO to the clients that can take one.
func (d *Door) announce(lameDuck bool) {
	for _, c := range d.connections() {
		if c.takesInfo.Load() {
			c.out.Send(c.info(lameDuck))
		}
	}
}

// info returns an INFO line. Each has every field, since clients replace what they knew.
func (c *conn) info(lameDuck bool) []byte {
	self, scheme := c.door.config.Self, "http://"
	if self.TLS {
		scheme = "https://"
	}
	host, portText, _ := net.SplitHostPort(self.NATSAddr)
	port, _ := strconv.Atoi(portText)
	clientIP, _, _ := net.SplitHostPort(c.socket.RemoteAddr().String())
	info := map[string]any{
		"server_id": self.Name, "server_name": self.Name, "version": serverVersion, "proto": 1,
		"host": host, "port": port, "headers": true, "jetstream": true, "max_payload": c.door.config.MaxPayload,
		"client_id": c.id, "client_ip": clientIP, "ldm": lameDuck, "weir_http_url": scheme + self.HTTPAddr,
		"tls_required": self.TLS, "auth_required": c.door.config.Guard.Enabled(),
	}
	if urls := c.door.connectURLs(); len(urls) > 0 {
		info["cluster"], info["connect_urls"] = clusterName, urls
	}
	return fmt.Appendf(nil, "INFO %s\r\n", mustJSON(info))
}

// mustJSON encodes a value of ours, which has no field that could fail.
func mustJSON(value any) []byte {
	data, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return data
}
