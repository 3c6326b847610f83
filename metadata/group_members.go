package metadata

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/raft"
	"go.uber.org/zap"

	"github.com/weir/weir/metadata/internal/raftnet"
)

const maxVoters = 5

// Member is a node's membership of the Raft group.
type Member struct {
	Name  string `json:"name"`
	Store string `json:"store"`
	Voter bool   `json:"voter"`
}

// Members returns the group's members in the order of their names. A wiped node appears twice until its former id
// has been removed.
func (g *Group) Members() []Member { return members(g.servers()) }

func members(servers []raft.Server) (list []Member) {
	for _, server := range servers {
		name := nameOf(server.ID)
		store := strings.TrimPrefix(string(server.ID), name+"/")
		list = append(list, Member{name, store, server.Suffrage == raft.Voter})
	}
	slices.SortStableFunc(list, func(a, b Member) int { return cmp.Compare(a.Name, b.Name) })
	return list
}

func (g *Group) servers() []raft.Server { return raftnet.Servers(g.net.Raft()) }

func findServer(servers []raft.Server, id raft.ServerID) (raft.Server, bool) {
	if i := slices.IndexFunc(servers, func(s raft.Server) bool { return s.ID == id }); i >= 0 {
		return servers[i], true
	}
	return raft.Server{}, false
}

func voters(servers []raft.Server) (ids []raft.ServerID) {
	for _, server := range servers {
		if server.Suffrage == raft.Voter {
			ids = append(ids, server.ID)
		}
	}
	return ids
}

func (g *Group) describeVoters() string {
	var names []string
	for _, id := range voters(g.servers()) {
		names = append(names, nameOf(id))
	}
	if len(names) < 2 {
		return ""
	}
	return fmt.Sprintf(" (electing one takes %d of %s)", len(names)/2+1, strings.Join(names, ", "))
}

// HandOver passes leadership to another voter, and returns nil once this node does not lead.
// It does nothing on a follower or on the only voter.
func (g *Group) HandOver(ctx context.Context) error {
	if !g.IsLeader() || len(voters(g.servers())) == 1 {
		return nil
	}
	for g.IsLeader() {
		err := errors.New("no other voter is answering")
		if successor := g.pickSuccessor(g.responsiveVoters()); successor != "" {
			err = waitForFuture(ctx, g.net.Raft().LeadershipTransferToServer(successor, raft.ServerAddress(successor)))
		}
		if err != nil && !sleep(ctx, resendPause) {
			return fmt.Errorf("hand over the metadata's leadership: %w", err)
		}
	}
	// The successor may need this node's vote.
	ctx, cancel := context.WithTimeout(ctx, electionTimeout)
	defer cancel()
	for g.Leader() == "" && sleep(ctx, 5*time.Millisecond) {
	}
	return nil
}

// responsiveVoters returns the other voters that answer this leader, the quickest to store entries first.
func (g *Group) responsiveVoters() []raft.ServerID {
	ids := slices.DeleteFunc(voters(g.servers()), func(id raft.ServerID) bool {
		return id == g.id || !g.net.Responsive(id, electionTimeout/2)
	})
	times := map[raft.ServerID]time.Duration{}
	for _, id := range ids {
		took, _ := g.net.AppendTime(id, 0)
		times[id] = took.Truncate(electionTimeout / 5) // small differences are noise
	}
	// Ties are broken at random, so that another voter is tried if one fails to take over.
	rand.Shuffle(len(ids), func(i, j int) { ids[i], ids[j] = ids[j], ids[i] })
	slices.SortStableFunc(ids, func(a, b raft.ServerID) int { return cmp.Compare(times[a], times[b]) })
	return ids
}

// pickSuccessor returns the first of the voters that is active. If none is, it returns the first voter, or "".
func (g *Group) pickSuccessor(ids []raft.ServerID) raft.ServerID {
	for _, id := range ids {
		if node := g.State().Node(nameOf(id)); node != nil && node.State == Active {
			return id
		}
	}
	return cmp.Or(ids...)
}

// Remove takes a node out of the group and out of the state, and does nothing if it is in
// neither. If that node runs, now or later, it fails with [ErrRemoved]. Remove does not move the
// node's ledgers. It returns a *[Rejection] if the rest could not elect a leader.
func (g *Group) Remove(ctx context.Context, node string) error {
	if node == "" {
		return reject(Invalid, "name the node to remove")
	}
	self := node == g.config.Self.Name
	for {
		var rejection *Rejection
		err := errors.New("the cluster's metadata has no leader")
		if leader := g.Leader(); leader != "" {
			err = g.ask(ctx, leader, request{Remove: node}, &rejection)
		}
		switch cause := context.Cause(g.ctx); {
		case rejection != nil:
			return rejection
		case self && (err == nil || errors.Is(cause, ErrRemoved)):
			return nil
		case err == nil:
			return g.Sync(ctx)
		case cause != nil:
			return cause
		case !sleep(ctx, resendPause):
			return fmt.Errorf("remove node %s: %w", node, err)
		}
	}
}

// serveRemove is the leader's part of Remove. After an error the caller asks again. The node is removed from Raft
// before it is removed from the state, because a node that is out of Raft can't register itself again.
func (g *Group) serveRemove(name string) (*Rejection, error) {
	if !g.IsLeader() {
		return nil, errNotLeader
	}
	g.membership.Lock()
	defer g.membership.Unlock()
	ctx, cancel := context.WithTimeout(g.ctx, callTimeout)
	defer cancel()
	if err := g.Sync(ctx); err != nil {
		return nil, err
	}
	if !g.IsLeader() {
		return nil, errNotLeader
	}
	all := voters(g.servers())
	rest := slices.DeleteFunc(slices.Clone(all), func(id raft.ServerID) bool { return nameOf(id) == name })
	if len(rest) == 0 {
		return &Rejection{Conflict, fmt.Sprintf("node %q is the only one that votes", name)}, nil
	}
	if len(rest) < len(all) && !g.majorityAnswers(ctx, rest) {
		if !g.IsLeader() {
			return nil, errNotLeader
		}
		return &Rejection{Conflict, fmt.Sprintf("without node %q no majority of the other %d voters would be running; "+
			"first start or remove those that are down", name, len(rest))}, nil
	}
	if name == g.config.Self.Name {
		return nil, cmp.Or(g.HandOver(ctx), errNotLeader)
	}
	for _, server := range g.servers() {
		if nameOf(server.ID) == name {
			g.log.Info("removing a node", zap.String("node", name))
			if err := waitForFuture(ctx, g.net.Raft().RemoveServer(server.ID, 0, callTimeout)); err != nil {
				return nil, err
			}
		}
	}
	// Once this commit is applied, so is any registration that was accepted before the removal.
	if err := g.commitEmpty(ctx); err != nil {
		return nil, err
	}
	if node := g.State().Node(name); node != nil {
		return nil, g.Propose(ctx, RemoveNode{Name: name, Store: node.Store})
	}
	return nil, nil
}

// majorityAnswers waits briefly for a majority of the voters to send this leader a new answer.
func (g *Group) majorityAnswers(ctx context.Context, ids []raft.ServerID) bool {
	for began := time.Now(); time.Since(began) < callTimeout/2 && sleep(ctx, resendPause); {
		live := slices.DeleteFunc(slices.Clone(ids), func(id raft.ServerID) bool {
			return !g.net.Responsive(id, time.Since(began))
		})
		if len(live) > len(ids)/2 {
			return true
		}
	}
	return false
}

// waitForFuture waits for one of Raft's futures, which have no deadline of their own, until ctx ends.
func waitForFuture(ctx context.Context, future raft.Future) error {
	done := make(chan error, 1)
	go func() { done <- future.Error() }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}
