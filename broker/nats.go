package broker

import (
	"net"

	"github.com/weir/weir/broker/internal/nats"
)

func (n *Node) startNATS(listener net.Listener) (stop func()) {
	n.nats = nats.Start(nats.Config{
		Listener:   listener,
		Self:       n.group.Self(),
		Group:      n.group,
		Peers:      n.peers,
		Topics:     n.topics,
		Outboxes:   n.outboxes,
		Guard:      n.guard,
		Alive:      func(node string) bool { return n.balancer.Peer(node).Alive },
		Relay:      n.config.Relay,
		MaxPayload: n.config.MaxMessageSize,
		Log:        n.log.Named("nats"),
	})
	return n.nats.Close
}
