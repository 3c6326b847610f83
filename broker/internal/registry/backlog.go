package registry

import (
	"context"
	"slices"
	"time"

	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/sched"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/metadata"
)

// maxParallelDatings is how many topics LargestBacklogs reads at once.
const maxParallelDatings = 16

// Backlog is what a durable subscription has yet to acknowledge.
type Backlog struct {
	Topic        naming.Topic
	Subscription string
	Messages     int64
	// Oldest is when the first of the messages was stored. It is zero if there is none, or if it couldn't be read.
	Oldest time.Time
}

// MayHaveBacklog reports false if metadata shows that a topic has no durable subscription.
func MayHaveBacklog(record *metadata.Topic) bool { return hasState(record) }

func backlogsOf(t *topic.Topic) []topic.Backlog {
	l := t.Lock()
	defer l.Unlock()
	return l.Backlogs()
}

// datedBacklogs finds the times of a loaded topic's backlogs. It reads a message only if that is the oldest of a
// backlog now, and wasn't at the last call.
func (r *Registry) datedBacklogs(ctx context.Context, e *entry, counted []topic.Backlog) []Backlog {
	var earlier map[int64]time.Time
	if p := e.oldestTimes.Load(); p != nil {
		earlier = *p
	}
	backlogs, times := make([]Backlog, len(counted)), map[int64]time.Time{}
	for i, c := range counted {
		backlogs[i] = Backlog{Topic: e.Name(), Subscription: c.Subscription, Messages: c.Messages}
		if c.Messages == 0 {
			continue
		}
		if times[c.First].IsZero() {
			times[c.First] = earlier[c.First]
		}
		if times[c.First].IsZero() && ctx.Err() == nil {
			if entries, _ := e.View().Read(ctx, c.First, 1); len(entries) > 0 { // Otherwise the time is unknown.
				times[c.First] = entries[0].Time()
			}
		}
		backlogs[i].Oldest = times[c.First]
	}
	e.oldestTimes.Store(&times)
	return backlogs
}

// UnloadedBacklogs returns those of a topic that this node owns and hasn't loaded, if it knows them. The caller must
// not change them.
func (r *Registry) UnloadedBacklogs(name naming.Topic) (backlogs []Backlog, known bool) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	s := r.unloaded.byName[name]
	if s == nil || !s.known {
		return nil, false
	}
	// The summary may be a moment behind metadata.
	record := r.env.State.Topic(string(name))
	bundle, _ := r.env.State.BundleOf(string(name))
	if record == nil || record.Incarnation != s.incarnation || bundle.Epoch != s.epoch {
		return nil, false
	}
	return s.backlogs, true
}

// LargestBacklogs returns up to limit of the known backlogs of this node's topics, loaded or not, the largest first.
// It loads nothing. Once ctx has ended, it leaves the times that need a read unknown.
func (r *Registry) LargestBacklogs(ctx context.Context, limit int) (largest []Backlog) {
	r.mu.RLock()
	loaded := r.readyEntries()
	r.unloaded.bySize.Scan(func(b *Backlog) bool {
		largest = append(largest, *b)
		return len(largest) < limit
	})
	r.mu.RUnlock()

	// Only those that make the list are worth a read.
	type candidate struct {
		Backlog
		entry *entry // nil if the topic isn't loaded
		first int64
	}
	var candidates []candidate
	for _, b := range largest {
		candidates = append(candidates, candidate{Backlog: b})
	}
	cut := func() {
		slices.SortFunc(candidates, func(a, b candidate) int { return compareBacklogs(a.Backlog, b.Backlog) })
		candidates = candidates[:min(limit, len(candidates))]
	}
	for _, e := range loaded {
		for _, c := range backlogsOf(e.Topic) {
			b := Backlog{Topic: e.Name(), Subscription: c.Subscription, Messages: c.Messages}
			candidates = append(candidates, candidate{b, e, c.First})
		}
		if len(candidates) > 2*limit {
			cut()
		}
	}
	cut()

	largest = make([]Backlog, len(candidates))
	places := map[*entry][]int{}
	for i, c := range candidates {
		largest[i] = c.Backlog
		if c.entry != nil && c.Messages > 0 {
			places[c.entry] = append(places[c.entry], i)
		}
	}
	loaded = slices.DeleteFunc(loaded, func(e *entry) bool { return places[e] == nil })
	sched.ForEach(r.env.Sched, loaded, maxParallelDatings, func(e *entry) {
		var counted []topic.Backlog
		for _, i := range places[e] {
			c := candidates[i]
			counted = append(counted, topic.Backlog{Subscription: c.Subscription, Messages: c.Messages, First: c.first})
		}
		for j, b := range r.datedBacklogs(ctx, e, counted) {
			largest[places[e][j]] = b
		}
	})
	return largest
}

// Totals describes the topics that a node owns.
type Totals struct {
	// These count what is loaded.
	Topics, Producers, Subscriptions, Consumers int
	// Unloaded counts the other topics. Unknown counts those of them whose backlogs the node has yet to learn.
	Unloaded, Unknown int
	// Backlogs counts the known backlogs of durable subscriptions, loaded or not, and Backlog sums their messages.
	Backlogs int
	Backlog  int64
	// These count since the start. A review looks at a topic's metadata, to see when it is due.
	Loads, Unloads, Reviews uint64
}

// Totals sums up the topics of this node. It goes through the loaded ones only.
func (r *Registry) Totals() Totals {
	r.mu.RLock()
	loaded, known := r.readyEntries(), r.unloaded.known
	totals := Totals{
		Topics: len(loaded), Backlogs: r.unloaded.bySize.Len(), Backlog: r.unloaded.messages,
		Loads: r.loads, Unloads: r.unloads, Reviews: r.reviews,
	}
	r.mu.RUnlock()
	for _, e := range loaded {
		usage := e.Usage()
		totals.Producers += usage.Producers
		totals.Subscriptions += usage.Subscriptions
		totals.Consumers += usage.Consumers
		for _, b := range backlogsOf(e.Topic) {
			totals.Backlogs++
			totals.Backlog += b.Messages
		}
	}
	owned := 0
	for _, namespace := range r.env.State.Namespaces() {
		for _, bundle := range namespace.Bundles {
			if bundle.Owner == r.config.Self {
				owned += r.env.State.TopicCountIn(namespace.Name, bundle)
			}
		}
	}
	totals.Unloaded = max(owned-totals.Topics, 0)
	totals.Unknown = max(totals.Unloaded-known, 0)
	return totals
}

// readyEntries returns the topics whose load has succeeded. None of them has a summary. The caller holds the lock.
func (r *Registry) readyEntries() (ready []*entry) {
	for _, e := range r.topics.Scan {
		if e.ready {
			ready = append(ready, e)
		}
	}
	return ready
}
