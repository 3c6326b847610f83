package peer

import (
	"crypto/x509"
	"errors"
	"net"
	"syscall"
	"time"
)

// keepAlive finds a dead peer under a raw stream, which has no pings of its own.
var keepAlive = net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: 2 * time.Second, Count: 3}

// conn is a connection that the transport closes when it closes.
type conn struct {
	net.Conn // the socket, or TLS over it
	socket   net.Conn
	owner    *Transport
	release  func() // stops counting the socket; set during the handshake
	cluster  string // the other end's; guarded by owner.mu
	version  int    // the agreed one, or 0 during the handshake; guarded by owner.mu
	// shown is the other end's certificate, or nil without TLS. owner.mu guards it.
	shown *x509.Certificate
}

func (t *Transport) track(socket net.Conn) *conn {
	if tcp, ok := socket.(*net.TCPConn); ok {
		_ = tcp.SetKeepAliveConfig(keepAlive) // fails only on a socket that is already dead
	}
	c := &conn{Conn: socket, socket: socket, owner: t, release: func() {}}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.conns[c] = struct{}{}
	if t.ctx.Err() != nil {
		socket.Close()
	}
	return c
}

// Close skips TLS's closing alert, which would block on a peer that does not read.
func (c *conn) Close() error {
	c.owner.mu.Lock()
	delete(c.owner.conns, c)
	c.owner.mu.Unlock()
	c.release()
	return c.socket.Close()
}

// CloseWrite ends one direction, as a relay needs.
func (c *conn) CloseWrite() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}

// NetConn returns the socket, as that of a tls.Conn does, so that a writer can ask it how much has arrived.
func (c *conn) NetConn() net.Conn { return c.socket }

// SyscallConn lets a writer use vectored writes. It fails if the link is encrypted.
func (c *conn) SyscallConn() (syscall.RawConn, error) {
	if plain, ok := c.Conn.(syscall.Conn); ok {
		return plain.SyscallConn()
	}
	return nil, errors.ErrUnsupported
}
