package broker

import (
	"net"

	"github.com/weir/weir/broker/internal/pulsar"
)

func (n *Node) startPulsar(listener net.Listener) (stop func()) {
	n.pulsar = pulsar.Start(pulsar.Config{
		Listener:       listener,
		Topics:         n.topics,
		Outboxes:       n.outboxes,
		Guard:          n.guard,
		Self:           n.config.NodeID,
		State:          n.group.State(),
		Peers:          n.peers,
		Relay:          n.config.Relay,
		MaxMessageSize: n.config.MaxMessageSize,
		HTTPURL:        n.HTTPURL(),
		Log:            n.log.Named("pulsar"),
	})
	return n.pulsar.Close
}
