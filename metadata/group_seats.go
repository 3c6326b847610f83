package metadata

import (
	"context"
	"slices"

	"github.com/hashicorp/raft"
	"go.uber.org/zap"
)

// seating says which nodes may vote. With enough zones, each has fewer than half of the voters.
type seating struct {
	// domains has the failure domain of each node, by its name.
	domains map[string]string
	// perZone is the most voters that one zone may have.
	perZone int
}

// newSeating allows each zone two voters if that fills all five seats. Otherwise it allows one, since losing a zone
// with two of four voters would leave no majority. With fewer than MinZones zones there is no limit.
func newSeating(nodes []*Node) seating {
	s := seating{domains: map[string]string{}, perZone: 1}
	sizes, seats := map[string]int{}, 0
	for _, node := range nodes {
		domain := node.FailureDomain()
		s.domains[node.Name] = domain
		if sizes[domain]++; sizes[domain] <= maxVoters/2 {
			seats++
		}
	}
	switch {
	case len(sizes) < MinZones:
		s.perZone = maxVoters
	case seats >= maxVoters:
		s.perZone = maxVoters / 2
	}
	return s
}

// beside counts the voters in the zone of a server. One that has yet to register has no zone.
func (s seating) beside(id raft.ServerID, voters []raft.ServerID) (n int) {
	domain, known := s.domains[nameOf(id)]
	for _, voter := range voters {
		if known && s.domains[nameOf(voter)] == domain {
			n++
		}
	}
	return n
}

// admits reports whether a server may join the voters.
func (s seating) admits(id raft.ServerID, voters []raft.ServerID) bool {
	return len(voters) < maxVoters && s.beside(id, voters) < s.perZone
}

// foundingServers gives votes to the first founders that may have one.
func foundingServers(founders []nodeRecord) (servers []raft.Server) {
	var nodes []*Node
	for _, founder := range founders {
		nodes = append(nodes, new(Node(founder)))
	}
	seats := newSeating(nodes)
	for _, node := range nodes {
		id := serverID(*node)
		server := raft.Server{ID: id, Address: raft.ServerAddress(id)}
		if !seats.admits(id, voters(servers)) {
			server.Suffrage = raft.Nonvoter
		}
		servers = append(servers, server)
	}
	return servers
}

// hasSeat reports whether a server that has no vote is due one.
func (g *Group) hasSeat(id raft.ServerID) bool {
	return newSeating(g.State().Nodes()).admits(id, voters(g.servers()))
}

// surplusVoter returns a voter other than this node whose zone has too many, or "". One that is silent goes first.
func (g *Group) surplusVoter(all []raft.ServerID) raft.ServerID {
	seats, surplus := newSeating(g.State().Nodes()), raft.ServerID("")
	for _, id := range all {
		crowded := id != g.id && seats.beside(id, all) > seats.perZone
		if crowded && (surplus == "" || !g.net.Responsive(id, electionTimeout)) {
			surplus = id
		}
	}
	return surplus
}

// spreadVoters has the leader take one vote from a zone that has too many. The nodes that are then due a vote ask for
// it themselves. It never leaves fewer than three voters, nor a majority that doesn't answer.
func (g *Group) spreadVoters() {
	if !g.IsLeader() || !g.isRegistered() || !g.membership.TryLock() {
		return
	}
	defer g.membership.Unlock()
	all := voters(g.servers())
	surplus := g.surplusVoter(all)
	if surplus == "" || len(all) <= MinZones {
		return
	}
	ctx, cancel := context.WithTimeout(g.ctx, callTimeout)
	defer cancel()
	if !g.majorityAnswers(ctx, slices.DeleteFunc(all, func(id raft.ServerID) bool { return id == surplus })) {
		return
	}
	log := g.log.With(zap.String("node", nameOf(surplus)))
	log.Info("taking the vote of a node whose zone has too many")
	if err := waitForFuture(ctx, g.net.Raft().DemoteVoter(surplus, 0, callTimeout)); err != nil {
		log.Debug("could not take a vote", zap.Error(err))
	}
}
