package broker

import (
	"net"

	"github.com/weir/weir/broker/internal/admin"
)

func (n *Node) startHTTP(listener net.Listener) (stop func()) {
	return admin.Start(admin.Config{
		Group:    n.group,
		Peers:    n.peers,
		Store:    n.store,
		Ledgers:  n.ledgers,
		Balancer: n.balancer,
		Topics:   n.topics,
		Guard:    n.guard,
		Loopback: listener.Addr().(*net.TCPAddr).IP.IsLoopback(),
		Ready:    n.ready,
		Clients:  n.clientStats,
		Log:      n.log.Named("admin"),
	}, listener).Close
}

func (n *Node) clientStats() admin.ClientStats {
	p, q := n.pulsar.Stats(), n.nats.Stats()
	return admin.ClientStats{
		Pulsar: p.Connections, PulsarRelayed: p.Relayed, PulsarFaults: p.Faults,
		NATS: q.Connections, NATSSubscriptions: q.Subscriptions, Stats: n.outboxes.Stats(),
	}
}
