package broker

import (
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"
)

// port is one of a node's listening sockets.
type port struct {
	net.Listener
	// advertised is the host:port that others are told.
	advertised string
}

// ports are all of a node's listening sockets.
type ports struct {
	pulsar, nats, http, peer port
}

// portSpec ties a port to its settings.
type portSpec struct {
	port            *port
	flag            string
	addr, advertise string
	// exposed is nil if the port may listen off loopback. Otherwise it says why not, and what to change.
	exposed error
}

func (p *ports) specs(c Config) []portSpec {
	var client, peer error
	if !c.AllowAnonymous && !c.authenticates() {
		client = errors.New("anyone who can reach it could read and write every topic; " +
			"ask for tokens with --token-secret-key or --token-public-key, or pass --allow-anonymous if that is meant")
	}
	if c.ClusterSecret == "" {
		peer = errors.New("anyone who can reach it could join the cluster; give every node the same --cluster-secret")
	}
	return []portSpec{
		{&p.pulsar, "--pulsar-addr", c.PulsarAddr, c.AdvertisePulsar, client},
		{&p.nats, "--nats-addr", c.NATSAddr, c.AdvertiseNATS, client},
		{&p.http, "--http-addr", c.HTTPAddr, c.AdvertiseHTTP, client},
		{&p.peer, "--peer-addr", c.PeerAddr, c.Peers[c.NodeID], peer},
	}
}

// resolve returns the address to listen on, unless it would expose an unguarded port.
func (s portSpec) resolve() (*net.TCPAddr, error) {
	addr, err := net.ResolveTCPAddr("tcp", s.addr)
	switch {
	case err != nil:
		return nil, fmt.Errorf("%s: %q is not host:port: %w", s.flag, s.addr, err)
	case s.exposed != nil && !addr.IP.IsLoopback():
		return nil, fmt.Errorf("%s %s is not on loopback, so %w", s.flag, s.addr, s.exposed)
	}
	return addr, nil
}

func (s portSpec) listen() error {
	addr, err := s.resolve()
	if err != nil {
		return err
	}
	listener, err := net.ListenTCP("tcp", addr)
	if errors.Is(err, syscall.EADDRINUSE) {
		return fmt.Errorf("%s %s is in use; stop what listens there or choose another address", s.flag, s.addr)
	} else if err != nil {
		return fmt.Errorf("%s: %w", s.flag, err)
	}
	*s.port = port{Listener: listener, advertised: s.advertise}
	if s.advertise == "" {
		s.port.advertised = dialable(listener.Addr().(*net.TCPAddr))
	}
	return nil
}

// dialable replaces "all interfaces", which nobody can dial, with the machine's name.
func dialable(addr *net.TCPAddr) string {
	if !addr.IP.IsUnspecified() {
		return addr.String()
	}
	host, err := os.Hostname()
	if err != nil {
		host = "localhost"
	}
	return net.JoinHostPort(host, fmt.Sprint(addr.Port))
}
