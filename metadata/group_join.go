package metadata

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"
	"go.uber.org/zap"
)

// ErrRemoved is the failure of a node that is no longer a member of its cluster.
var ErrRemoved = errors.New("this node was removed from its cluster, or replaced by another of its name; " +
	"to add it again, move its directories aside and start it blank")

// unreadyLogInterval is how long a node must be unready before it logs why, and how often it repeats that.
const unreadyLogInterval = 10 * time.Second

// joinRequest asks for the next step towards full membership. A node repeats it whenever it has
// no leader or lacks its vote, so the leader need remember nothing.
type joinRequest struct {
	Node     nodeRecord
	Member   bool // it has been registered at some time
	CaughtUp bool
}

type joinReply struct {
	Leader, LeaderAddr string
	Removed            bool
	Obstacle           string
}

// runMember takes the node into its cluster and keeps it there. It returns only when the group must stop.
func (g *Group) runMember() error {
	g.workers.Go(g.runReporter)
	if err := g.enterCluster(); err != nil {
		return err
	}
	g.readLoggedAddresses()
	if err := g.startRaft(); err != nil {
		return err
	}
	g.workers.Go(g.register)
	pause, registered := resendPause, g.registered
	for round := 0; ; round++ {
		if err := g.paceSnapshots(); err != nil {
			return err
		}
		g.spreadVoters()
		if g.Ready() == nil {
			pause = idleInterval
			g.noteObstacle(nil)
		} else if err := g.join(round); errors.Is(err, ErrRemoved) {
			return err
		} else {
			g.noteObstacle(err)
		}
		select {
		case <-time.After(pause):
			pause = min(pause*5/4, idleInterval)
		case <-registered:
			pause, registered = resendPause, nil
		case <-g.ctx.Done():
			return errClosed
		}
	}
}

func (g *Group) register() {
	node := g.config.Self
	err := g.editIdentity(func(self *identity) { self.NextMark = cmp.Or(self.NextMark, node.Boot) })
	if err == nil {
		node.Zone, err = g.registrableZone()
	}
	if self := g.identity.Load(); err == nil {
		node.Mark = self.NextMark
		err = g.Propose(g.ctx, RegisterNode{Node: node, After: self.Mark})
	}
	if lastLedger, _ := g.State().Counters(); err == nil && lastLedger < g.config.LastLedger {
		err = fmt.Errorf("the metadata in %s is older than the store, which knows of ledger %d; "+
			"name the right metadata directory, or restore all of the node's directories from one backup",
			g.config.Dir, g.config.LastLedger)
	}
	if err == nil && !g.identity.Load().Member {
		err = g.waitForSecondFounder()
	}
	if err == nil {
		err = g.editIdentity(func(self *identity) { self.Member, self.Mark, self.NextMark = true, node.Mark, 0 })
	}
	if err == nil {
		_, err = g.describeSelf()
	}
	if err != nil {
		g.stop(fmt.Errorf("register the node: %w", err))
		return
	}
	close(g.registered)
	g.notify()
	g.describeSelfAfterUpgrade()
}

// waitForSecondFounder keeps the first founder that registers from acting as a cluster of one. Such a cluster would
// acknowledge writes that have only one copy.
func (g *Group) waitForSecondFounder() error {
	for {
		changed := g.Changed()
		if len(g.State().Nodes()) >= min(2, len(voters(g.servers()))) {
			return nil
		}
		select {
		case <-changed:
		case <-g.ctx.Done():
			return context.Cause(g.ctx)
		}
	}
}

func (g *Group) noteObstacle(err error) {
	if err == nil {
		g.obstacle.Store(nil)
	} else {
		g.obstacle.Store(&err)
	}
}

// runReporter logs each new leader, and why the node stays unready.
func (g *Group) runReporter() {
	leader, quiet := "", time.Now()
	for sleep(g.ctx, idleInterval) {
		if now := g.Leader(); now != leader && now != "" && len(g.servers()) > 1 {
			leader = now
			g.log.Info("the metadata has a new leader", zap.String("leader", leader))
		}
		if err := g.Ready(); err == nil {
			quiet = time.Now()
		} else if time.Since(quiet) > unreadyLogInterval {
			quiet = time.Now()
			g.log.Warn("the node is not ready", zap.Error(err))
		}
	}
}

// join sends a joinRequest to the leader, or to the other nodes in turn if none is known. It follows one redirect.
func (g *Group) join(round int) error {
	self := g.config.Self
	contacts := g.listed()
	for _, server := range g.servers() {
		contacts = append(contacts, nameOf(server.ID))
	}
	slices.Sort(contacts)
	contacts = slices.DeleteFunc(slices.Compact(contacts), func(name string) bool { return name == self.Name })
	if len(contacts) == 0 {
		return nil
	}
	contact := cmp.Or(g.Leader(), contacts[round%len(contacts)])
	member := g.identity.Load().Member
	message := request{Join: &joinRequest{Node: nodeRecord(self), Member: member, CaughtUp: g.isRegistered()}}
	for range 2 {
		var reply joinReply
		if err := g.ask(g.ctx, contact, message, &reply); err != nil {
			return err
		}
		g.hint(reply.Leader, reply.LeaderAddr)
		switch {
		case reply.Removed:
			return ErrRemoved
		case reply.Obstacle != "":
			return errors.New(reply.Obstacle)
		case reply.Leader == "" || reply.Leader == contact:
			return nil
		case reply.Leader == self.Name && !g.IsLeader():
			return fmt.Errorf("node %s follows another node named %q", contact, self.Name)
		}
		contact = reply.Leader
	}
	return nil
}

// serveJoin answers a joinRequest.
func (g *Group) serveJoin(r joinRequest) joinReply {
	if _, member := findServer(g.servers(), serverID(Node(r.Node))); member {
		g.hint(r.Node.Name, r.Node.PeerAddr) // it may have moved, and be needed to elect a leader
	}
	reply := joinReply{Leader: g.Leader()}
	reply.LeaderAddr = g.address(reply.Leader)
	if !g.IsLeader() || !g.membership.TryLock() {
		return reply
	}
	defer g.membership.Unlock()
	ctx, cancel := context.WithTimeout(g.ctx, callTimeout)
	defer cancel()
	if err := g.advanceJoin(ctx, r); errors.Is(err, ErrRemoved) {
		reply.Removed = true
	} else if err != nil {
		reply.Obstacle = err.Error()
	}
	return reply
}

// advanceJoin takes a node's next step towards membership. A new node is added without a vote. Once it has caught
// up, its former ids are removed and it gets a vote, if there is a seat for it.
func (g *Group) advanceJoin(ctx context.Context, r joinRequest) error {
	id, leader, name := serverID(Node(r.Node)), g.net.Raft(), r.Node.Name
	server, member := findServer(g.servers(), id)
	if !member {
		// The next steps need the current list of members, which a deposed leader lacks. A commit proves
		// leadership.
		if err := g.commitEmpty(ctx); err != nil {
			return err
		}
		if _, member = findServer(g.servers(), id); member {
			return nil
		}
		if r.Member {
			return ErrRemoved
		}
		if err := checkVersion(g.State().Version(), r.Node.MaxVersion); err != nil {
			return err
		}
		if slices.ContainsFunc(g.formerIDs(id), func(old raft.ServerID) bool { return !g.net.Failing(old) }) {
			return fmt.Errorf("a running member is named %q already", name)
		}
		g.hint(name, r.Node.PeerAddr)
		g.log.Info("adding a node", zap.String("node", name), zap.String("address", r.Node.PeerAddr))
		return waitForFuture(ctx, leader.AddNonvoter(id, raft.ServerAddress(id), 0, callTimeout))
	}
	if !r.CaughtUp {
		return nil
	}
	for _, old := range g.formerIDs(id) {
		g.log.Info("a node replaces its former self", zap.String("node", name), zap.String("former", string(old)))
		if err := waitForFuture(ctx, leader.RemoveServer(old, 0, callTimeout)); err != nil {
			return err
		}
	}
	if server.Suffrage == raft.Voter || !g.hasSeat(id) {
		return nil
	}
	if !g.net.Responsive(id, electionTimeout) {
		return errors.New("the leader cannot reach this node")
	}
	g.log.Info("giving a node a vote", zap.String("node", name))
	return waitForFuture(ctx, leader.AddVoter(id, raft.ServerAddress(id), 0, callTimeout))
}

// formerIDs returns the other Raft ids that have the same node name. A wiped node returns under a new id.
func (g *Group) formerIDs(id raft.ServerID) (ids []raft.ServerID) {
	for _, server := range g.servers() {
		if server.ID != id && nameOf(server.ID) == nameOf(id) {
			ids = append(ids, server.ID)
		}
	}
	return ids
}

// isFullMember reports whether the node has nothing more to ask of the leader.
func (g *Group) isFullMember() bool {
	server, member := findServer(g.servers(), g.id)
	return member && len(g.formerIDs(g.id)) == 0 && (server.Suffrage == raft.Voter || !g.hasSeat(g.id))
}
