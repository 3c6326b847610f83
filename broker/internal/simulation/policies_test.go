package simulation

import (
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/weir/weir/broker/internal/simulation/world"
	"github.com/weir/weir/metadata"
)

// This file changes a topic's policies, and says what they excuse.

var policyEvents = []string{"deduplication turned off", "excused by age", "excused by size", "all trimmed"}

// maxMessageBytes is more than any message of the simulation takes in a log, with its entry's header.
const maxMessageBytes = 256

// policyModel has the strictest limits that a topic ever had, since a node may go by a policy long after its change.
type policyModel struct {
	log *logModel
	// A message may be removed, acknowledged or not, if it is older than maxAge, has maxMessages after it, or lies
	// below purgedBelow.
	maxAge      time.Duration
	maxMessages int
	purgedBelow int64
	// retainedAge is how long acknowledged messages are kept at least.
	retainedAge time.Duration

	// deduplication numbers the present period in which deduplication is on, by the count of commands at its start.
	// It is 0 while deduplication is off.
	deduplication int
}

func newPolicyModel(m *logModel) policyModel {
	return policyModel{log: m, maxAge: math.MaxInt64, maxMessages: math.MaxInt}
}

// draw sets the first policies of a Pulsar topic, and chooses those that change during the seed.
func (p *policyModel) draw() {
	s := p.log.sim
	p.retainedAge = 24 * time.Hour
	if s.Chance(0.7) {
		p.toggleDeduplication()
	}
	if s.Chance(0.7) {
		p.changeRetention()
	}
	changes := []func(){p.toggleDeduplication, p.changeRetention, p.changeTTL, p.changeQuota, p.changeRate}
	changes = slices.DeleteFunc(changes, func(func()) bool { return !s.Chance(0.2) })
	if len(changes) > 0 {
		s.changeOften(func() { world.Pick(s.World, changes...)() })
	}
}

// changeOften makes a change now and then, until the faults end.
func (s *simulation) changeOften(change func()) {
	s.Outside.AfterFunc(s.UpTo(world.Pick(s.World, 200*time.Millisecond, 2*time.Second)), func() {
		if !s.Healed {
			change()
			s.changeOften(change)
		}
	})
}

func (p *policyModel) set(policies metadata.Policies) {
	p.log.sim.MustCommit(metadata.UpdatePolicies{Target: string(p.log.name), Set: policies})
}

func (p *policyModel) toggleDeduplication() {
	on := p.deduplication == 0
	p.set(metadata.Policies{Deduplication: &on})
	if on {
		p.deduplication = p.log.sim.Committed()
	} else {
		p.deduplication = 0
		p.log.sim.Reached["deduplication turned off"]++
	}
}

// deduplicationAt returns the present period of deduplication if a load knows of it, and otherwise 0. If the load's
// node also believes that it is still the owner, every later owner knows of the period too.
func (p *policyModel) deduplicationAt(l *load) int {
	bundle, _ := l.node.State().BundleOf(string(p.log.name))
	if l.node.Applied() < p.deduplication || bundle.Epoch != l.topic.Epoch() {
		return 0
	}
	return p.deduplication
}

func (p *policyModel) changeRetention() {
	retention := world.Pick(p.log.sim.World, []metadata.Retention{
		{}, {}, {}, {Age: 2 * time.Second, Bytes: -1}, {Age: time.Minute, Bytes: -1}, {Age: -1, Bytes: 2000},
	}...)
	p.retainedAge = min(p.retainedAge, max(retention.Age, 0))
	p.set(metadata.Policies{Retention: &retention})
}

func (p *policyModel) changeTTL() {
	ttl := world.Pick(p.log.sim.World, 0, 2*time.Second, 3*time.Second, 30*time.Second)
	p.limitAge(ttl)
	p.set(metadata.Policies{TTL: &ttl})
}

func (p *policyModel) changeQuota() {
	w := p.log.sim.World
	action := world.Pick(w, metadata.HoldProducers, metadata.RefuseProducers, metadata.EvictBacklog)
	evicts := action == metadata.EvictBacklog
	if w.Chance(0.5) {
		quota := metadata.BacklogQuota{Limit: world.Pick[int64](w, -1, 1000, 4000), Action: action}
		if evicts {
			p.limitBytes(quota.Limit)
		}
		p.set(metadata.Policies{SizeQuota: &quota})
		return
	}
	quota := metadata.BacklogQuota{Limit: world.Pick[int64](w, -1, 2, 3), Action: action}
	if evicts {
		p.limitAge(time.Duration(quota.Limit) * time.Second)
	}
	p.set(metadata.Policies{AgeQuota: &quota})
}

func (p *policyModel) changeRate() {
	w := p.log.sim.World
	rate := &metadata.Rate{Messages: world.Pick[int64](w, 0, 20, 100), Period: time.Second}
	p.set(world.Pick(w, []metadata.Policies{{PublishRate: rate}, {DispatchRate: rate}, {SubscriptionRate: rate}}...))
}

// liftQuotas lets producers finish whatever the backlog.
func (p *policyModel) liftQuotas() {
	quota := new(metadata.BacklogQuota)
	p.log.sim.MustCommit(metadata.UpdatePolicies{
		Target: string(p.log.name), Unset: metadata.Policies{SizeQuota: quota, AgeQuota: quota},
	})
}

func (p *policyModel) limitAge(age time.Duration) {
	if age > 0 {
		p.maxAge = min(p.maxAge, age)
	}
}

func (p *policyModel) limitMessages(count int64) {
	if count > 0 {
		p.maxMessages = min(p.maxMessages, int(count))
	}
}

// limitBytes allows for a limit that is applied by the average size of the messages.
func (p *policyModel) limitBytes(bytes int64) { p.limitMessages(bytes / maxMessageBytes) }

// mayHaveRemoved reports whether a policy excuses the loss of a message that nobody has acknowledged.
func (p *policyModel) mayHaveRemoved(message *stored) bool {
	m := p.log
	switch {
	case m.age(message)+world.MaxSkew >= p.maxAge:
		m.sim.Reached["excused by age"]++
	case len(m.messages)-1-message.place >= p.maxMessages:
		m.sim.Reached["excused by size"]++
	default:
		return message.sequence < p.purgedBelow
	}
	return true
}

// checkRetention checks a message that was just trimmed.
func (p *policyModel) checkRetention(message *stored) {
	if age := p.log.age(message); age+world.MaxSkew < p.retainedAge && !p.log.sim.lowDiskSeen {
		p.log.failf("sequence %d is trimmed at the age of %v, within its retention", message.sequence, age)
	}
}

// checkThatAllIsTrimmed sets policies that keep nothing, and demands that the message logs then become empty, though
// no client loads the topics.
func (s *simulation) checkThatAllIsTrimmed() {
	for _, m := range s.logs {
		p, record := &m.policies, s.Truth.Topic(string(m.name))
		p.retainedAge = 0
		p.limitAge(time.Second)
		if stream := record.Stream; stream != nil {
			config := stream.StreamConfig
			config.MaxAge = time.Second
			s.MustCommit(metadata.UpdateStream{Topic: record.Name, ID: stream.ID, Config: config})
		} else {
			p.set(metadata.Policies{Retention: &metadata.Retention{}, TTL: new(time.Second)})
		}
	}
	s.ReplicaLag = time.Second
	s.expect(4*time.Minute, "messages stay that no policy keeps", func() string {
		for _, m := range s.logs {
			if kept := m.from(m.trimmed); len(kept) > 0 {
				return fmt.Sprintf("%s has %d from sequence %d", m.name, len(kept), kept[0].sequence)
			}
		}
		return ""
	})
	s.Reached["all trimmed"]++
}
