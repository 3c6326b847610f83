package peer

import (
	"errors"
	"net"
	"syscall"
)

// NetConn returns the socket, as that of a tls.Conn does, so that a writer can ask it how much has arrived.
func (c *conn) NetConn() net.Conn { return c.socket }

// SyscallConn lets a writer use vectored writes. It fails if the link is encrypted.
func (c *conn) SyscallConn() (syscall.RawConn, error) {
	if plain, ok := c.Conn.(syscall.Conn); ok {
		return plain.SyscallConn()
	}
	return nil, errors.ErrUnsupported
}
