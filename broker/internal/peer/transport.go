package peer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/weir/weir/broker/internal/gate"
)

// maxHandshakes bounds the connections that have not yet said who they are.
const maxHandshakes = 256

// errClosed is the error of everything tried on a closed transport.
var errClosed = errors.New("the peer transport is closed")

// Config describes one node's transport.
type Config struct {
	// Listener is the peer port. The transport closes it.
	Listener net.Listener
	// Node is this node's name.
	Node string
	// Peers maps names to addresses. It wins over what metadata says.
	Peers map[string]string
	// Secret, if set, turns on mutual TLS. Every other node must accept it.
	Secret string
	// ExtraSecret is a second secret that other nodes may have, and AllowPlain accepts nodes that have none.
	// They let a cluster change its secret one node at a time.
	ExtraSecret string
	AllowPlain  bool
	// Sockets, if set, counts the connections that carry raw streams.
	Sockets *gate.Sockets
	Log     *zap.Logger

	versions versionRange // tests fake another release
}

// Transport is one node's end of all its connections to other nodes.
type Transport struct {
	config   Config
	keys     atomic.Pointer[Keys]
	ctx      context.Context
	cancel   context.CancelFunc
	workers  sync.WaitGroup
	refusals rate.Sometimes
	handlers sync.Map // method name to Handler

	mu        sync.Mutex
	cluster   string
	versions  versionRange
	resolve   func(node string) string
	conns     map[*conn]struct{}
	listeners map[Channel]*listener
	links     map[route]*link
	shared    map[route]*sharedConn
}

// New starts to accept connections. Until a method has a handler or a channel
// a listener, peers that ask for it get an error.
func New(config Config) (*Transport, error) {
	if config.Log == nil {
		config.Log = zap.NewNop()
	}
	if config.versions == (versionRange{}) {
		config.versions = supportedVersions
	}
	config.Peers = maps.Clone(config.Peers)
	t := &Transport{
		config:    config,
		versions:  config.versions,
		refusals:  rate.Sometimes{First: 3, Interval: 10 * time.Second},
		resolve:   func(string) string { return "" },
		conns:     make(map[*conn]struct{}),
		listeners: make(map[Channel]*listener),
		links:     make(map[route]*link),
		shared:    make(map[route]*sharedConn),
	}
	keys, err := DeriveKeys(config.Secret, config.ExtraSecret, config.AllowPlain)
	if err != nil {
		return nil, err
	}
	t.keys.Store(keys)
	t.ctx, t.cancel = context.WithCancel(context.Background())
	t.workers.Go(t.accept)
	return t, nil
}

// Addr is the address of the peer port.
func (t *Transport) Addr() net.Addr { return t.config.Listener.Addr() }

// Close ends every connection, fails every open call, and waits for the
// transport's goroutines. No handler may be left blocking.
func (t *Transport) Close() error {
	t.mu.Lock()
	t.cancel() // under the lock, so that no worker starts after this
	for c := range t.conns {
		c.socket.Close()
	}
	t.mu.Unlock()
	t.config.Listener.Close()
	t.workers.Wait()
	return nil
}

// bind sets the cluster that this node belongs to, and drops connections that
// other clusters made before that was known.
func (t *Transport) bind(cluster string, resolve func(node string) string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cluster, t.resolve = cluster, resolve
	for c := range t.conns {
		if clustersDiffer(cluster, c.cluster) {
			c.socket.Close()
		}
	}
}

// address finds a node's host and port. A DNS name is left for each dial to resolve.
func (t *Transport) address(node string) (string, error) {
	if node == t.config.Node {
		return t.Addr().String(), nil
	}
	if address, ok := t.config.Peers[node]; ok {
		return address, nil
	}
	t.mu.Lock()
	resolve := t.resolve
	t.mu.Unlock()
	if address := resolve(node); address != "" {
		return address, nil
	}
	return "", fmt.Errorf("node %q is neither a listed peer nor a member of the cluster", node)
}

func (t *Transport) accept() {
	handshakes := make(chan struct{}, maxHandshakes)
	for {
		socket, err := t.config.Listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			t.refusals.Do(func() { t.config.Log.Warn("cannot accept on the peer port", zap.Error(err)) })
			if !t.sleep(100 * time.Millisecond) {
				return
			}
			continue
		}
		select {
		case handshakes <- struct{}{}:
		default:
			t.logRefusal(socket, fmt.Errorf("%d handshakes are already under way", maxHandshakes))
			socket.Close()
			continue
		}
		t.workers.Go(func() {
			c := t.track(socket)
			peerHello, err := t.handshakeAsListener(c)
			<-handshakes
			switch {
			case err != nil:
				t.logRefusal(socket, err)
				c.Close()
			case peerHello.Channel.carriesCalls():
				t.serve(c, peerHello.From)
			case peerHello.Shared:
				t.serveShared(c, peerHello.Channel)
			default:
				t.listener(peerHello.Channel).offer(c)
			}
		})
	}
}

func (t *Transport) logRefusal(socket net.Conn, cause error) {
	if t.ctx.Err() != nil || errors.Is(cause, errSaidNothing) {
		return
	}
	t.refusals.Do(func() {
		t.config.Log.Warn("refused a connection to the peer port",
			zap.Stringer("from", socket.RemoteAddr()), zap.Error(cause))
	})
}

// sleep reports whether the transport is still open after d.
func (t *Transport) sleep(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-t.ctx.Done():
		return false
	}
}
