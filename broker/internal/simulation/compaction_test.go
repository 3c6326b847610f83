package simulation

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/weir/weir/broker/internal/compact"
	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/simulation/world"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/dispatcher"
	"github.com/weir/weir/metadata"
)

// This file has a topic with keys, the operator who compacts it, and a table view.

var compactionEvents = []string{
	"compaction asked for", "compaction refused at version 1", "run taken over", "replaced message passed",
	"tombstone passed", "masked batch", "table view", "only survivors left", "tombstone removed",
}

func (s *simulation) drawCompaction() {
	s.compaction = compact.Config{
		TombstoneAge: world.Pick(s.World, 2*time.Second, time.Hour),
		Rest:         world.Pick(s.World, time.Millisecond, time.Second),
		MaxKeys:      world.Pick(s.World, 2, 5, 0),
	}
}

// table is the model of a compacted topic, with its clients.
type table struct {
	log  *logModel
	keys map[*payload]keyed
	// keptFrom is the sequence from which compaction has promised to keep the last message of each key.
	keptFrom int64
	// promisedAt is the epoch of the owner that made that promise. A deposed owner before it knows nothing of it.
	promisedAt uint64
	// viewedAt is the end of the log when a table view last read all of it, or -1.
	viewedAt int64
	// lastLoad is the one that the operator last saw.
	lastLoad *load
}

// keyed describes a message. Its key may be empty, which is none.
type keyed struct {
	key       string
	tombstone bool
}

func addCompactedTopic(s *simulation) {
	m := s.addLog()
	s.MustCommit(metadata.CreateTopic{Name: string(m.name)})
	m.policies.draw()
	t := &table{log: m, keys: map[*payload]keyed{}, keptFrom: math.MaxInt64}
	if s.Truth.Version() >= 2 && s.Chance(0.5) {
		m.policies.set(metadata.Policies{CompactionThreshold: new(world.Pick[int64](s.World, 1, 1000))})
		t.keptFrom = 0
	}
	s.workloads = append(s.workloads, t)
	if s.Chance(0.3) {
		s.workloads = append(s.workloads, newConsumers(m))
	}
}

func (t *table) start() {
	s := t.log.sim
	t.viewedAt = -1
	s.startClient(t.log, 60*time.Millisecond, working, t.write)
	s.startClient(t.log, time.Second, working, t.operate)
	s.startClient(t.log, 500*time.Millisecond, finishing, t.view)
}

func (t *table) unfinished() string {
	if t.viewedAt < t.log.end {
		return fmt.Sprintf("no table view of %s gets its last id", t.log.name)
	}
	return ""
}

// writer is a producer on one connection, which doesn't care for its receipts.
type writer struct {
	connection
	load *load
}

func (*writer) Replaces(topic.ProducerClient) bool { return false }
func (w *writer) Replaced()                        { w.closed = true }
func (w *writer) Stored(topic.Tag, topic.ID)       { w.load.catchUp() }

func (t *table) write(n *node, l *load) {
	s, w := n.sim, &writer{load: l}
	ctx, cancel := n.timeout()
	defer cancel()
	handle, err := l.topic.AddProducer(ctx, topic.ProducerOptions{Name: "w"}, w)
	if err != nil {
		return
	}
	defer w.hangUp(n, func() { handle.Close(nil) })
	for sent := uint64(1); !w.closed && s.phase == working && !s.Chance(0.04); sent++ {
		var batch message.Builder
		id := int64(len(t.log.payloads))
		for range world.Pick(s.World, 1, 1, 3, 6) {
			batch.Add(t.newMessage())
		}
		e := batch.Finish("w", id, s.Sim.Now())
		info, _ := message.Check(e.Body())
		_ = n.Memory.Publishes.Acquire(context.Background(), int64(len(e))) // That context never ends.
		handle.Publish(e, info, topic.Tag{SequenceID: sent})
		n.sleep(200 * time.Millisecond)
	}
}

// newMessage mostly writes one of a few keys. The model knows a tombstone by a property, since it has no payload.
func (t *table) newMessage() message.Message {
	s, p := t.log.sim, t.log.newPayload(func(*stored) {})
	p.sends = 1
	k := keyed{key: world.Pick(s.World, "a", "a", "b", "b", "c", "d", "", fmt.Sprint("rare", s.Random.IntN(30)))}
	k.tombstone = k.key != "" && s.Chance(0.2)
	t.keys[p] = k
	if k.tombstone {
		return message.Message{Key: []byte(k.key), Properties: []message.Property{{Name: "of", Value: string(p.data)}}}
	}
	return message.Message{Key: []byte(k.key), Payload: p.data}
}

func (t *table) operate(n *node, l *load) {
	s := n.sim
	if l != t.lastLoad && compact.StatusOf(l.topic).Phase == compact.Running {
		s.Reached["run taken over"]++
	}
	t.lastLoad = l
	ctx, cancel := n.timeout()
	defer cancel()
	switch err := compact.Request(ctx, l.topic); {
	case err == nil && s.Truth.Version() < 2:
		t.log.failf("a compaction is accepted at version 1")
	case err == nil && l.isNewest():
		s.Reached["compaction asked for"]++
		if start := l.topic.Removed().Start(); start < t.keptFrom {
			t.keptFrom, t.promisedAt = start, l.topic.Epoch()
		}
	case errkind.Of(err) == errkind.Conflict && s.Truth.Version() < 2:
		s.Reached["compaction refused at version 1"]++
	}
}

// replacedBelow reports whether a later message of the same key lies below a sequence.
func (t *table) replacedBelow(m *stored, end int64) bool {
	return slices.ContainsFunc(t.log.between(m.sequence+1, end), func(later *stored) bool {
		return t.keys[later.payload].key == t.keys[m.payload].key
	})
}

// viewing is a compacted reader on one connection.
type viewing struct {
	connection
	*table
	load          *load
	horizon, next int64
	// has says of which keys it has a value, and promised is the table's keptFrom when it attached.
	has      map[string]bool
	promised int64
}

// view reads from the start until it has seen the last id, as a table view does.
func (t *table) view(n *node, l *load) {
	c := &viewing{
		table: t, load: l, horizon: compact.StatusOf(l.topic).Horizon, has: map[string]bool{}, promised: t.keptFrom,
	}
	if l.topic.Epoch() < t.promisedAt {
		c.promised = math.MaxInt64
	}
	options := topic.SubscribeOptions{
		Subscription: "table", Type: dispatcher.Exclusive, Start: topic.Position{ID: topic.Earliest},
	}
	findLast := l.topic.View().Last
	if view := compact.ViewOf(l.topic); view != nil {
		options.Hidden, findLast = view.EachHidden, view.Last
	}
	ctx, cancel := n.timeout()
	defer cancel()
	handle, err := l.topic.Subscribe(ctx, options, c)
	if err != nil {
		return
	}
	defer handle.Close(nil)
	l.catchUp()
	_, end := l.topic.View().Bounds()
	e, last, err := findLast(ctx)
	if err != nil {
		return
	}
	if e == nil {
		last = -1
	}
	for idle := 0; c.next <= last; idle++ {
		if c.closed || idle == 200 || n.sim.phase == stopped {
			return
		}
		handle.Flow(1 + n.sim.Random.IntN(20))
		n.sleep(100 * time.Millisecond)
	}
	c.passTo(end)
	n.sim.Reached["table view"]++
	t.viewedAt = max(t.viewedAt, end)
}

func (*viewing) ActiveChanged(bool) {}
func (*viewing) EndOfTopic()        {}

func (c *viewing) Deliver(d topic.Delivery) bool {
	m := c.log
	c.load.catchUp()
	c.load.node.Memory.Reads.Release(int64(len(d.Entry)))
	for i, message := range m.checkEntry(d.Entry) {
		if d.Unacked != nil && !topic.MaskHas(d.Unacked, int64(i)) {
			m.sim.Reached["masked batch"]++
			continue
		}
		m.checkContent(d.Entry, message)
		c.passTo(message.sequence)
		k := c.keys[message.payload]
		if message.sequence < c.horizon && (k.key == "" || k.tombstone || c.replacedBelow(message, c.horizon)) {
			m.failf("a table view gets sequence %d, which is no survivor below %d", message.sequence, c.horizon)
		}
		c.has[k.key], c.next = !k.tombstone, message.sequence+1
	}
	return true
}

// passTo checks that the reader can do without the messages that it hasn't got below a sequence.
func (c *viewing) passTo(end int64) {
	m := c.log
	for _, message := range m.between(max(c.next, c.promised), end) {
		switch k := c.keys[message.payload]; {
		case k.key == "":
		case c.replacedBelow(message, m.end):
			m.sim.Reached["replaced message passed"]++
		case !k.tombstone:
			m.failf("a table view lacks key %s, of sequence %d", k.key, message.sequence)
		case c.has[k.key] && !c.mayHaveAged(message):
			m.failf("a table view keeps key %s, which sequence %d deletes", k.key, message.sequence)
		default:
			m.sim.Reached["tombstone passed"]++
		}
	}
}

func (t *table) mayHaveAged(tombstone *stored) bool {
	return t.log.age(tombstone)+world.MaxSkew >= t.log.sim.compaction.TombstoneAge
}

// endCompaction demands that a run and a retention of nothing leave just the survivors. Then it makes the topics
// plain ones again.
func (s *simulation) endCompaction() {
	for _, w := range s.workloads {
		if t, ok := w.(*table); ok && s.Truth.Version() >= 2 {
			p := &t.log.policies
			p.retainedAge = 0
			p.limitAge(time.Second)
			p.set(metadata.Policies{
				Retention: &metadata.Retention{}, TTL: new(time.Second), CompactionThreshold: new(int64(0)),
			})
			t.until("more than the survivors stays", t.leftover)
			s.Reached["only survivors left"]++
			t.until("compaction can't be undone", func(n *node, l *load) string {
				if err := compact.Undo(context.Background(), l.topic); err != nil {
					return err.Error()
				}
				return ""
			})
		}
	}
}

// until visits the topic again and again, until a visit leaves nothing outstanding.
func (t *table) until(failure string, visit func(*node, *load) string) {
	s, outstanding, visiting := t.log.sim, "no visit succeeds", false
	s.expect(2*time.Minute, failure, func() string {
		if !visiting && outstanding != "" {
			visiting = true
			s.visit(t.log, func(n *node, l *load) { outstanding = visit(n, l) }, func() { visiting = false })
		}
		return outstanding
	})
}

// leftover compacts what is new, and names a message that should be removed and isn't.
func (t *table) leftover(n *node, l *load) string {
	m := t.log
	if status := compact.StatusOf(l.topic); status.Phase == compact.NotRun || status.Horizon < m.end {
		t.operate(n, l)
		return fmt.Sprintf("%s is compacted up to %d of %d: %v", m.name, status.Horizon, m.end, status.Err)
	}
	for _, message := range m.from(t.keptFrom) {
		k, removed := t.keys[message.payload], l.topic.Removed().Has(message.sequence)
		isLast := k.key != "" && !t.replacedBelow(message, m.end)
		switch {
		case isLast && removed && (!k.tombstone || !t.mayHaveAged(message)):
			m.failf("sequence %d is removed, though it is the last of key %s", message.sequence, k.key)
		case isLast && removed:
			m.sim.Reached["tombstone removed"]++
		case removed, isLast && !k.tombstone, k.tombstone && m.sim.compaction.TombstoneAge == time.Hour:
		default:
			return fmt.Sprintf("%s has sequence %d", m.name, message.sequence)
		}
	}
	return ""
}
