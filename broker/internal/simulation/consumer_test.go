package simulation

import (
	"fmt"
	"slices"
	"time"

	"github.com/weir/weir/broker/internal/simulation/world"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/dispatcher"
)

// This file has the Pulsar consumers, and the operator who moves and deletes their subscriptions.

var consumerEvents = []string{
	"Exclusive", "Failover", "Shared", "Key_Shared", "cumulative ack", "partial ack", "partial delivery",
	"negative ack", "full connection", "empty backlog",
}

var subscriptionTypes = map[dispatcher.Type]string{
	dispatcher.Exclusive: "Exclusive", dispatcher.Failover: "Failover",
	dispatcher.Shared: "Shared", dispatcher.KeyShared: "Key_Shared",
}

// consumers are the clients of one subscription.
type consumers struct {
	*subscriptionModel
	kind     dispatcher.Type
	atLatest bool
	// resetChance is the chance that a step is a seek or an unsubscribe, and ackChance that it acks what it can.
	resetChance, ackChance float64
	// emptyAt is the end of the log when the topic last showed no backlog for the subscription, or -1.
	emptyAt int64
}

func newConsumers(m *logModel) *consumers {
	w := m.sim.World
	kind := world.Pick(w, dispatcher.Exclusive, dispatcher.Failover, dispatcher.Shared, dispatcher.KeyShared)
	cs := &consumers{
		subscriptionModel: m.addSubscription(),
		kind:              kind,
		atLatest:          w.Chance(0.2),
		resetChance:       world.Pick(w, 0, 0, 0.02, 0.06),
		ackChance:         world.Pick(w, 0.3, 0.9, 1, 1),
	}
	if cs.resetChance > 0 {
		m.races = append(m.races, cs.operate)
	}
	return cs
}

func (cs *consumers) ordered() bool {
	return cs.kind == dispatcher.Exclusive || cs.kind == dispatcher.Failover
}

func (cs *consumers) start() {
	s, count := cs.log.sim, 1
	if cs.kind != dispatcher.Exclusive {
		count = world.Pick(s.World, 1, 2, 2)
	}
	cs.emptyAt = -1
	for i := range count {
		s.startClient(cs.log, 100*time.Millisecond, finishing, func(n *node, l *load) {
			cs.connect(n, l, fmt.Sprint("c", i))
		})
	}
	if cs.resetChance > 0 {
		s.startClient(cs.log, 5*time.Second, working, cs.operate)
	}
}

func (cs *consumers) unfinished() string {
	owed := cs.subscriptionModel.unfinished()
	if owed == "" && cs.emptyAt < cs.log.end {
		return fmt.Sprintf("%s of %s keeps a backlog", cs.name, cs.log.name)
	}
	return owed
}

// target returns a random place to seek to, and its sequence.
func (cs *consumers) target(l *load) (topic.Position, int64) {
	s, messages := cs.log.sim, cs.log.messages
	if len(messages) == 0 || s.Chance(0.2) {
		return topic.Position{ID: topic.Earliest}, 0
	}
	first := world.Pick(s.World, messages[max(len(messages)-world.Pick(s.World, 8, 1000), 0):]...).entry.First()
	return topic.Position{ID: l.topic.ID(first)}, first
}

// operate does what the admin API does to a subscription.
func (cs *consumers) operate(n *node, l *load) {
	ctx, cancel := n.timeout()
	defer cancel()
	switch to, sequence := cs.target(l); {
	case n.sim.phase != working:
	case n.sim.Chance(0.6):
		cs.seek(l, sequence, func() error { return l.topic.Seek(ctx, cs.name, to) })
	default:
		cs.remove(l, func() error { return l.topic.DeleteSubscription(ctx, cs.name, true) })
	}
}

// consumer is a client on one connection.
type consumer struct {
	connection
	*consumers
	load   *load
	handle *topic.Consumer
	// held has what it was delivered and hasn't acknowledged or sent back, in the order of delivery.
	held    []*stored
	permits int
	// unwritten is the bytes of the Reads share that the connection holds. full says that it has refused more.
	unwritten int64
	full      bool
	// next is the least sequence that an Exclusive subscription may deliver next.
	next int64
}

func (c *consumer) ActiveChanged(bool) {}
func (c *consumer) EndOfTopic()        { c.log.failf("%s is told that the topic has ended", c.name) }

func (c *consumer) Deliver(d topic.Delivery) bool {
	m, s, n := c.log, c.log.sim, c.load.node
	c.load.catchUp()
	s.Reached[subscriptionTypes[c.kind]]++
	if c.closed || c.kind == dispatcher.Exclusive && d.Entry.First() < c.next {
		m.failf("%s gets sequence %d out of order, or once it is closed", c.name, d.Entry.First())
	}
	c.next = d.Entry.End()
	c.checkDeliveryTime(d)
	for i, message := range m.checkEntry(d.Entry) {
		if d.Unacked != nil && d.Unacked[0]&(1<<i) == 0 {
			s.Reached["partial delivery"]++
			continue
		}
		m.checkContent(d.Entry, message)
		c.deliver(c.load, message)
		c.held = append(c.held, message)
	}
	c.permits -= d.Entry.Count()
	if c.unwritten == 0 {
		n.Sched.AfterFunc(s.UpTo(10*time.Millisecond), c.write)
	}
	c.unwritten += int64(len(d.Entry))
	if s.Chance(0.05) {
		s.Reached["full connection"]++
		c.full = true
	}
	return !c.full
}

func (c *consumer) write() {
	c.load.node.Memory.Reads.Release(c.unwritten)
	c.unwritten = 0
	if c.full {
		c.full = false
		c.handle.Writable()
	}
}

func (cs *consumers) connect(n *node, l *load, name string) {
	s, c := n.sim, &consumer{consumers: cs, load: l}
	options := topic.SubscribeOptions{
		Subscription: cs.name, Type: cs.kind, Durable: true, Start: topic.Position{ID: topic.Earliest},
		Consumer: dispatcher.ConsumerOptions{Name: name},
	}
	if cs.atLatest {
		options.Start.ID = topic.Latest
	}
	err := cs.create(l, cs.atLatest, func() (err error) {
		ctx, cancel := n.timeout()
		defer cancel()
		c.handle, err = l.topic.Subscribe(ctx, options, c)
		return err
	})
	if err != nil {
		return
	}
	for window := world.Pick(s.World, 2, 10, 1000); !c.closed && s.phase != stopped; {
		if s.phase == finishing {
			window = 1000
		}
		if c.permits <= window/2 {
			more := window - c.permits
			c.permits = window
			c.handle.Flow(more)
		}
		n.sleep(200 * time.Millisecond)
		if c.closed || !c.step(n) {
			break
		}
	}
	c.hangUp(n, func() { c.handle.Close(nil) })
}

// step does one thing, and reports whether the connection goes on.
func (c *consumer) step(n *node) bool {
	s, l := n.sim, c.load
	ctx, cancel := n.timeout()
	defer cancel()
	switch {
	case s.phase != working:
		c.acknowledge(n, 1)
		_, end := l.topic.View().Bounds()
		if next, err := l.topic.NextUnacked(c.name, 0); err == nil && next >= end && l.isNewest() && c.emptyAt < end {
			s.Reached["empty backlog"]++
			c.emptyAt = end
		}
		return c.exists // If no creation was a promise, it subscribes again.
	case s.Chance(0.04):
		return false
	case s.Chance(c.resetChance):
		to, sequence := c.target(l)
		c.seek(l, sequence, func() error { return c.handle.Seek(ctx, to) })
	case s.Chance(c.resetChance / 2):
		c.remove(l, func() error { return c.handle.Unsubscribe(ctx, s.Chance(0.7)) })
		return false
	case s.Chance(0.08) && len(c.held) > 0:
		c.sendBack()
	default:
		c.acknowledge(n, c.ackChance)
	}
	return true
}

// sendBack asks for one entry again, or for all.
func (c *consumer) sendBack() {
	s := c.log.sim
	s.Reached["negative ack"]++
	if c.ordered() || s.Chance(0.3) {
		c.held, c.next = nil, 0
		c.handle.Redeliver(nil, nil)
		return
	}
	first := world.Pick(s.World, c.held...).entry.First()
	c.held = slices.DeleteFunc(c.held, func(message *stored) bool { return message.entry.First() == first })
	c.handle.Redeliver([]topic.ID{c.load.topic.ID(first)}, nil)
}

// acknowledge sends one request, which has each message that it holds with some chance.
func (c *consumer) acknowledge(n *node, chance float64) {
	s := n.sim
	if len(c.held) == 0 {
		return
	}
	chosen := func(*stored) bool { return s.Chance(chance) }
	cumulative := c.ordered() && s.Chance(0.3)
	if cumulative {
		s.Reached["cumulative ack"]++
		last := world.Pick(s.World, c.held...).sequence
		chosen = func(message *stored) bool { return message.sequence <= last }
	}
	var messages []*stored
	c.held = slices.DeleteFunc(c.held, func(message *stored) bool {
		take := chosen(message)
		if take {
			messages = append(messages, message)
		}
		return take
	})
	acks := c.acksFor(messages)
	if cumulative {
		acks = []topic.Ack{slices.MaxFunc(acks, func(a, b topic.Ack) int { return int(a.ID.Entry - b.ID.Entry) })}
	}
	receipt := c.ack(c.load, c.promiser(), messages)
	if s.Chance(0.4) {
		receipt = nil
	}
	ctx, cancel := n.timeout()
	defer cancel()
	c.handle.Ack(ctx, acks, cumulative, receipt)
}

// acksFor returns an ack for each entry, with a mask if only some of its messages are meant.
func (c *consumer) acksFor(messages []*stored) (acks []topic.Ack) {
	for _, message := range messages {
		e := message.entry
		i := slices.IndexFunc(acks, func(a topic.Ack) bool { return a.ID.Entry == e.First() })
		if i < 0 {
			i = len(acks)
			acks = append(acks, topic.Ack{ID: c.load.topic.ID(e.First()), Unacked: []uint64{1<<e.Count() - 1}})
		}
		if mask := acks[i].Unacked; mask != nil {
			mask[0] &^= 1 << (message.sequence - e.First())
			if mask[0] == 0 {
				acks[i].Unacked = nil
			}
		}
	}
	if slices.ContainsFunc(acks, func(a topic.Ack) bool { return a.Unacked != nil }) {
		c.log.sim.Reached["partial ack"]++
	}
	return acks
}
