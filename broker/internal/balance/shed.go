package balance

import (
	"cmp"
	"math"
	"slices"
)

const (
	// scoreThreshold is how far a node's score may be from the average before load moves.
	scoreThreshold = 0.1
	// oldScoreWeight is the weight of a node's old score against its latest usage.
	oldScoreWeight = 0.9
	// triggerRounds is how many rounds in a row a node must be beyond the threshold before load moves.
	triggerRounds = 3
	// cooldownRounds is how long a bundle stays where it was moved.
	cooldownRounds = 300
	// maxSheds bounds the moves of one round.
	maxSheds = 16
	// minTraffic is the traffic below which a node's usage is not attributed to its bundles.
	minTraffic = 100
	// maxShareOfGap limits a bundle's cost to a share of the gap between the scores of the two nodes. With two
	// thirds, the remaining gap is too small for the bundle to move back, even if the move reverses the gap.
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
	cost               float64 // the part of fromScore that is attributed to the bundle
}

// placement is where a bundle was last seen, and its part of that node's score.
type placement struct {
	node string
	cost float64
}

// shedder scores nodes and decides which bundles to move. It has no clock and does no I/O: time is
// the count of calls to observe.
type shedder struct {
	round         int
	nodes         []nodeSample
	scores        map[string]float64
	unbalanced    map[string]int // rounds in a row
	placed        map[bundleID]placement
	cooldownUntil map[bundleID]int
}

// observe starts a round with a sample from each node that may own bundles. owner returns a bundle's current owner.
// When a bundle has changed owner, for whatever reason, its cost moves to the new owner's score at once. Otherwise
// the scores would lag for many rounds, and the same load would be shed again.
func (s *shedder) observe(nodes []nodeSample, owner func(bundleID) string) {
	s.round++
	if s.cooldownUntil == nil {
		s.cooldownUntil = map[bundleID]int{}
	}
	for id, until := range s.cooldownUntil {
		if until <= s.round {
			delete(s.cooldownUntil, id)
		}
	}
	for _, n := range s.nodes {
		for _, b := range n.bundles {
			if was, ok := s.placed[b.id()]; ok && was.node == n.name && owner(b.id()) != n.name {
				s.shift(n.name, -was.cost)
				s.shift(owner(b.id()), was.cost)
				s.cooldownUntil[b.id()] = s.round + cooldownRounds
			}
		}
	}

	scores := make(map[string]float64, len(nodes))
	s.placed = map[bundleID]placement{}
	for _, n := range nodes {
		scores[n.name] = n.usage
		if old, ok := s.scores[n.name]; ok {
			scores[n.name] = oldScoreWeight*old + (1-oldScoreWeight)*n.usage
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
	unbalanced := map[string]int{}
	for _, n := range nodes {
		byScore, byUsage := scores[n.name]-score, n.usage-usage
		if math.Abs(byScore) > scoreThreshold && byUsage*math.Copysign(1, byScore) > scoreThreshold/2 {
			unbalanced[n.name] = s.unbalanced[n.name] + 1
		}
	}
	s.unbalanced = unbalanced
}

// shift adds cost to a node's score. It restarts the node's count of rounds, so that samples can show the change.
func (s *shedder) shift(node string, cost float64) {
	if score, ok := s.scores[node]; ok {
		s.scores[node] = max(0, score+cost)
		delete(s.unbalanced, node)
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
// to within half the threshold. A bundle's cooldown starts now, even if its move fails, but the scores change only
// once observe sees that the move is done.
func (s *shedder) decide() []shedding {
	average, _ := s.averages()
	scores := make(map[string]float64, len(s.nodes))
	for _, n := range s.nodes {
		scores[n.name] = s.scores[n.name]
	}
	needsMove := func(node string, sign float64) bool {
		return s.unbalanced[node] >= triggerRounds && sign*(s.scores[node]-average) > 0 &&
			sign*(scores[node]-average) > scoreThreshold/2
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
			move := shedding{from: from.name, to: to,
				fromScore: scores[from.name], toScore: scores[to], average: average}
			if found = s.chooseBundle(&move, from.bundles); found {
				scores[move.from] -= move.cost
				scores[move.to] += move.cost
				s.cooldownUntil[move.bundle] = s.round + cooldownRounds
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
	// A move that changes almost nothing is not worth making clients reconnect.
	least, most := scoreThreshold/50, (move.fromScore-move.toScore)*maxShareOfGap
	miss := math.Inf(1)
	for _, b := range bundles {
		id := b.id()
		p := s.placed[id]
		_, cooling := s.cooldownUntil[id]
		if cooling || p.node != move.from || p.cost < least || p.cost > most || math.Abs(p.cost-ideal) >= miss {
			continue
		}
		move.bundle, move.cost, miss = id, p.cost, math.Abs(p.cost-ideal)
	}
	return move.cost > 0
}
