package broker

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/auth"
	"github.com/weir/weir/broker/internal/balance"
	"github.com/weir/weir/broker/internal/budget"
	"github.com/weir/weir/broker/internal/gate"
	"github.com/weir/weir/broker/internal/hooks"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/broker/internal/nats"
	"github.com/weir/weir/broker/internal/outbox"
	"github.com/weir/weir/broker/internal/peer"
	"github.com/weir/weir/broker/internal/pulsar"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/metadata"
)

const (
	// drainTimeout is under the ten seconds that Docker allows between SIGTERM and SIGKILL.
	drainTimeout = 8 * time.Second
	readyPoll    = 5 * time.Millisecond
)

// Node is a running broker.
type Node struct {
	config Config
	log    *zap.Logger
	ports  ports

	guard                   *auth.Guard
	messagingGate, httpGate *gate.Gate

	memory   *budget.Plan
	store    *store.Store
	peers    *peer.Transport
	group    *metadata.Group
	ledgers  *ledger.Manager
	balancer *balance.Balancer
	topics   *topic.Service
	outboxes *outbox.Pool
	pulsar   *pulsar.Server
	nats     *nats.Door

	// closers stop the parts, and are run last to first.
	closers  []func() error
	stopOnce sync.Once
	closeErr error

	// life ends when the node fails or is closed, with the failure or errClosed as its cause.
	life context.Context
	end  context.CancelCauseFunc
}

var errClosed = errors.New("the node is closed")

// Start opens the data directory and returns once the node listens. Clients may connect at
// once: their requests wait until the node has joined its cluster. The context bounds only the
// start. The caller must Close the node.
func Start(ctx context.Context, config Config) (*Node, error) {
	config = config.withDefaults()
	if err := config.validate(); err != nil {
		return nil, err
	}
	n := &Node{config: config, log: config.Logger, memory: budget.Divide(config.MemoryLimit)}
	n.life, n.end = context.WithCancelCause(context.Background())
	h := hooks.From(ctx)
	// The store comes before the ports, so that a second process is told about the directory.
	for _, step := range []func(hooks.Hooks) error{n.checkPorts, n.loadKeys, n.openStore, n.listen, n.joinCluster, n.serveTopics, n.openDoors} {
		err := ctx.Err()
		if err == nil {
			err = step(h)
		}
		if err != nil {
			n.stop(false)
			return nil, err
		}
	}
	if h.Started != nil {
		h.Started(&hooks.Parts{
			Memory: n.memory, Store: n.store, Group: n.group, Ledgers: n.ledgers, Balancer: n.balancer, Topics: n.topics,
			Kill: func() { n.stop(false) },
		})
	}
	go func() {
		<-n.life.Done()
		n.stop(false) // a node whose disk or Raft log has failed must not go on answering
	}()
	return n, nil
}

func (n *Node) onClose(closer func()) {
	n.closers = append(n.closers, func() error { closer(); return nil })
}

func (n *Node) checkPorts(hooks.Hooks) error {
	for _, spec := range n.ports.specs(n.config) {
		if _, err := spec.resolve(); err != nil {
			return err
		}
	}
	return nil
}

func (n *Node) openStore(h hooks.Hooks) (err error) {
	n.store, err = store.Open(hooks.Apply(h.Store, store.Config{
		FS:              n.disk(),
		Dir:             n.config.DataDir,
		JournalDir:      n.config.JournalDir,
		WriteCacheBytes: n.memory.WriteCache,
		Log:             n.log.Named("store"),
		OnFailure:       n.end,
	}))
	if err == nil {
		n.closers = append(n.closers, n.store.Close)
	}
	return err
}

func (n *Node) listen(hooks.Hooks) error {
	for _, spec := range n.ports.specs(n.config) {
		if err := spec.listen(); err != nil {
			return err
		}
		n.onClose(func() { _ = spec.port.Close() }) // as a rule its server has closed it already
	}
	return nil
}

func (n *Node) joinCluster(hooks.Hooks) (err error) {
	n.peers, err = peer.New(peer.Config{
		Listener: n.ports.peer.Listener,
		Node:     n.config.NodeID,
		Peers:    n.config.Peers,
		Secret:   n.config.peerSecret(),
		Log:      n.log.Named("peer"),
	})
	if err != nil {
		return err
	}
	n.closers = append(n.closers, n.peers.Close)
	store.Serve(n.peers, n.store)
	n.group, err = metadata.OpenGroup(metadata.GroupConfig{
		Dir: n.config.MetadataDir,
		Self: metadata.Node{
			Name:       n.config.NodeID,
			Store:      n.store.Identity(),
			PeerAddr:   n.ports.peer.advertised,
			PulsarAddr: n.ports.pulsar.advertised,
			NATSAddr:   n.ports.nats.advertised,
			HTTPAddr:   n.ports.http.advertised,
			TLS:        n.config.usesTLS(),
		},
		Peers:           n.config.Peers,
		MaxTopics:       n.config.MaxTopics,
		Transport:       n.peers.Metadata(),
		ClusterID:       n.store.ClusterID(),
		RecordClusterID: n.store.SetClusterID,
		LastLedger:      n.store.LastLedger(),
		Log:             n.log.Named("metadata"),
		OnFailure:       n.end,
	})
	if err == nil {
		n.closers = append(n.closers, n.group.Close)
	}
	return err
}

// host lets the balancer be made before the topic service, which needs it in turn.
type host struct{ *topic.Service }

func (n *Node) serveTopics(h hooks.Hooks) error {
	topicHost := &host{}
	n.balancer = balance.New(hooks.Apply(h.Balance, balance.Config{
		Self:            n.config.NodeID,
		Group:           n.group,
		Peers:           n.peers,
		Host:            topicHost,
		Log:             n.log.Named("balance"),
		StoreHealth:     n.storeHealth,
		Memory:          n.memoryUse,
		NetworkCapacity: float64(n.config.NetworkCapacity),
		Replication:     n.config.Replication,
		Limits:          balance.Limits{Topics: n.config.BundleMaxTopics},
		// An offline tool doesn't know the cluster's limits, and no split can be undone.
		Tuning: balance.Tuning{NoSplitting: n.config.offline},
	}))
	n.ledgers = ledger.NewManager(hooks.Apply(h.Ledger, ledger.Config{
		Local:           n.store,
		Stores:          store.NewRemote(n.peers),
		Metadata:        ledger.OverGroup(n.group),
		Peers:           func(node string) ledger.PeerHealth { return ledger.PeerHealth(n.balancer.Peer(node)) },
		Memory:          n.memory,
		Replication:     n.config.Replication,
		QuarantineRatio: n.config.QuarantineRatio,
		Log:             n.log.Named("ledger"),
	}))
	n.topics = topic.NewService(hooks.Apply(h.Topic, topic.Config{
		Self:    n.config.NodeID,
		Group:   n.group,
		Ledgers: n.ledgers,
		Owner:   n.balancer.Owner,
		Memory:  n.memory,
		LowDisk: n.anyLowDisk,
		Log:     n.log.Named("topic"),
	}))
	topicHost.Service = n.topics
	n.balancer.Start()
	n.topics.Start()
	n.onClose(n.ledgers.Close)
	n.onClose(n.balancer.Close)
	n.onClose(n.topics.Close)
	return nil
}

func (n *Node) openDoors(hooks.Hooks) error {
	if n.config.offline {
		return nil
	}
	n.outboxes = outbox.NewPool(n.memory, n.log)
	n.guard.Follow(n.life, n.group)
	n.onClose(n.startPulsar(n.messagingGate.Guard(n.ports.pulsar)))
	n.onClose(n.startNATS(n.messagingGate.Guard(n.ports.nats)))
	n.onClose(n.startHTTP(n.httpGate.Guard(n.ports.http))) // last, since it reports on the others
	return nil
}

// PulsarURL returns the service URL for Pulsar clients.
func (n *Node) PulsarURL() string { return n.url("pulsar", "pulsar+ssl", n.ports.pulsar) }

// NATSURL returns the URL for NATS clients.
func (n *Node) NATSURL() string { return n.url("nats", "tls", n.ports.nats) }

// HTTPURL returns the URL of the admin API, the health checks and the metrics.
func (n *Node) HTTPURL() string { return n.url("http", "https", n.ports.http) }

// PeerAddr returns the host:port under which other nodes list this one in their Peers.
func (n *Node) PeerAddr() string { return n.ports.peer.advertised }

// WaitReady returns once the node has caught up with its cluster and takes writes. If ctx ends
// first, the error says what the node was waiting for.
func (n *Node) WaitReady(ctx context.Context) error {
	for {
		reasons := n.ready()
		if reasons == nil {
			return nil
		}
		select {
		case <-time.After(readyPoll):
		case <-n.life.Done():
			return context.Cause(n.life)
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", ctx.Err(), reasons)
		}
	}
}

// Done is closed when the node stops serving: after a failure, or at the end of Close.
func (n *Node) Done() <-chan struct{} { return n.life.Done() }

// Err returns the failure that stopped the node, or nil.
func (n *Node) Err() error {
	if cause := context.Cause(n.life); !errors.Is(cause, errClosed) {
		return cause
	}
	return nil
}

// Close hands the node's topics and Raft leadership to other nodes, or seals their ledgers if
// there are none, and stops the node. It gives the drain up after 8 seconds; nothing that was
// acknowledged depends on it. Close may be called more than once.
func (n *Node) Close() error {
	n.stop(true)
	return n.closeErr
}

func (n *Node) stop(drain bool) {
	n.stopOnce.Do(func() {
		if drain {
			ctx, cancel := context.WithTimeout(n.life, drainTimeout)
			if err := n.balancer.Shutdown(ctx); err != nil {
				n.log.Warn("stopping without a full drain; the next owners will recover the topics", zap.Error(err))
			}
			cancel()
		}
		for _, closer := range slices.Backward(n.closers) {
			n.closeErr = errors.Join(n.closeErr, closer())
		}
		n.end(errClosed)
	})
}
