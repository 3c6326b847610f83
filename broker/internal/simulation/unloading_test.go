package simulation

import (
	"slices"
	"time"

	"github.com/weir/weir/broker/internal/registry"
	"github.com/weir/weir/broker/internal/simulation/world"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/metadata"
)

// This file watches the registry unload topics that nobody uses, and load them again.

var unloadingEvents = []string{"unload of an unused topic", "load after a summary", "backlog in a summary"}

func (s *simulation) drawUnloadAfter() time.Duration {
	return world.Pick(s.World, time.Millisecond, time.Millisecond, 5*time.Second, registry.DefaultUnloadAfter)
}

// Drain checks that a topic that nobody has asked to stop has no client.
func (l *load) Drain(t *topic.Locked) {
	if l.node.moving || l.unloadAsked {
		return
	}
	l.model.sim.Reached["unload of an unused topic"]++
	l.model.sim.Notef("%s unloads the unused %s", l.node.Name, l.model.name)
	clients := len(t.Producers.All())
	for sub := range t.Subscriptions.All {
		if sub.Sink() != nil {
			clients += sub.Sink().Clients()
		}
	}
	if clients > 0 {
		l.model.failf("it is unloaded with %d clients", clients)
	}
}

// Configure checks, as a topic is loaded, that its summary had the backlogs that the load has found.
func (l *load) Configure(t *topic.Locked, record *metadata.Topic) {
	first := !l.configured
	l.configured = true
	summary, known := l.node.topics.UnloadedBacklogs(l.model.name)
	if !first || !known || !l.isNewest() {
		return
	}
	l.model.sim.Reached["load after a summary"]++
	found := t.Backlogs()
	same := slices.EqualFunc(summary, found, func(a registry.Backlog, b topic.Backlog) bool {
		if a.Messages > 0 {
			l.model.sim.Reached["backlog in a summary"]++
		}
		// A stream has applied its limits by now, which may have changed.
		limited := record.Stream != nil && a.Messages > b.Messages
		return a.Subscription == b.Subscription && (a.Messages == b.Messages || limited)
	})
	if !same {
		l.model.failf("its summary has the backlogs %v, and its load finds %v", summary, found)
	}
}

// checkBacklogsAreKnown follows a time without faults that is long enough for a failed visit to be tried again.
func (s *simulation) checkBacklogsAreKnown() {
	for _, machine := range s.Nodes {
		if n := s.nodes[machine.Up]; n != nil && n.topics.Totals().Unknown > 0 {
			s.Failf("%s has never learnt the backlogs of a topic", n.Name)
		}
	}
}
