package pulsar

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"strings"
	"time"

	"github.com/weir/weir/broker/internal/peer"
	"github.com/weir/weir/broker/internal/pulsar/wire"
)

// relayLabel is what a lookup calls a node that is reached through the service URL. Clients never
// dial it: they key their connections by it, and name it in CONNECT. An advertised address would
// not do, since behind NAT several nodes may have the same, or that of the service URL.
func relayLabel(node string) string {
	sum := sha256.Sum256([]byte(node))
	return fmt.Sprintf("node-%x.invalid:6650", sum[:8])
}

// relaying reports whether the client must stay on the address that it came through.
func (c *conn) relaying() bool { return c.server.config.Relay || c.fromPeer }

// relayTarget returns the other member that a CONNECT is meant for, or "" to serve it here.
// The address is only ever compared with those of members, never dialled.
func (c *conn) relayTarget(address string) (string, error) {
	config := &c.server.config
	if address == "" || !config.Relay || c.fromPeer {
		return "", nil
	}
	if _, rest, isURL := strings.Cut(address, "://"); isURL {
		address = rest
	}
	target := ""
	for _, node := range config.State.Nodes() {
		if address == relayLabel(node.Name) || address == node.PulsarAddr {
			if node.Name == config.Self {
				return "", nil
			}
			target = node.Name
		}
	}
	if target == "" && address != relayLabel(config.Self) {
		// This node may be behind, or the member just removed. NotAllowed would end a consumer for good.
		return "", refuse(wire.ServerError_ServiceNotReady, "%.200q is not a member of this cluster, as far as this node knows", address)
	}
	return target, nil
}

// relay pipes the connection, from its CONNECT on, to a member, which does all the rest:
// the handshake, the limits and the pings.
func (c *conn) relay(node string, connect wire.Frame) error {
	ctx, cancel := context.WithTimeout(c.ctx, handshakeTimeout)
	defer cancel()
	owner, err := c.server.config.Peers.Dial(ctx, node, peer.Relay)
	if err != nil {
		return c.refuseConnection(refuse(wire.ServerError_ServiceNotReady, "can't relay the connection: %v", err))
	}
	defer owner.Close()
	defer context.AfterFunc(c.ctx, func() { owner.Close() })()
	c.server.relayed.Add(1)
	defer c.server.relayed.Add(-1)

	if _, err := owner.Write(wire.AppendFrame(nil, connect.Type, connect.Body, 0)); err != nil {
		return err
	}
	c.server.workers.Go(func() {
		_, _ = io.Copy(owner, c.in)
		// Closing outright, with deliveries unread, would reset the stream and lose the client's last acks.
		if half, ok := owner.(interface{ CloseWrite() error }); !ok || half.CloseWrite() != nil {
			owner.Close()
		}
		_ = owner.SetReadDeadline(time.Now().Add(probeTimeout))
	})
	if _, err = io.Copy(impatient{c.socket}, owner); err != nil {
		c.socket.Close()
		_, _ = io.Copy(io.Discard, owner)
	}
	return err
}

// impatient is a socket whose writes fail once its client has stopped reading for good.
type impatient struct{ socket net.Conn }

func (w impatient) Write(b []byte) (int, error) {
	_ = w.socket.SetWriteDeadline(time.Now().Add(dropAfter)) // A dead socket fails the write too.
	return w.socket.Write(b)
}
