package balance

import (
	"context"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/metadata"
)

const (
	// commitTimeout bounds the wait for metadata to take one of this package's commands.
	commitTimeout = 10 * time.Second
	// failOverTimeout is short because the decision is void once another node is the leader.
	failOverTimeout = 2 * time.Second
)

// Ownership says who serves a topic.
type Ownership struct {
	Node  metadata.Node
	Epoch uint64
	Local bool // the owner is this node
}

// Owner returns the owner of a topic, which need not exist, and assigns one if there is none. It
// waits while the owner may be down or the bundle is moving. For a namespace that doesn't exist
// the error is a [metadata.Rejection].
func (b *Balancer) Owner(ctx context.Context, topic string) (Ownership, error) {
	o, obstacle, err := b.locate(topic)
	if obstacle == "" && err == nil {
		return o, nil
	}
	synced := false
	err = b.waitUntil(ctx, func() (string, error) {
		for {
			o, obstacle, err = b.locate(topic)
			switch {
			case metadata.Rejected(err, metadata.NotFound) && !synced:
				synced = true // the namespace may have just been made through another node
				err = b.group.Sync(ctx)
			case obstacle == unassigned:
				if obstacle, err = b.assign(ctx, topic); obstacle != "" {
					return obstacle, nil
				}
			default:
				return obstacle, err
			}
			if err != nil {
				return "", err
			}
		}
	})
	return o, err
}

const unassigned = "the topic has no owner yet"

// locate returns a topic's owner, or what to wait for. It reads metadata while holding mu. A move commits before it
// removes its hold, so locate sees either the hold or the new owner, and never names the old one.
func (b *Balancer) locate(topic string) (o Ownership, obstacle string, err error) {
	b.mu.RLock()
	defer b.mu.RUnlock()
	switch {
	case b.view.isolated && b.view.othersMayServe():
		return o, "", ErrIsolated
	case b.stale:
		return o, "this node is not in touch with a majority of the cluster", nil
	}
	bundle, ok := b.state.BundleOf(topic)
	switch {
	case !ok:
		return o, "", refuse(metadata.NotFound, "namespace %q does not exist", metadata.NamespaceOf(topic))
	case len(b.holds) > 0 && b.held(metadata.NamespaceOf(topic), bundle):
		return o, "the topic is changing owner", nil
	case bundle.Owner == "":
		return o, unassigned, nil
	}
	node, local := b.state.Node(bundle.Owner), bundle.Owner == b.config.Self
	switch {
	case local && b.stopping:
		return o, "the topic's owner is shutting down", nil
	case node == nil || !b.serves(node) && !b.view.leaderStillHears(node.Name, b.report.Leader):
		return o, "the topic's owner, " + bundle.Owner + ", does not answer", nil
	}
	return Ownership{Node: *node, Epoch: bundle.Epoch, Local: local}, "", nil
}

// serves reports whether clients may be sent to a node. The caller holds mu.
func (b *Balancer) serves(node *metadata.Node) bool {
	if node.Name == b.config.Self {
		return !b.stale
	}
	return b.view.serves(node.Name, node.Boot, b.report.Leader)
}

// assign gives a topic's bundle its first owner, or returns why it can't yet.
func (b *Balancer) assign(ctx context.Context, topic string) (obstacle string, err error) {
	namespace := metadata.NamespaceOf(topic)
	b.mu.Lock()
	bundle, ok := b.state.BundleOf(topic)
	if !ok || bundle.Owner != "" || b.held(namespace, bundle) {
		b.mu.Unlock()
		return "", nil
	}
	to := b.planner("").place(0)
	if to == "" {
		b.mu.Unlock()
		return "no node can take the topic", nil
	}
	h := &hold{namespace, bundle, to}
	b.holds[h] = struct{}{}
	b.mu.Unlock()
	defer b.removeHold(h)
	if err := b.commit(ctx, metadata.Assignment{Namespace: namespace, Bundle: bundle, To: to}); err != nil {
		return "", fmt.Errorf("assign an owner to the topic: %w", err)
	}
	b.announce(ctx, to)
	return "", nil
}

func (b *Balancer) commit(ctx context.Context, assignments ...metadata.Assignment) error {
	return b.group.Propose(ctx, metadata.AssignBundles{Assignments: assignments})
}

// tookEffect reports whether a committed assignment changed the bundle's owner as it asked.
func (b *Balancer) tookEffect(a metadata.Assignment) bool {
	namespace := b.state.Namespace(a.Namespace)
	if namespace == nil {
		return false
	}
	now := namespace.BundleAt(a.Bundle.Lower)
	return now.Owner == a.To && now.Epoch != a.Bundle.Epoch
}

// planFailOver finds other nodes for the bundles of those that have failed.
func (b *Balancer) planFailOver() (plan []metadata.Assignment) {
	b.mu.RLock()
	defer b.mu.RUnlock()
	planner := b.planner("")
	for _, node := range b.state.Nodes() {
		if !b.stale && b.view.failed(node.Name) {
			plan = append(plan, planner.placeAll(b.owned(node.Name), b.view.links[node.Name].report)...)
		}
	}
	return plan
}

// failOver has the leader reassign the bundles of failed nodes, in one command.
func (b *Balancer) failOver() {
	ctx, cancel := b.withTimeout(b.ctx, failOverTimeout)
	defer cancel()
	// To a leader that is itself cut off, all other nodes seem to have failed. A successful sync rules that out.
	if len(b.planFailOver()) == 0 || b.group.Sync(ctx) != nil || !b.group.IsLeader() {
		return
	}
	plan := b.planFailOver()
	if err := b.commit(ctx, plan...); err != nil {
		b.config.Log.Warn("could not reassign the bundles of a failed node", zap.Error(err))
		return
	}
	var events []Event
	for _, a := range plan {
		if b.tookEffect(a) {
			events = append(events, moveEvent(a, "its owner failed"))
		}
	}
	b.record(events...)
}

// owned lists a node's bundles, as assignments that lack a destination.
func (b *Balancer) owned(node string) (bundles []metadata.Assignment) {
	for _, namespace := range b.state.Namespaces() {
		for _, bundle := range namespace.Bundles {
			if bundle.Owner == node {
				bundles = append(bundles, metadata.Assignment{Namespace: namespace.Name, Bundle: bundle})
			}
		}
	}
	return bundles
}
