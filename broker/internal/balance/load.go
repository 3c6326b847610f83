package balance

import (
	"context"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/metadata"
)

// Load is the load that topics put on their owner. Rates are per second, in and out together.
type Load struct {
	Sessions    int     `json:"sessions"`
	MessageRate float64 `json:"messageRate"`
	ByteRate    float64 `json:"byteRate"`
}

func (l *Load) add(other Load) {
	l.Sessions += other.Sessions
	l.MessageRate += other.MessageRate
	l.ByteRate += other.ByteRate
}

// work is traffic as one number, in which a KiB weighs as much as a message.
func (l Load) work() float64 { return l.MessageRate + l.ByteRate/1024 }

// bundleLoad is the load of the bundle that starts at Lower.
type bundleLoad struct {
	Namespace string `json:"namespace"`
	Lower     uint32 `json:"lower"`
	Load
}

func (b bundleLoad) id() bundleID { return bundleID{b.Namespace, b.Lower} }

func (r report) sample(name string) nodeSample { return nodeSample{name, r.Usage.highest(), r.Bundles} }

// meteredTopic is a topic's last counters, and its smoothed load.
type meteredTopic struct {
	counters TopicLoad
	load     Load
}

// meter turns topics' counters into rates.
type meter map[string]meteredTopic

// measure returns the meter after another interval, and the bytes a second that came in and went out.
// A topic that is new or was reloaded shows no traffic until its second sample.
func (m meter) measure(loads []TopicLoad, interval time.Duration) (next meter, in, out float64) {
	next = make(meter, len(loads))
	seconds := max(interval, time.Millisecond).Seconds()
	for _, now := range loads {
		old, known := m[now.Name]
		was := old.counters
		if !known || now.Messages < was.Messages || now.BytesIn < was.BytesIn || now.BytesOut < was.BytesOut {
			was = now
		}
		topicIn, topicOut := float64(now.BytesIn-was.BytesIn)/seconds, float64(now.BytesOut-was.BytesOut)/seconds
		in, out = in+topicIn, out+topicOut
		next[now.Name] = meteredTopic{now, Load{
			Sessions:    now.Sessions,
			MessageRate: smooth(old.load.MessageRate, float64(now.Messages-was.Messages)/seconds),
			ByteRate:    smooth(old.load.ByteRate, topicIn+topicOut),
		}}
	}
	return next, in, out
}

// smooth averages a rate with its past, and lets it reach zero.
func smooth(old, rate float64) float64 {
	if mean := (old + rate) / 2; mean >= 0.01 {
		return mean
	}
	return 0
}

// busyBundle is one of this node's bundles, with those of its topics that have load.
type busyBundle struct {
	namespace string
	bundle    metadata.Bundle
	total     Load
	topics    []hashedLoad
}

type hashedLoad struct {
	hash uint32
	Load
}

func (b *Balancer) busyBundles(m meter) map[bundleID]*busyBundle {
	bundles := map[bundleID]*busyBundle{}
	for name, topic := range m {
		bundle, _ := b.state.BundleOf(name)
		if bundle.Owner != b.config.Self {
			continue
		}
		id := bundleID{metadata.NamespaceOf(name), bundle.Lower}
		if bundles[id] == nil {
			bundles[id] = &busyBundle{namespace: id.namespace, bundle: bundle}
		}
		bundles[id].total.add(topic.load)
		bundles[id].topics = append(bundles[id].topics, hashedLoad{metadata.Hash(name), topic.load})
	}
	return bundles
}

// runRounds measures this node's load each round, reports it, and acts on it.
func (b *Balancer) runRounds() {
	cpu := b.config.Tuning.CPU
	if cpu == nil {
		cpu = cpuMeter()
	}
	ticker := time.NewTicker(b.config.Tuning.Round)
	defer ticker.Stop()
	var m meter
	for last := time.Now(); ; {
		select {
		case <-ticker.C:
		case <-b.ctx.Done():
			return
		}
		loads, now := b.config.Host.Loads(), time.Now()
		next, in, out := m.measure(loads, now.Sub(last))
		m, last = next, now
		capacity := b.config.NetworkCapacity
		bundles := b.busyBundles(m)
		usage := Usage{CPU: cpu(), NetworkIn: in / capacity, NetworkOut: out / capacity, Memory: b.config.Memory()}
		b.observe(usage, bundles)

		b.evacuateDue.raise()
		if !b.config.Tuning.NoShedding {
			b.shedDue.raise()
		}
		if !b.config.Tuning.NoSplitting && b.group.Leader() != "" {
			b.splitOverloaded(bundles)
		}
	}
}

// observe publishes this node's load and scores all nodes. Every node keeps scores, for placement
// and so that a new leader need not start from nothing.
func (b *Balancer) observe(usage Usage, bundles map[bundleID]*busyBundle) {
	loads := make([]bundleLoad, 0, len(bundles))
	for id, bundle := range bundles {
		loads = append(loads, bundleLoad{id.namespace, id.lower, bundle.total})
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.report.Usage, b.report.Bundles = usage, loads
	b.report.Version++ // peers get it within two ticks
	var samples []nodeSample
	for _, node := range b.eligibleNodes() {
		samples = append(samples, b.reportOf(node.Name).sample(node.Name))
	}
	b.shedder.observe(samples, func(id bundleID) string {
		if namespace := b.state.Namespace(id.namespace); namespace != nil {
			return namespace.BundleAt(id.lower).Owner
		}
		return ""
	})
}

// reportOf returns a node's latest report, or a zero one. The caller holds mu.
func (b *Balancer) reportOf(node string) report {
	if node == b.config.Self {
		return b.report
	}
	if l := b.view.links[node]; l != nil {
		return l.report
	}
	return report{}
}

// score returns a node's score, or its usage if it has none yet. The caller holds mu.
func (b *Balancer) score(node string) float64 {
	if score, ok := b.shedder.scores[node]; ok {
		return score
	}
	return b.reportOf(node).Usage.highest()
}

// shed has the leader decide what to move, and waits for the moves.
func (b *Balancer) shed() {
	if !b.group.IsLeader() {
		return
	}
	b.mu.Lock()
	plan := b.shedder.decide()
	b.mu.Unlock()
	ctx, cancel := context.WithTimeout(b.ctx, moveTimeout)
	defer cancel()
	err := inParallel(plan, func(s shedding) error {
		namespace := b.state.Namespace(s.bundle.namespace)
		if namespace == nil || namespace.BundleAt(s.bundle.lower).Owner != s.from {
			return nil
		}
		a := metadata.Assignment{Namespace: namespace.Name, Bundle: namespace.BundleAt(s.bundle.lower), To: s.to}
		reason := fmt.Sprintf(
			"shed %.1f points: %s scores %.1f and %s %.1f, against an average of %.1f and a threshold of %.1f",
			100*s.cost, s.from, 100*s.fromScore, s.to, 100*s.toScore, 100*s.average, 100*scoreThreshold)
		b.config.Log.Info("shedding load",
			zap.String("namespace", a.Namespace), zap.Stringer("bundle", a.Bundle), zap.String("decision", reason))
		return b.requestMove(ctx, moveRequest{a, reason})
	})
	if err != nil && b.ctx.Err() == nil {
		b.config.Log.Warn("could not shed load", zap.Error(err))
	}
	if len(plan) > 0 {
		select { // skip a round that ran during the moves, since it may have seen only some
		case <-b.shedDue:
		default:
		}
	}
}
