package balance

import (
	"cmp"
	"math"
	"slices"
)

const (
	// scoreThreshold is how far a node's score may be from the average before load moves.
	scoreThreshold = 0.1
	// inertia is the weight of a node's old score against its latest usage.
	inertia = 0.9
	// patience is how many rounds in a row a node must be out of line before load moves.
	patience = 3
	// restRounds is how long a bundle stays where it was moved.
	restRounds = 300
	// maxSheds bounds the moves of one round.
	maxSheds = 16
	// minTraffic is the work below which a node's usage is not put down to its bundles.
	minTraffic = 100
	// maxShareOfGap bounds a move by the gap between its two nodes. At two thirds the gap left over,
	// even if it is reversed, is too small for the bundle to move back.
	maxShareOfGap = 2.0 / 3
)

// bundleID names a bundle, and after a split its lower half.
type bundleID struct {
	namespace string
	lower     uint32
}

// nodeSample is one node's load in one round.
type nodeSample struct {
	name    string
	usage   float64
	bundles []bundleLoad // those that it owns and that have load
}

// shedding is a decision to move a bundle, with the figures that led to it.
type shedding struct {
	bundle             bundleID
	from, to           string
	fromScore, toScore float64
	average            float64
	cost               float64 // the part of fromScore that is put down to the bundle
}

// placement is where a bundle was last seen, and its part of that node's score.
type placement struct {
	node string
	cost float64
}

// shedder scores nodes and decides which bundles to move. It has no clock and does no I/O: time is
// the count of calls to observe.
type shedder struct {
	threshold float64

	round     int
	nodes     []nodeSample
	scores    map[string]float64
	outOfLine map[string]int // rounds in a row
	placed    map[bundleID]placement
	restUntil map[bundleID]int
}

// observe starts a round, with a sample from each node that may own bundles. Owner tells where a
// bundle is now. A bundle that has changed hands, for whatever reason, takes its cost along at once:
// otherwise the scores would lag for many rounds, and the same load would be shed again.
func (s *shedder) observe(nodes []nodeSample, owner func(bundleID) string) {
	s.round++
	if s.restUntil == nil {
		s.restUntil = map[bundleID]int{}
	}
	for id, until := range s.restUntil {
		if until <= s.round {
			delete(s.restUntil, id)
		}
	}
	for _, n := range s.nodes {
		for _, b := range n.bundles {
			if was, ok := s.placed[b.id()]; ok && was.node == n.name && owner(b.id()) != n.name {
				s.shift(n.name, -was.cost)
				s.shift(owner(b.id()), was.cost)
				s.restUntil[b.id()] = s.round + restRounds
			}
		}
	}

	scores := make(map[string]float64, len(nodes))
	s.placed = map[bundleID]placement{}
	for _, n := range nodes {
		scores[n.name] = n.usage
		if old, ok := s.scores[n.name]; ok {
			scores[n.name] = inertia*old + (1-inertia)*n.usage
		}
		for id, cost := range n.costs(scores[n.name]) {
			if owner(id) == n.name {
				s.placed[id] = placement{n.name, cost}
			}
		}
	}
	s.nodes, s.scores = nodes, scores

	// Usage must agree with the score, so that a burst that has passed moves nothing.
	score, usage := s.averages()
	outOfLine := map[string]int{}
	for _, n := range nodes {
		byScore, byUsage := scores[n.name]-score, n.usage-usage
		if math.Abs(byScore) > s.threshold && byUsage*math.Copysign(1, byScore) > s.threshold/2 {
			outOfLine[n.name] = s.outOfLine[n.name] + 1
		}
	}
	s.outOfLine = outOfLine
}

// shift adds to a node's score, and makes it wait for samples that show the change.
func (s *shedder) shift(node string, cost float64) {
	if score, ok := s.scores[node]; ok {
		s.scores[node] = max(0, score+cost)
		delete(s.outOfLine, node)
	}
}

func (s *shedder) averages() (score, usage float64) {
	for _, n := range s.nodes {
		score += s.scores[n.name] / float64(len(s.nodes))
		usage += n.usage / float64(len(s.nodes))
	}
	return score, usage
}

// costs divides a score among the node's bundles, by their traffic.
func (n nodeSample) costs(score float64) map[bundleID]float64 {
	traffic := 0.0
	for _, b := range n.bundles {
		traffic += b.work()
	}
	costs := map[bundleID]float64{}
	for _, b := range n.bundles {
		if traffic >= minTraffic {
			costs[b.id()] = score * b.work() / traffic
		}
	}
	return costs
}

// decide plans the moves that bring nodes that are too far above the average, or too far below it,
// to within half the threshold. A bundle rests from now on even if its move fails, but counts in the
// scores only once observe sees the move done.
func (s *shedder) decide() []shedding {
	average, _ := s.averages()
	scores := make(map[string]float64, len(s.nodes))
	for _, n := range s.nodes {
		scores[n.name] = s.scores[n.name]
	}
	needsMove := func(node string, sign float64) bool {
		return s.outOfLine[node] >= patience && sign*(s.scores[node]-average) > 0 &&
			sign*(scores[node]-average) > s.threshold/2
	}

	var plan []shedding
	nodes := slices.Clone(s.nodes)
	for found := len(nodes) > 1; found && len(plan) < maxSheds; {
		slices.SortStableFunc(nodes, func(a, b nodeSample) int { return cmp.Compare(scores[b.name], scores[a.name]) })
		to := nodes[len(nodes)-1].name
		found = false
		for _, from := range nodes {
			if scores[from.name] <= average || !needsMove(from.name, +1) && !needsMove(to, -1) {
				continue
			}
			move := shedding{from: from.name, to: to, fromScore: scores[from.name], toScore: scores[to], average: average}
			if found = s.chooseBundle(&move, from.bundles); found {
				scores[move.from] -= move.cost
				scores[move.to] += move.cost
				s.restUntil[move.bundle] = s.round + restRounds
				plan = append(plan, move)
				break
			}
		}
	}
	return plan
}

// chooseBundle completes move with the bundle that best brings one of its nodes to the average.
func (s *shedder) chooseBundle(move *shedding, bundles []bundleLoad) bool {
	ideal := min(move.fromScore-move.average, move.average-move.toScore)
	// A move that changes next to nothing is not worth its clients' reconnection.
	least, most := s.threshold/50, (move.fromScore-move.toScore)*maxShareOfGap
	miss := math.Inf(1)
	for _, b := range bundles {
		id := b.id()
		p := s.placed[id]
		_, resting := s.restUntil[id]
		if resting || p.node != move.from || p.cost < least || p.cost > most || math.Abs(p.cost-ideal) >= miss {
			continue
		}
		move.bundle, move.cost, miss = id, p.cost, math.Abs(p.cost-ideal)
	}
	return move.cost > 0
}
