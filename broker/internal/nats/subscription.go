package nats

import (
	"bytes"
	"sync"
	"sync/atomic"

	"github.com/weir/weir/broker/internal/auth"
	"github.com/weir/weir/broker/internal/nats/wire"
	"github.com/weir/weir/broker/internal/subject"
)

const (
	// maxSubscriptions bounds the core subscriptions of one client.
	maxSubscriptions = 100_000
	// maxListeners bounds the copies of an answer or a pulled message, which are all made at once.
	maxListeners = 16
)

// subscription is a core subscription of a client, or the interest of a whole node behind a route.
type subscription struct {
	conn *conn
	sid  string
	interestKey
	// It ends once it has had max messages, if max is set.
	delivered, max atomic.Int64
}

// take reports whether the subscription wants one more message, and counts it.
func (s *subscription) take() bool {
	delivered, limit := s.delivered.Add(1), s.max.Load()
	if delivered == limit {
		go s.conn.drop(s) // the caller may hold a topic's lock
	}
	return limit == 0 || delivered <= limit
}

func (c *conn) subscribe(op *wire.Op) {
	s := &subscription{conn: c, sid: string(op.SID), interestKey: interestKey{string(op.Subject), string(op.Queue)}}
	var refusal wire.Error
	c.mu.Lock()
	isNew := c.subscriptions[s.sid] == nil
	switch {
	case !subject.ValidFilter(s.filter):
		refusal = "Invalid Subject"
	case c.role == client && len(c.subscriptions) >= maxSubscriptions:
		refusal = "maximum subscriptions exceeded"
	case isNew:
		c.subscriptions[s.sid] = s
		c.inboxes.Add(s.filter, s)
	}
	c.mu.Unlock()
	if refusal != "" {
		c.refuse(refusal)
		return
	}
	if c.acknowledgeLine(); isNew && c.access.has(auth.Consume) {
		c.door.interests.add(s)
	}
}

func (c *conn) unsubscribe(sid string, after int64) {
	if c.role == tunnelEnd && sid == retireID {
		c.settle()
		c.tunnelState.Store(tunnelUnused)
		return
	} else if c.role == tunnelEnd {
		c.cancelPulls(func(p *pull) bool { return string(p.inbox) == sid })
		return
	}
	c.mu.Lock()
	s := c.subscriptions[sid]
	c.mu.Unlock()
	if s != nil {
		if s.max.Store(after); s.delivered.Load() >= after {
			c.drop(s)
		}
	}
}

// drop ends a subscription, and the pulls that nobody would hear any more.
func (c *conn) drop(s *subscription) {
	c.mu.Lock()
	if c.subscriptions[s.sid] == s {
		delete(c.subscriptions, s.sid)
		c.inboxes.Remove(s.filter, s)
	}
	c.mu.Unlock()
	c.door.interests.remove(s)
	c.cancelPulls(func(p *pull) bool { return !c.listensTo(p.inbox) })
}

// listeners returns the connection's own subscriptions to an inbox. It uses found, which is empty, for room.
func (c *conn) listeners(found []*subscription, inbox []byte) []*subscription {
	if c.role == tunnelEnd {
		// The far end knows its subscriptions, and wants to hear which request this answers.
		return append(found, &subscription{conn: c, sid: string(inbox)})
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	found = c.inboxes.AppendMatches(found, inbox)
	return found[max(len(found)-maxListeners, 0):] // the closest matches come last
}

func (c *conn) listensTo(inbox []byte) bool { return len(c.listeners(nil, inbox)) > 0 }

// appendMsg appends a delivery in the form that the connection understands.
func (c *conn) appendMsg(b []byte, sid string, m *wire.Message) []byte {
	if len(m.Header) > 0 && !c.options.Headers {
		return wire.AppendMsg(b, sid, &wire.Message{Subject: m.Subject, Reply: m.Reply, Payload: m.Payload})
	}
	return wire.AppendMsg(b, sid, m)
}

func (c *conn) appendFor(b []byte, listeners []*subscription, m *wire.Message) []byte {
	for _, s := range listeners {
		if s.take() {
			b = c.appendMsg(b, s.sid, m)
		}
	}
	return b
}

// appendAnswer appends the answer to one of the connection's requests, whose reply subject is
// m.Subject. If the connection doesn't listen there itself, the answer goes to whoever does.
func (c *conn) appendAnswer(b []byte, m *wire.Message) []byte {
	if len(m.Subject) == 0 {
		return b
	}
	if c.role == tunnelEnd {
		return wire.AppendMsg(b, string(m.Subject), m)
	}
	if !c.options.NoResponders && bytes.Equal(m.Header, noResponders) {
		return b // a client that hasn't asked for this status would take it for success
	}
	var space [2]*subscription
	listeners := c.listeners(space[:0], m.Subject)
	if len(listeners) == 0 && len(m.Header) == 0 && c.access.has(auth.Produce) && subject.Valid(m.Subject) {
		new(router).deliver(c.door, nil, m)
	}
	return c.appendFor(b, listeners, m)
}

func (c *conn) sendAnswer(reply, payload []byte) {
	c.send(c.appendAnswer(nil, &wire.Message{Subject: reply, Payload: payload}))
}

func (c *conn) sendStatus(reply, status []byte) {
	c.send(c.appendAnswer(nil, &wire.Message{Subject: reply, Header: status}))
}

func (c *conn) send(frames []byte) {
	if len(frames) > 0 {
		c.out.Send(frames)
	}
}

// maxPooledBuffer keeps the buffer of one large message from living on.
const maxPooledBuffer = 256 << 10

// buffer is where frames are put together before an outbox copies them.
type buffer struct{ bytes []byte }

var buffers = sync.Pool{New: func() any { return new(buffer) }}

func newBuffer() *buffer { return buffers.Get().(*buffer) }

func (b *buffer) free() {
	if b.bytes = b.bytes[:0]; cap(b.bytes) <= maxPooledBuffer {
		buffers.Put(b)
	}
}
