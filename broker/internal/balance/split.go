package balance

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/metadata"
)

// splitTimeout keeps rounds going while metadata is slow. A split that times out is tried again.
const splitTimeout = time.Second

// point is a topic's hash, and its part of the load that a cut should even.
type point struct {
	hash   uint32
	weight float64
}

// countedTopics returns a point of the same weight for each topic of a bundle, loaded or not.
func (b *Balancer) countedTopics(namespace string, bundle metadata.Bundle) (points []point) {
	for _, topic := range b.state.TopicsIn(namespace, bundle) {
		points = append(points, point{metadata.Hash(topic.Name), 1})
	}
	return points
}

// evenCut returns the hash that divides the weight most evenly. Some weight must fall on each side, so a bundle
// whose load all comes from one topic is not cut.
func evenCut(points []point) (at uint32, ok bool) {
	points = slices.DeleteFunc(points, func(p point) bool { return p.weight <= 0 })
	slices.SortFunc(points, func(a, b point) int { return cmp.Compare(a.hash, b.hash) })
	total, below, best := 0.0, 0.0, math.Inf(1)
	for _, p := range points {
		total += p.weight
	}
	for i := 1; i < len(points); i++ {
		below += points[i-1].weight
		low, high := points[i-1].hash, points[i].hash
		if miss := math.Abs(total/2 - below); low < high && miss < best {
			at, ok, best = high-(high-low)/2, true, miss
		}
	}
	return at, ok && at != math.MaxUint32
}

// cut is a decision to split a bundle.
type cut struct {
	namespace string
	bundle    metadata.Bundle
	at        uint32
	excess    float64 // load over its limit
	reason    string
}

// cutByLoad returns the cut that halves the measure furthest over its limit. It skips measures that no cut divides.
func (l Limits) cutByLoad(b *busyBundle) (best cut, ok bool) {
	for _, measure := range []struct {
		unit  string
		limit float64
		of    func(Load) float64
	}{
		{"producers and consumers", float64(l.Sessions), func(l Load) float64 { return float64(l.Sessions) }},
		{"messages a second", l.MessageRate, func(l Load) float64 { return l.MessageRate }},
		{"bytes a second", l.ByteRate, func(l Load) float64 { return l.ByteRate }},
	} {
		load := measure.of(b.total)
		if load/measure.limit <= max(1, best.excess) {
			continue
		}
		points := make([]point, len(b.topics))
		for i, topic := range b.topics {
			points[i] = point{topic.hash, measure.of(topic.Load)}
		}
		if at, found := evenCut(points); found {
			reason := overLimit(load, measure.unit, measure.limit)
			best, ok = cut{b.namespace, b.bundle, at, load / measure.limit, reason}, true
		}
	}
	return best, ok
}

func overLimit(load float64, unit string, limit float64) string {
	return fmt.Sprintf("%.0f %s, over the limit of %.0f", load, unit, limit)
}

// cutsByTopics halves every bundle that holds too many topics, owned or not. Counting takes a pass
// over all bundles, so it waits until enough have been created to take the fullest bundle over the limit.
func (b *Balancer) cutsByTopics() (cuts []cut) {
	limit, revision := b.config.Limits.Topics, b.state.Revisions().Catalog
	if revision < b.recountAt || b.state.TopicCount() <= limit {
		return nil
	}
	splittable := slices.DeleteFunc(b.state.Namespaces(), func(n *metadata.Namespace) bool {
		return len(n.Bundles) >= metadata.MaxBundles
	})
	if len(splittable) == 0 {
		return nil
	}
	fullest := 0
	for _, namespace := range splittable {
		for _, bundle := range namespace.Bundles {
			topics := b.state.TopicCountIn(namespace.Name, bundle)
			fullest = max(fullest, topics)
			if topics <= limit {
				continue
			}
			if at, ok := evenCut(b.countedTopics(namespace.Name, bundle)); ok {
				count, limit := float64(topics), float64(limit)
				cuts = append(cuts, cut{namespace.Name, bundle, at, count / limit, overLimit(count, "topics", limit)})
			}
		}
	}
	b.recountAt = revision + uint64(max(0, limit+1-fullest))
	return cuts
}

// splitOverloaded splits every bundle that is over a limit, the worst first where a namespace is
// about to run out of bundles.
func (b *Balancer) splitOverloaded(bundles map[bundleID]*busyBundle) {
	var cuts []cut
	if b.group.IsLeader() {
		cuts = b.cutsByTopics()
	}
	for _, bundle := range bundles {
		if c, ok := b.config.Limits.cutByLoad(bundle); ok {
			cuts = append(cuts, c)
		}
	}
	if len(cuts) == 0 {
		return
	}
	slices.SortFunc(cuts, func(a, b cut) int { return cmp.Compare(b.excess, a.excess) })
	planned, chosen := map[string]int{}, map[bundleID]bool{}
	cuts = slices.DeleteFunc(cuts, func(c cut) bool {
		id, namespace := bundleID{c.namespace, c.bundle.Lower}, b.state.Namespace(c.namespace)
		if chosen[id] || namespace == nil || len(namespace.Bundles)+planned[c.namespace] >= metadata.MaxBundles {
			return true
		}
		chosen[id] = true
		planned[c.namespace]++
		return false
	})
	ctx, cancel := context.WithTimeout(b.ctx, splitTimeout)
	defer cancel()
	if err := inParallel(cuts, func(c cut) error { return b.split(ctx, c) }); err != nil && b.ctx.Err() == nil {
		b.config.Log.Warn("could not split a bundle; trying again", zap.Error(err))
	}
}

func (b *Balancer) split(ctx context.Context, c cut) error {
	if err := b.group.Propose(ctx, metadata.SplitBundle{Namespace: c.namespace, At: c.at}); err != nil {
		return err
	}
	b.record(Event{Time: time.Now(), Kind: "split", Namespace: c.namespace, Bundle: c.bundle.String(),
		At: fmt.Sprintf("0x%08x", c.at), From: c.bundle.Owner, Reason: c.reason})
	return nil
}

// Split cuts the bundle that starts at lower, so that a new one starts at the hash at. If at is
// zero it cuts where that evens the topics, or in the middle if there are fewer than two.
// No client notices.
func (b *Balancer) Split(ctx context.Context, namespace string, lower, at uint32) error {
	bundle, err := b.findBundle(ctx, namespace, lower)
	if err != nil {
		return err
	}
	if at == 0 {
		var ok bool
		if at, ok = evenCut(b.countedTopics(namespace, bundle)); !ok {
			at = bundle.Lower + (bundle.Upper-bundle.Lower)/2
		}
	}
	if at <= bundle.Lower || at >= bundle.Upper {
		return refuse(metadata.Invalid, "0x%08x is not inside bundle %s", at, bundle)
	}
	return b.split(ctx, cut{namespace: namespace, bundle: bundle, at: at, reason: "split by hand"})
}
