package peer

import (
	"context"
	"fmt"
	"net"
	"sync"
	"time"
)

// Channel says what a connection is for.
type Channel string

// The channels of raw streams.
const (
	Relay Channel = "relay"
	Admin Channel = "admin"
	NATS  Channel = "nats"
)

const dialTimeout = 2 * time.Second

// Dial opens an authenticated stream to the node's listener for the channel.
// The context bounds only the opening.
func (t *Transport) Dial(ctx context.Context, node string, channel Channel) (net.Conn, error) {
	if t.sharesConnections() {
		return t.dialShared(ctx, route{node, channel})
	}
	c, err := t.dial(ctx, route{node, channel}, false)
	if err != nil {
		return nil, err
	}
	return c, nil
}

func (t *Transport) dial(ctx context.Context, r route, shared bool) (*conn, error) {
	node := r.node
	if t.ctx.Err() != nil {
		return nil, errClosed
	}
	address, err := t.address(node)
	if err != nil {
		return nil, err
	}
	// The socket is counted before it exists, so that a burst of dials can't pass the limit.
	release, err := t.takeSocket(r.channel, shared)
	if err != nil {
		return nil, fmt.Errorf("cannot dial node %s: %w", node, err)
	}
	dialer := net.Dialer{Timeout: dialTimeout}
	socket, err := dialer.DialContext(ctx, "tcp", address)
	if err != nil {
		release()
		return nil, fmt.Errorf("cannot reach node %s: %w", node, err)
	}
	c := t.track(socket)
	c.release = release
	stop := context.AfterFunc(ctx, func() { socket.Close() })
	err = t.handshakeAsDialler(c, node, r.channel, shared)
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		c.Close()
		return nil, fmt.Errorf("node %s at %s: %w", node, address, err)
	}
	return c, nil
}

// takeSocket counts a connection that carries raw streams. A shared one is never refused: there are few, and many
// clients depend on each. Nor is one for the HTTP API, by which an operator must still get in.
func (t *Transport) takeSocket(channel Channel, shared bool) (release func(), err error) {
	switch sockets := t.config.Sockets; {
	case channel.carriesCalls():
		return func() {}, nil
	case shared || channel == Admin:
		sockets.Force()
	default:
		err = sockets.Take()
	}
	if err != nil {
		return func() {}, err
	}
	return sync.OnceFunc(t.config.Sockets.Release), nil
}

// Listen returns the streams that peers dial on the channel. It replaces any
// earlier listener for that channel.
func (t *Transport) Listen(channel Channel) net.Listener {
	l := &listener{addr: t.Addr(), streams: make(chan net.Conn)}
	l.ctx, l.cancel = context.WithCancel(t.ctx)
	t.mu.Lock()
	defer t.mu.Unlock()
	if old := t.listeners[channel]; old != nil {
		old.cancel()
	}
	t.listeners[channel] = l
	return l
}

func (t *Transport) listener(channel Channel) *listener {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.listeners[channel]
}

type listener struct {
	addr    net.Addr
	streams chan net.Conn
	ctx     context.Context
	cancel  context.CancelFunc
}

func (l *listener) offer(stream net.Conn) {
	select {
	case l.streams <- stream:
	case <-time.After(handshakeTimeout):
		stream.Close()
	case <-l.ctx.Done():
		stream.Close()
	}
}

func (l *listener) Accept() (net.Conn, error) {
	select {
	case stream := <-l.streams:
		return stream, nil
	case <-l.ctx.Done():
		return nil, net.ErrClosed
	}
}

func (l *listener) Addr() net.Addr { return l.addr }

func (l *listener) Close() error {
	l.cancel()
	return nil
}
