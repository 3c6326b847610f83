package metadata

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// schemasPerWriter is how many versions each group adds in a round, unless it is stopped first.
const schemasPerWriter = 4

// schemaModel is what the groups of a trio have said of one topic's schema. No two proposals have the same data.
type schemaModel struct {
	*trio
	topic            string
	proposed, stored atomic.Int64

	mu sync.Mutex
	// known has the data of each version that was acknowledged or read, also of those deleted since.
	known   map[int64]string
	refused map[string]bool
	// The versions below deletedBelow are deleted.
	deletedBelow int64
}

// learn fails the test if a version has had other data before.
func (m *schemaModel) learn(s Schema) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if former, found := m.known[s.Version]; found && former != string(s.Data) {
		m.t.Errorf("version %d was %q, and is now %q", s.Version, former, s.Data)
	}
	m.known[s.Version] = string(s.Data)
}

// write adds versions through one group. With checked, each names the version that it must follow.
func (m *schemaModel) write(ctx context.Context, g *Group, checked bool) {
	for added := 0; added < schemasPerWriter; {
		add := AddSchema{Topic: m.topic, Schema: Schema{Data: fmt.Append(nil, "schema ", m.proposed.Add(1))}}
		if checked {
			add.After = new((&schemaHistory{Versions: g.State().Schemas(m.topic)}).latest())
		}
		switch err := g.Propose(ctx, add); {
		case err == nil:
			m.acknowledged(add, g.State().Schemas(m.topic))
			added++
		case checked && Rejected(err, Conflict):
			m.mu.Lock()
			m.refused[string(add.Schema.Data)] = true
			m.mu.Unlock()
		case errors.Is(err, errClosed):
			return // The schema may be stored or not.
		default:
			m.t.Errorf("add %q: %v", add.Schema.Data, err)
			return
		}
	}
}

// acknowledged takes a schema's version from its proposer's replica, as the broker does for a client.
func (m *schemaModel) acknowledged(add AddSchema, versions []Schema) {
	defer m.stored.Add(1)
	previous := int64(NoSchema)
	for _, s := range versions {
		if s.Matches(add.Schema) {
			if add.After != nil && *add.After != previous {
				m.t.Errorf("%q was checked against version %d, and follows %d", s.Data, *add.After, previous)
			}
			m.learn(s)
			return
		}
		previous = s.Version
	}
	m.t.Errorf("%q was acknowledged, and its proposer lacks it", add.Schema.Data)
}

// check compares each group with the model, while nobody writes.
func (m *schemaModel) check(ctx context.Context) {
	for i, g := range m.groups {
		noError(m.t, g.Sync(ctx))
		next, seen := m.deletedBelow, map[string]bool{}
		for _, s := range g.State().Schemas(m.topic) {
			switch data := string(s.Data); {
			case s.Version != next:
				m.t.Fatalf("%s has version %d where %d belongs", m.name(i), s.Version, next)
			case seen[data]:
				m.t.Fatalf("%s has %q twice", m.name(i), data)
			case m.refused[data]:
				m.t.Fatalf("%s has %q, which was refused", m.name(i), data)
			}
			m.learn(s)
			next, seen[string(s.Data)] = next+1, true
		}
		if next != int64(len(m.known)) {
			m.t.Fatalf("the versions of %s end at %d, and %d were given out", m.name(i), next, len(m.known))
		}
	}
}

// schemaFaults each strike while all three groups add schemas.
var schemaFaults = []func(c *trio, leader, second, third int){
	func(c *trio, leader, second, third int) { // a takeover, with a former leader that goes on proposing
		c.cutOff(leader)
		c.snapshot(second, third)
	},
	func(c *trio, leader, second, third int) { // a follower that needs a snapshot to catch up
		c.cutOff(third)
		c.commit(leader, 4)
		c.snapshot(leader, second)
	},
	func(c *trio, leader, _, _ int) { c.restart(leader) },
	func(c *trio, _, _, _ int) { c.restartAll() },
}

// restartAll leaves no group running that could remind the others of what their disks lack.
func (c *trio) restartAll() {
	for _, g := range c.groups {
		noError(c.t, g.Close())
	}
	for i, config := range c.configs {
		c.groups[i] = openTestGroup(c.t, config)
	}
}

// The seed picks the order and the moments of the faults. Goroutines run freely, as in the test of convergence.
func TestSchemaVersionsLastOverALossyNetwork(t *testing.T) {
	if testing.Short() {
		t.Skip("waits for several elections")
	}
	t.Parallel()
	for seed := range uint64(*lossySeeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			var writers sync.WaitGroup
			defer writers.Wait()
			ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
			defer cancel()
			script := rand.New(rand.NewPCG(seed, 0))
			c, lossy := startTrio(t, script.Uint64N(4)), lossyNetwork(seed)
			c.commit(0, 1)
			m := &schemaModel{trio: c, topic: groupTopic(1), known: map[int64]string{}, refused: map[string]bool{}}
			deleteAfter := script.IntN(len(schemaFaults) - 1)
			for round, fault := range script.Perm(len(schemaFaults)) {
				leader, second, third := c.roles()
				c.setInterceptor(lossy)
				strikeAt := m.stored.Load() + 1 + script.Int64N(schemasPerWriter)
				for _, g := range c.groups {
					checked := script.IntN(3) > 0
					writers.Go(func() { m.write(ctx, g, checked) })
				}
				waitUntil(t, "some versions are added", func() bool { return m.stored.Load() >= strikeAt })
				schemaFaults[fault](c, leader, second, third)
				c.intercept.Store(nil)
				writers.Wait()
				m.check(ctx)
				if round == deleteAfter {
					// The next version's number then comes from a snapshot that has no version.
					noError(t, c.groups[second].Propose(ctx, DeleteSchemas{Topic: m.topic}))
					m.deletedBelow = int64(len(m.known))
					c.snapshot(0, 1, 2)
					c.restart(third)
					m.check(ctx)
				}
			}
			c.restartAll()
			m.check(ctx)
		})
	}
}
