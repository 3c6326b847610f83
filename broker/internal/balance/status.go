package balance

import (
	"errors"
	"fmt"
	"slices"

	"github.com/weir/weir/metadata"
)

// PeerState is what this node has heard of another's store.
type PeerState struct {
	Alive, LowDisk, InDoubt bool
	Boot                    uint64
}

// Peer returns the state of a node, this one included. A member counts as alive until there is
// evidence against it, and a refused or reset connection is evidence.
func (b *Balancer) Peer(name string) PeerState {
	node := b.state.Node(name)
	if node == nil {
		return PeerState{}
	}
	b.mu.RLock()
	defer b.mu.RUnlock()
	l, r := b.view.links[name], b.reportOf(name)
	state := PeerState{Alive: l == nil || l.err == nil && !b.view.down(name),
		LowDisk: r.LowDisk, InDoubt: r.InDoubt, Boot: r.Boot}
	if state.Boot == 0 {
		state.Boot = node.Boot
	}
	return state
}

// Ready returns why this node should not be given clients yet, or nil. A node that has just started is ready once
// the others have noticed it. That lets the next node in a rolling restart hand its bundles over to it.
func (b *Balancer) Ready() error {
	self := b.state.Node(b.config.Self)
	b.mu.RLock()
	defer b.mu.RUnlock()
	switch {
	case b.stopping:
		return errClosed
	case b.view.isolated:
		return ErrIsolated
	case b.stale:
		return errors.New("this node has not yet caught up with the cluster")
	case self == nil:
		return errors.New("this node has been removed from the cluster")
	case self.State != metadata.Active:
		return fmt.Errorf("this node is %s", self.State)
	}
	for name, l := range b.view.links {
		if !l.hearsUs && !b.view.failed(name) && l.err == nil {
			return fmt.Errorf("this node is not yet in touch with node %q", name)
		}
	}
	return nil
}

// Status is the cluster as one node sees it.
type Status struct {
	Leader  string         `json:"leader"` // empty while Raft has none
	Nodes   []NodeStatus   `json:"nodes"`
	Bundles []BundleStatus `json:"bundles"`
}

// NodeStatus is a member with its health and load. For a node that is down, these are the last known values.
type NodeStatus struct {
	metadata.Node
	Voter bool `json:"voter"`
	Alive bool `json:"alive"`
	// Serving says that the node has caught up and is in touch with the leader.
	Serving bool `json:"serving"`
	StoreHealth
	// ClockSkew is how many seconds the node's clock is ahead of the cluster's time, or 0 if it is within the
	// tolerance.
	ClockSkew int64   `json:"clockSkewSeconds,omitempty"`
	Usage     Usage   `json:"usage"`
	Score     float64 `json:"score"` // the smoothed highest usage
	Bundles   int     `json:"bundles"`
	Topics    int     `json:"topics"`
	Load
}

// BundleStatus is a bundle with its load.
type BundleStatus struct {
	Namespace string `json:"namespace"`
	metadata.Bundle
	Topics int `json:"topics"` // loaded or not
	Load
}

// Status returns all nodes in the order of their names, and all bundles by namespace and range.
func (b *Balancer) Status() Status {
	status, voters := Status{Leader: b.group.Leader()}, b.voters()
	nodes := b.state.Nodes()
	status.Nodes = make([]NodeStatus, len(nodes))
	byName, loads := map[string]*NodeStatus{}, map[bundleID]Load{}
	b.mu.RLock()
	for i, node := range nodes {
		r := b.reportOf(node.Name)
		status.Nodes[i] = NodeStatus{Node: *node, Voter: slices.Contains(voters, node.Name),
			Alive: !b.view.down(node.Name), Serving: b.serves(node), StoreHealth: r.StoreHealth,
			Usage: r.Usage, Score: b.score(node.Name), ClockSkew: int64(b.clockSkew(node.Name).Seconds())}
		byName[node.Name] = &status.Nodes[i]
		for _, bundle := range r.Bundles {
			if n := b.state.Namespace(bundle.Namespace); n != nil && n.BundleAt(bundle.Lower).Owner == node.Name {
				loads[bundle.id()] = bundle.Load
			}
		}
	}
	b.mu.RUnlock()
	for _, namespace := range b.state.Namespaces() {
		for _, bundle := range namespace.Bundles {
			topics := b.state.TopicCountIn(namespace.Name, bundle)
			s := BundleStatus{namespace.Name, bundle, topics, loads[bundleID{namespace.Name, bundle.Lower}]}
			status.Bundles = append(status.Bundles, s)
			if owner := byName[bundle.Owner]; owner != nil {
				owner.Bundles++
				owner.Topics += s.Topics
				owner.add(s.Load)
			}
		}
	}
	return status
}
