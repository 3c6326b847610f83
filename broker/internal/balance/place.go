package balance

import (
	"cmp"
	"slices"

	"github.com/weir/weir/metadata"
)

// candidate is a node that may be given bundles.
type candidate struct {
	name    string
	score   float64
	bundles int
}

// planner chooses destinations. Each choice affects the next, so that bundles don't all go to the same node.
type planner struct {
	candidates []candidate
}

// planner returns a planner over the eligible nodes other than except. The caller holds mu.
func (b *Balancer) planner(except string) *planner {
	counts := map[string]int{}
	for _, namespace := range b.state.Namespaces() {
		for _, bundle := range namespace.Bundles {
			counts[bundle.Owner]++
		}
	}
	for h := range b.holds {
		counts[h.to]++
	}
	p := &planner{}
	for _, node := range b.eligibleNodes() {
		if node.Name != except {
			p.candidates = append(p.candidates, candidate{node.Name, b.score(node.Name), counts[node.Name]})
		}
	}
	// Ties go to this node first, so that nodes that assign at the same moment choose differently.
	if i := slices.IndexFunc(p.candidates, func(c candidate) bool { return c.name >= b.config.Self }); i > 0 {
		p.candidates = slices.Concat(p.candidates[i:], p.candidates[:i])
	}
	return p
}

// eligibleNodes lists the nodes that may be given bundles. The caller holds mu.
func (b *Balancer) eligibleNodes() []*metadata.Node {
	return slices.DeleteFunc(b.state.Nodes(), func(node *metadata.Node) bool {
		return node.State != metadata.Active || !b.serves(node)
	})
}

// place returns the node for a bundle that adds cost to its owner's score, or "" if there is none. A bundle with
// noticeable load goes to the node with the lowest score. Other bundles may get their load later, so they go to the
// node with the fewest bundles. Nodes that are far above the average get none.
func (p *planner) place(cost float64) string {
	average := 0.0
	for _, c := range p.candidates {
		average += c.score / float64(len(p.candidates))
	}
	var best *candidate
	for i := range p.candidates {
		switch c := &p.candidates[i]; {
		case c.score > average+scoreThreshold:
		case best == nil,
			cost >= scoreThreshold/10 && c.score < best.score,
			cost < scoreThreshold/10 && c.bundles < best.bundles:
			best = c
		}
	}
	if best == nil {
		return ""
	}
	best.score += cost
	best.bundles++
	return best.name
}

// placeAll gives each of a node's bundles a destination, starting with the heaviest in the node's last report.
func (p *planner) placeAll(bundles []metadata.Assignment, last report) []metadata.Assignment {
	if len(p.candidates) == 0 {
		return nil
	}
	costs := last.sample("").costs(last.Usage.highest())
	cost := func(a metadata.Assignment) float64 { return costs[bundleID{a.Namespace, a.Bundle.Lower}] }
	slices.SortStableFunc(bundles, func(a, b metadata.Assignment) int { return cmp.Compare(cost(b), cost(a)) })
	for i := range bundles {
		bundles[i].To = p.place(cost(bundles[i]))
	}
	return bundles
}
