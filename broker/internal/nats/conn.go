package nats

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/auth"
	"github.com/weir/weir/broker/internal/gate"
	"github.com/weir/weir/broker/internal/nats/wire"
	"github.com/weir/weir/broker/internal/outbox"
	"github.com/weir/weir/broker/internal/strictjson"
	"github.com/weir/weir/broker/internal/subject"
	"github.com/weir/weir/metadata"
)

const (
	maxLine = 4096
	// What nodes send each other has passed a client's limits, but may have grown since: by an ack
	// subject, by unpacking, or by the escaping of headers.
	maxPeerLine    = 4 * maxLine
	maxPeerPayload = 1 << 30

	// A connection that is silent for pingInterval is pinged, and closed after maxPings of them.
	pingInterval = time.Minute
	maxPings     = 2
)

var (
	okLine   = []byte("+OK\r\n")
	pingLine = []byte("PING\r\n")
	pongLine = []byte("PONG\r\n")

	noResponders = wire.Status("503")
)

// role is who is at the other end of a connection.
type role uint8

const (
	client role = iota
	// unknownPeer is another node, whose CONNECT will say what it wants.
	unknownPeer
	// route is another node, with which this one exchanges core interest and messages.
	route
	// forwardingPeer is another node that forwards the stream requests of one of its connections.
	forwardingPeer
)

// options is the JSON of a CONNECT.
type options struct {
	Verbose      bool `json:"verbose"`
	Pedantic     bool `json:"pedantic"`
	Protocol     int  `json:"protocol"`
	Echo         bool `json:"echo"`
	Headers      bool `json:"headers"`
	NoResponders bool `json:"no_responders"`

	// The rest counts only on the peer port.
	Node  string `json:"node"`
	Route bool   `json:"route"`
	// Namespace is that of a forwarder's connection, unless it is the default one.
	Namespace string `json:"namespace,omitempty"`
}

// conn is a connection that this node serves.
type conn struct {
	server   *Server
	id       uint64
	socket   net.Conn
	out      *outbox.Outbox
	fromPeer bool

	// The first operation sets these.
	role    role
	options options
	// namespace holds all the subjects and streams that the connection can reach. A route carries every namespace.
	namespace string

	access access
	// takesInfo is set once the client has finished its handshake, if it understands a further INFO.
	takesInfo atomic.Bool
	// sentAway is set by sendAway, so that the last INFO lists the nodes that seem to be down too.
	sentAway atomic.Bool
	// forwarding is forwardingOff unless another node forwards requests over this connection.
	forwarding atomic.Int32
	// silences counts the ping intervals since the last input, and is negative before the first.
	silences atomic.Int32
	// readSoFar is how far the client had read when checkSilence last ran. Nothing else uses it.
	readSoFar outbox.Progress

	// Only the reader uses these.
	started    bool
	large      arrival
	router     router
	pushed     pushedTo
	queues     streamQueues
	forwarders map[string]*forwarder
	gets       directGets

	mu            sync.Mutex
	pinger        *time.Timer
	subscriptions map[string]*subscription // by sid
	inboxes       subject.Tree[*subscription]
	pulls         map[*pull]struct{}
	// lastPull is the number of the newest pull. For each inbox that was told of a leadership change, toldThrough has
	// what lastPull was then. It is emptied when no pull waits, or at maxPulls inboxes.
	lastPull    uint64
	toldThrough map[string]uint64
}

// newConn registers a connection. It closes the socket and returns nil if the server is closed.
func (srv *Server) newConn(socket net.Conn, r role) *conn {
	c := &conn{
		server: srv, id: srv.lastConnID.Add(1), socket: socket, fromPeer: r != client, role: r,
		options:       options{Verbose: r == client, Echo: true, Headers: r != client},
		namespace:     metadata.DefaultNamespace,
		subscriptions: map[string]*subscription{},
		pulls:         map[*pull]struct{}{},
	}
	c.out = srv.config.Outboxes.New(socket)
	srv.mu.Lock()
	defer srv.mu.Unlock()
	if srv.ctx.Err() != nil {
		socket.Close()
		return nil
	}
	srv.conns[c] = struct{}{}
	return c
}

// serve is the connection's reader.
func (c *conn) serve() {
	c.gets.reading.Lock()
	defer c.stopReading()
	c.silences.Store(-1)
	c.mu.Lock()
	c.pinger = time.AfterFunc(gate.HandshakeTimeout, c.checkSilence)
	c.mu.Unlock()
	c.large = arrival{conn: c, socket: c.socket}
	reader := &wire.Reader{Source: c.socket, MaxLine: maxPeerLine, MaxPayload: maxPeerPayload, ReadLarge: c.large.read}
	if c.role == client {
		c.greet(reader)
	}
	err := c.read(reader)
	c.access.close()
	c.flush()
	c.large.release()
	if breach, ok := errors.AsType[wire.Error](err); ok {
		c.server.warn("closing a NATS connection", zap.Stringer("client", c.socket.RemoteAddr()), zap.Error(err))
		c.refuse(breach)
	}
	c.close()
}

func (c *conn) read(reader *wire.Reader) error {
	var op wire.Op
	for {
		ok, err := reader.Next(&op)
		if ok {
			err = c.handle(&op)
		} else if err == nil {
			c.flush() // operations alias the buffer that Fill reuses
			c.large.release()
			c.router.pauseIfCongested()
			if c.role != route {
				_ = c.out.WaitRoom() // a closed outbox has closed the socket, which Fill reports
			}
			err = c.fill(reader)
			if c.started {
				c.silences.Store(0)
			}
		}
		if err != nil {
			return err
		}
	}
}

// handle is the one place that every operation passes before it has any effect.
func (c *conn) handle(op *wire.Op) (err error) {
	first := !c.started
	if first {
		c.started = true
		c.silences.Store(0)
	}
	if first && c.role == client {
		if err := c.authenticate(op); err != nil {
			return err
		}
	}
	switch {
	case op.Verb == wire.Connect && first:
		err = c.connect(op.Payload)
	case c.role == unknownPeer:
		return wire.ErrUnknown
	case op.Verb == wire.Pub && !c.mayPublish(&op.Message), op.Verb == wire.Sub && !c.maySubscribe(op):
		return nil
	case op.Verb == wire.Pub && c.role != route:
		c.acknowledgeLine()
		c.publish(&op.Message)
		return nil
	case op.Verb == wire.Msg && c.role == route:
		c.handleRouted(op)
	case op.Verb == wire.Sub && c.role != forwardingPeer:
		c.subscribe(op)
		return nil
	case op.Verb == wire.Unsub && c.role == forwardingPeer:
		c.endForwarded(string(op.SID))
	case op.Verb == wire.Unsub:
		c.flush() // the pulls that it ends must have begun
		c.unsubscribe(string(op.SID), op.Max)
	case op.Verb == wire.Ping:
		c.pong()
		return nil
	case op.Verb == wire.Pong:
		return nil
	default:
		return wire.ErrUnknown
	}
	if err == nil {
		c.acknowledgeLine()
	}
	return err
}

func (c *conn) connect(text []byte) error {
	decode := json.Unmarshal // clients send many options that Weir has no use for
	if c.fromPeer {
		decode = strictjson.Unmarshal
	}
	if err := decode(text, &c.options); err != nil {
		return fmt.Errorf("%w: %w", wire.ErrSyntax, err)
	}
	if c.role == unknownPeer {
		c.server.addLink(c.socket, c.options.Node, c.options.Route)
		if c.options.Route {
			c.role = route
			c.server.interests.addRoute(c)
		} else {
			c.role, c.namespace = forwardingPeer, cmp.Or(c.options.Namespace, c.namespace)
			c.forwarding.Store(forwardingOn)
		}
	}
	return nil
}

func (c *conn) acknowledgeLine() {
	if c.options.Verbose {
		c.out.Send(okLine)
	}
}

func (c *conn) refuse(reason wire.Error) { c.out.Send([]byte("-ERR '" + reason + "'\r\n")) }

// pong answers once all earlier operations have reached their streams' owners.
func (c *conn) pong() {
	c.flushAndWait()
	c.out.Send(pongLine)
	// An INFO ahead of the first PONG would fail the client's handshake. Some clients wait for one after it.
	if c.options.Protocol > 0 && !c.takesInfo.Swap(true) {
		c.out.Send(c.info(false))
	}
}

func (c *conn) publish(m *wire.Message) {
	taken := false
	if subject.Valid(m.Subject) {
		taken = c.role == client && c.access.has(auth.Produce) && c.router.deliver(c.server, c.namespace, c, m)
		taken = c.capture(m) || taken
	} else if c.options.Pedantic {
		c.refuse("Invalid Publish Subject")
	}
	if !taken {
		c.sendStatus(m.Reply, noResponders)
	}
}

// checkSilence runs on a timer. It pings a connection that is silent, and closes one that stays so or never starts.
func (c *conn) checkSilence() {
	if c.out.Advanced(&c.readSoFar) { // A ping would wait behind what the client is still reading.
		c.silences.Store(0)
	}
	// A forwarder answers no ping while it waits for its slow client. If its node is lost, maintainLinks closes it.
	if c.forwarding.Load() != forwardingOff {
		c.silences.Store(0)
	}
	switch silences := c.silences.Add(1); {
	case silences == 0 || silences > maxPings+1:
		c.refuse("Stale Connection")
		c.out.Close(linger)
		return
	case silences > 1:
		c.out.Send(pingLine)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pinger != nil {
		c.pinger.Reset(pingInterval)
	}
}

func (c *conn) close() {
	srv := c.server
	c.mu.Lock()
	subscriptions := c.subscriptions
	c.pinger.Stop()
	c.pinger, c.subscriptions, c.inboxes = nil, nil, subject.Tree[*subscription]{}
	c.mu.Unlock()
	for _, s := range subscriptions {
		srv.interests.remove(s)
	}
	srv.interests.removeRoute(c)
	c.cancelPulls(func(*pull) bool { return true })
	c.out.Close(linger)
	for _, f := range c.forwarders {
		f.waitReceived()
		f.out.Close(linger)
	}
	srv.removeLink(c.socket)
	srv.mu.Lock()
	defer srv.mu.Unlock()
	delete(srv.conns, c)
}
