package simulation

import (
	"fmt"
	"maps"
)

// This file is the model of a durable subscription, for either protocol.

var subscriptionEvents = []string{"delivery", "redelivery", "durable ack", "rewind", "removal of a subscription"}

// subscriptionModel keeps two bounds, since the outcome of many requests is unknown. A message is owed if nothing can
// have acknowledged it: it must be kept and delivered. It is done if an ack was promised: it must never come again.
type subscriptionModel struct {
	log  *logModel
	name string
	reach
	// beforeReset is the reach before the reset that began at resetTick. A crash may bring it back until that reset
	// is durable.
	beforeReset reach
	resetTick   int
	acks        map[*stored]ackTicks
	done        map[*stored]bool
	// delivered has what was ever delivered.
	delivered map[*stored]bool

	// filter is the one subject that it takes, or empty. With maxDeliver it may stop delivering what it is owed.
	filter     string
	maxDeliver int

	// generation rises when a reset, which is a seek or a removal, starts or ends. resets counts those under way.
	generation, resets int
}

// reach says which messages a subscription is certain to be for.
type reach struct {
	// exists says that its creation was promised, and that nobody has tried to remove it since.
	exists   bool
	owedFrom int64
}

func (r reach) covers(message *stored) bool { return r.exists && message.sequence >= r.owedFrom }

// ackTicks say when the first and the last ack of a message were sent.
type ackTicks struct{ first, last int }

func (m *logModel) addSubscription() *subscriptionModel {
	sub := &subscriptionModel{
		log: m, name: fmt.Sprint("s", len(m.subscriptions)),
		acks: map[*stored]ackTicks{}, done: map[*stored]bool{}, delivered: map[*stored]bool{},
	}
	m.subscriptions = append(m.subscriptions, sub)
	return sub
}

func (sub *subscriptionModel) matches(message *stored) bool {
	return sub.filter == "" || sub.filter == message.subject
}

func (sub *subscriptionModel) owes(message *stored) bool {
	_, acked := sub.acks[message]
	return !acked && sub.covers(message) && sub.matches(message) && !sub.log.policies.mayHaveRemoved(message)
}

// owesAfterCrash reports whether a message would be owed if all changes since a tick were lost.
func (sub *subscriptionModel) owesAfterCrash(message *stored, durableTick int) bool {
	ticks, acked := sub.acks[message]
	covered := sub.covers(message) || sub.resetTick > durableTick && sub.beforeReset.covers(message)
	covered = covered && sub.matches(message)
	return covered && (!acked || ticks.first > durableTick) && !sub.log.policies.mayHaveRemoved(message)
}

// unfinished names a message that is still owed.
func (sub *subscriptionModel) unfinished() string {
	if !sub.exists {
		return fmt.Sprintf("%s of %s can't be created", sub.name, sub.log.name)
	}
	for _, message := range sub.log.from(sub.owedFrom) {
		if sub.owes(message) && sub.maxDeliver > 0 && sub.delivered[message] {
			sub.log.sim.Reached["given up"]++
		} else if sub.owes(message) {
			return fmt.Sprintf("%s of %s never gets sequence %d", sub.name, sub.log.name, message.sequence)
		}
	}
	return ""
}

// promiser is called before a request. Its result reports whether a successful answer is a promise, which it isn't
// if a reset may have overtaken the request.
func (sub *subscriptionModel) promiser() func(*load) bool {
	generation := sub.generation
	return func(l *load) bool { return l.isNewest() && sub.generation == generation && sub.resets == 0 }
}

// create runs a request that creates the subscription unless it exists, at the earliest or the latest message.
func (sub *subscriptionModel) create(l *load, atLatest bool, request func() error) error {
	m, promised := sub.log, sub.promiser()
	defer l.catchUp() // A load that is killed may have created it all the same, at its own first sequence.
	if err := request(); err != nil {
		return err
	}
	l.catchUp()
	if promised(l) && !sub.exists {
		// Any of the attempts so far may be the one that created it.
		sub.exists, sub.owedFrom = true, max(sub.owedFrom, m.highestStart)
		if atLatest {
			sub.owedFrom = m.end
		}
		sub.excuseRemoved()
		m.sim.Notef("%s of %s exists from %d", sub.name, m.name, sub.owedFrom)
	}
	return nil
}

// deliver checks one delivery of a message.
func (sub *subscriptionModel) deliver(l *load, message *stored) {
	s := sub.log.sim
	s.Notef("%s delivers %d to %s", l.node.Name, message.sequence, sub.name)
	if sub.done[message] && l.isNewest() {
		sub.log.failf("sequence %d returns to %s after it was durably acknowledged", message.sequence, sub.name)
	}
	if !sub.matches(message) {
		sub.log.failf("%s gets sequence %d, which its filter rejects", sub.name, message.sequence)
	}
	s.Reached["delivery"]++
	if sub.delivered[message] {
		s.Reached["redelivery"]++
	}
	sub.delivered[message] = true
}

// ack notes that messages are about to be acknowledged, and returns the function that takes the receipt.
func (sub *subscriptionModel) ack(l *load, promised func(*load) bool, messages []*stored) func(error) {
	s, tick := sub.log.sim, sub.log.sim.tick()
	for _, message := range messages {
		s.Notef("%s acks %d at %s", sub.name, message.sequence, l.node.Name)
		ticks, acked := sub.acks[message]
		if !acked {
			ticks.first = tick
		}
		sub.acks[message] = ackTicks{ticks.first, tick}
	}
	return func(err error) {
		if err != nil || !promised(l) {
			return
		}
		s.Reached["durable ack"]++
		for _, message := range messages {
			sub.done[message] = true
		}
	}
}

// reset runs a request that makes the subscription forget its acks, and reports whether that is a promise. The new
// reach must hold whether or not the request takes effect.
func (sub *subscriptionModel) reset(l *load, meanwhile reach, request func() error) bool {
	started, alone := sub.log.sim.tick(), sub.resets == 0
	sub.reach, sub.beforeReset, sub.resetTick = meanwhile, sub.reach, started
	clear(sub.done)
	sub.generation++
	sub.resets++
	generation := sub.generation
	defer func() { // This runs even if the node is killed.
		l.catchUp()
		sub.generation++
		sub.resets--
	}()
	if request() != nil || !l.isNewest() || !alone || sub.generation != generation {
		return false
	}
	l.catchUp()
	sub.resetTick = 0
	maps.DeleteFunc(sub.acks, func(_ *stored, ticks ackTicks) bool { return ticks.last < started })
	return true
}

// seek runs a request that moves the subscription to a sequence.
func (sub *subscriptionModel) seek(l *load, to int64, request func() error) {
	m := sub.log
	m.sim.Notef("%s of %s seeks to %d at %s", sub.name, m.name, to, l.node.Name)
	if !sub.reset(l, reach{sub.exists, max(sub.owedFrom, to)}, request) {
		return
	}
	sub.owedFrom = max(to, m.highestStart)
	sub.excuseRemoved()
	m.sim.Notef("%s of %s is at %d", sub.name, m.name, sub.owedFrom)
	for _, message := range m.between(0, to) {
		sub.done[message] = true
	}
	if rest := m.from(sub.owedFrom); len(rest) > 0 && sub.delivered[rest[0]] {
		m.sim.Reached["rewind"]++
	}
}

// remove runs a request that deletes the subscription.
func (sub *subscriptionModel) remove(l *load, request func() error) {
	sub.log.sim.Notef("%s of %s is removed at %s", sub.name, sub.log.name, l.node.Name)
	if sub.reset(l, reach{false, sub.owedFrom}, request) {
		sub.log.sim.Reached["removal of a subscription"]++
		sub.owedFrom = 0
	}
}
