package admin

import (
	"context"
	"errors"
	"log"
	"net"
	"net/http"
	"path"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/auth"
	"github.com/weir/weir/broker/internal/balance"
	"github.com/weir/weir/broker/internal/catalog"
	"github.com/weir/weir/broker/internal/cluster"
	"github.com/weir/weir/broker/internal/gate"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/broker/internal/peer"
	"github.com/weir/weir/broker/internal/registry"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/broker/internal/topic/dedup"
	"github.com/weir/weir/metadata"
)

const (
	maxHeaderBytes = 64 << 10
	// transferTimeout bounds the reading of a request, and the writing of its answer.
	transferTimeout = 30 * time.Second
	idleTimeout     = 2 * time.Minute
	// closeGrace lets the last answers out, such as the one that says that this node is removed.
	closeGrace = 200 * time.Millisecond
)

// Config holds the parts of the node that the door calls.
type Config struct {
	Group    *metadata.Group
	Cluster  *cluster.Cluster
	Store    *store.Store
	Ledgers  *ledger.Manager
	Balancer *balance.Balancer
	Catalog  *catalog.Catalog
	Topics   *registry.Registry
	Dedup    *dedup.Feature
	Guard    *auth.Guard
	// Loopback says that only this machine can reach the port.
	Loopback bool
	// Ready returns nil, or the reasons why the node should not be given clients.
	Ready   func() error
	Clients func() ClientStats
	Log     *zap.Logger
}

// Door serves HTTP to clients, and to the doors of other nodes.
type Door struct {
	Config
	self    string
	state   *metadata.State
	toPeers *http.Transport
	metrics *metrics

	ctx     context.Context
	cancel  context.CancelFunc
	servers []*http.Server
	workers sync.WaitGroup
}

// Start serves the listener until Close.
func Start(config Config, listener net.Listener) *Door {
	d := &Door{Config: config, self: config.Group.Self().Name, state: config.Group.State()}
	d.ctx, d.cancel = context.WithCancel(context.Background())
	d.toPeers = newPeerTransport(config.Cluster.Peers)
	d.metrics = newMetrics(d)
	d.listen(listener, d.router(clientRoutes(), false))
	d.listen(config.Cluster.Peers.Listen(peer.Admin), d.router(peerRoutes(), true))
	return d
}

func (d *Door) listen(listener net.Listener, handler http.Handler) {
	server := &http.Server{
		Handler:           handler,
		ReadHeaderTimeout: gate.HandshakeTimeout,
		ConnContext:       withSocket,
		ReadTimeout:       transferTimeout,
		IdleTimeout:       idleTimeout,
		MaxHeaderBytes:    maxHeaderBytes,
		ErrorLog:          log.New(serverLog{d.Log}, "", 0),
		BaseContext:       func(net.Listener) context.Context { return d.ctx },
	}
	d.servers = append(d.servers, server)
	d.workers.Go(func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) && !errors.Is(err, net.ErrClosed) {
			d.Log.Error("the HTTP port has failed", zap.Error(err))
		}
	})
}

// serverLog keeps failed TLS handshakes out of the warnings, since every probe of the port is one.
type serverLog struct{ *zap.Logger }

func (l serverLog) Write(line []byte) (int, error) {
	if text := strings.TrimSpace(string(line)); strings.HasPrefix(text, "http: TLS handshake error") {
		l.Debug("no TLS handshake on the HTTP port", zap.String("error", text))
	} else {
		l.Warn(text)
	}
	return len(line), nil
}

// Close ends the requests under way and closes the listener.
func (d *Door) Close() {
	d.cancel()
	ctx, cancel := context.WithTimeout(context.Background(), closeGrace)
	defer cancel()
	for _, server := range d.servers {
		if server.Shutdown(ctx) != nil {
			server.Close()
		}
	}
	d.toPeers.CloseIdleConnections()
	d.workers.Wait()
}

// router serves clients, or with fromPeer other nodes.
func (d *Door) router(routes []route, fromPeer bool) http.Handler {
	mux := http.NewServeMux()
	for _, route := range routes {
		// As a wildcard the domain would collide with its siblings, such as namespaces.
		for _, domain := range []string{"persistent", "non-persistent"} {
			mux.HandleFunc(strings.Replace(route.pattern, "{domain}", domain, 1), func(w http.ResponseWriter, req *http.Request) {
				req.SetPathValue("domain", domain)
				d.serve(w, &request{Door: d, http: req, route: route, fromPeer: fromPeer})
			})
			if !strings.Contains(route.pattern, "{domain}") {
				break
			}
		}
	}
	mux.HandleFunc("/", func(w http.ResponseWriter, req *http.Request) { encode(nil, errNoRoute(req)).write(w) })
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.Method == http.MethodGet && req.URL.Path != "/" {
			req.URL.Path, req.URL.RawPath = strings.TrimSuffix(req.URL.Path, "/"), strings.TrimSuffix(req.URL.RawPath, "/")
		}
		// The mux would redirect to the cleaned path, and a name of ".." would delete its parent.
		if escaped := req.URL.EscapedPath(); escaped != path.Clean(escaped) {
			encode(nil, errNoRoute(req)).write(w)
			return
		}
		mux.ServeHTTP(w, req)
	})
}

func (d *Door) serve(w http.ResponseWriter, r *request) {
	answer := encode(r.run(w))
	if !r.fromPeer {
		d.metrics.count(answer.status)
		if r.http.Method != http.MethodGet && r.http.Method != http.MethodHead {
			d.Log.Info("admin request", zap.String("method", r.http.Method), zap.String("path", r.http.URL.EscapedPath()),
				zap.String("client", r.http.RemoteAddr), zap.String("role", r.role), zap.Int("status", answer.status))
		}
	}
	answer.write(w)
}
