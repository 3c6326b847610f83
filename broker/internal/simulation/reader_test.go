package simulation

import (
	"fmt"
	"time"

	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/dispatcher"
)

// This file has a Pulsar reader, which goes through a topic once in each round.

var readerEvents = []string{"read", "reader overtaken by a trim"}

type reader struct {
	log *logModel
	// next is the sequence from which it goes on after a reconnect.
	next int64
}

func (r *reader) start() {
	r.next = 0
	r.log.sim.startClient(r.log, time.Second, finishing, r.connect)
}

func (r *reader) unfinished() string {
	if unread := r.log.from(max(r.next, r.log.highestStart)); len(unread) > 0 {
		return fmt.Sprintf("the reader of %s never gets sequence %d", r.log.name, unread[0].sequence)
	}
	return ""
}

func (r *reader) connect(n *node, l *load) {
	if _, end := l.topic.View().Bounds(); end < r.next {
		return // This is a deposed owner, which would start the reader at its own end.
	}
	c := &reading{reader: r, load: l}
	ctx, cancel := n.timeout()
	defer cancel()
	handle, err := l.topic.Subscribe(ctx, topic.SubscribeOptions{
		Subscription: "reader", Type: dispatcher.Exclusive, Start: topic.Position{ID: l.topic.ID(r.next)},
	}, c)
	if err != nil {
		return
	}
	for !c.closed && n.sim.phase != stopped && !n.sim.Chance(0.1) {
		handle.Flow(1 + n.sim.Random.IntN(40))
		n.sleep(300 * time.Millisecond)
	}
	handle.Close(nil)
}

// reading is a reader on one connection.
type reading struct {
	connection
	*reader
	load *load
}

func (*reading) ActiveChanged(bool) {}
func (*reading) EndOfTopic()        {}

func (c *reading) Deliver(d topic.Delivery) bool {
	m, first := c.log, d.Entry.First()
	c.load.catchUp()
	c.load.node.Memory.Reads.Release(int64(len(d.Entry)))
	m.checkEntry(d.Entry)
	m.sim.Notef("%s gives %d to its reader", c.load.node.Name, first)
	if first < c.next || len(m.between(max(c.next, m.highestStart), first)) > 0 {
		m.failf("the reader gets sequence %d when %d is due", first, c.next)
	}
	m.sim.Reached["read"]++
	if len(m.between(c.next, first)) > 0 {
		m.sim.Reached["reader overtaken by a trim"]++
	}
	c.next = d.Entry.End()
	return true
}
