// Package cluster does work on other nodes: it runs a request at a topic's owner, asks several nodes at once, and
// makes peers catch up with metadata. Callers supply the messages, since each has a wire format of its own.
//
// Invariants:
//   - Work that must not be done twice is repeated only if it certainly had no effect.
//   - A forwarded request never goes round in a circle.
//   - A node that is down or slow delays a call to several nodes by no more than the call's timeout.
package cluster

import (
	"context"
	"sync"
	"time"

	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/peer"
	"github.com/weir/weir/metadata"
)

// Cluster is one node's view of the others.
type Cluster struct {
	Self  string
	Group *metadata.Group
	Peers *peer.Transport
	// Alive reports whether another node answers.
	Alive func(node string) bool
	// Lookup returns the name of a topic's owner. It waits while the topic moves.
	Lookup func(context.Context, naming.Topic) (string, error)
}

// Others returns the other nodes that are alive.
func (c *Cluster) Others() (names []string) {
	for _, node := range c.Group.State().Nodes() {
		if node.Name != c.Self && c.Alive(node.Name) {
			names = append(names, node.Name)
		}
	}
	return names
}

// Gather asks the nodes in parallel, and returns the answers of those that didn't fail, in no order.
func Gather[T any](ctx context.Context, nodes []string, ask func(context.Context, string) (T, error)) (answers []T) {
	var mu sync.Mutex
	var calls sync.WaitGroup
	for _, node := range nodes {
		calls.Go(func() {
			if answer, err := ask(ctx, node); err == nil {
				mu.Lock()
				defer mu.Unlock()
				answers = append(answers, answer)
			}
		})
	}
	calls.Wait()
	return answers
}

// Syncer makes other nodes catch up with metadata, so that a client who hears of a change can rely on it at any of
// them. A node that misses the call still gets the change from Raft.
type Syncer struct {
	Timeout time.Duration
	// Send asks one node to catch up, and returns once it has.
	Send func(ctx context.Context, node string) error
}

// Sync reports whether all the nodes caught up in time.
func (s Syncer) Sync(ctx context.Context, nodes ...string) bool {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	send := func(ctx context.Context, node string) (struct{}, error) { return struct{}{}, s.Send(ctx, node) }
	return len(Gather(ctx, nodes, send)) == len(nodes)
}

// NewSyncer answers a peer method with catchUp, and returns the Syncer that calls that method on other nodes.
func NewSyncer(
	peers *peer.Transport, method peer.Method, timeout time.Duration, catchUp func(context.Context) error,
) Syncer {
	peer.Answer(peers, method, func(ctx context.Context, _ string, _ struct{}) (struct{}, error) {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		return struct{}{}, catchUp(ctx)
	})
	send := func(ctx context.Context, node string) error { return peers.Ask(ctx, node, method, struct{}{}, nil) }
	return Syncer{timeout, send}
}

// RaiseVersion raises the cluster's version to the highest that every node understands.
func (c *Cluster) RaiseVersion(ctx context.Context) (from, to int, err error) {
	return c.Group.Upgrade(ctx)
}
