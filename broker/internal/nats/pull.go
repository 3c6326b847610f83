package nats

import (
	"bytes"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/broker/internal/jetstream"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/nats/wire"
	"github.com/weir/weir/broker/internal/outbox"
	"github.com/weir/weir/broker/internal/subject"
)

// maxPulls bounds the pulls of one connection that wait at one node.
const maxPulls = 16_384

var (
	idleHeartbeat    = wire.Status("100 Idle Heartbeat")
	leadershipChange = wire.Status("409 Leadership Change")
	serverShutdown   = wire.Status("409 Server Shutdown")
	consumerDeleted  = wire.Status("409 Consumer Deleted")
	noMessages       = wire.Status("404 No Messages")
)

// pull is a connection's pull that is waiting, here or behind a forwarder.
type pull struct {
	conn   *conn
	inbox  []byte
	cancel func()
	// number orders the pulls of a connection.
	number uint64

	// The rest is for a pull that waits here, and is guarded by the topic's lock.
	topic     *jetstream.Stream
	state     jetstream.Pull
	ackPrefix []byte
	turn      outbox.Turn
	// What it has been sent, as its client counts.
	messages, bytes int64
}

func parsePull(body []byte) (wire.PullRequest, error) {
	var r wire.PullRequest
	body = bytes.TrimSpace(body)
	if batch, isNumber := wire.Number(body); isNumber {
		r.Batch = int(batch)
	} else if decode(body, &r) != nil || r.Batch < 0 || r.MaxBytes < 0 {
		return r, errkind.BadRequest.Errorf("Bad Request")
	}
	if r.Expires < 0 { // from a client whose deadline passed as it asked
		r.Expires, r.Heartbeat = time.Nanosecond, 0
	}
	r.Batch = max(r.Batch, 1)
	if r.Heartbeat > r.Expires/2 && r.Expires > 0 {
		return r, errkind.BadRequest.Errorf("Bad Request - heartbeat value too large")
	}
	return r, nil
}

func (c *conn) startPull(q *streamQueue, m *wire.Message) error {
	request, err := parsePull(m.Payload)
	if err != nil {
		return err
	}
	names := m.Subject[len(pullPrefix):]
	_, consumer := subject.Cut(names)
	p := &pull{conn: c, inbox: bytes.Clone(m.Reply), topic: q.topic,
		ackPrefix: slices.Concat([]byte(ackPrefix), names, []byte("."))}
	p.state = jetstream.Pull{PullRequest: jetstream.PullRequest(request), Client: p}
	p.state.Full = func() bool { return c.out.Full(&p.turn) }
	p.state.Overhead = ackNumbersLength
	p.turn.Resume = func() { p.topic.ResumePull(&p.state) }
	p.cancel = func() { p.topic.CancelPull(&p.state) }
	if c.addPull(p) > maxPulls {
		err = errkind.PullLimit.Errorf("Exceeded MaxWaiting of a connection")
	} else {
		err = q.topic.StartPull(string(consumer), &p.state)
	}
	if err != nil {
		c.removePull(p)
	}
	return err
}

func (c *conn) addPull(p *pull) (count int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastPull++
	p.number, c.pulls[p] = c.lastPull, struct{}{}
	return len(c.pulls)
}

func (c *conn) removePull(p *pull) {
	c.out.Leave(&p.turn)
	c.mu.Lock()
	defer c.mu.Unlock()
	if delete(c.pulls, p); len(c.pulls) == 0 {
		c.toldThrough = nil
	}
}

// mustTell reports whether the client of a waiting pull has yet to be told of the leadership change that ends it.
//
// A client takes that status for the end of all its pulls to the inbox, and asks for a whole buffer again. Told twice,
// it would ask for more than it can hold, and drop messages that then wait for their ack_wait.
func (p *pull) mustTell() bool {
	c := p.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if p.number <= c.toldThrough[string(p.inbox)] {
		return false
	}
	if c.toldThrough == nil || len(c.toldThrough) >= maxPulls {
		c.toldThrough = map[string]uint64{}
	}
	c.toldThrough[string(p.inbox)] = c.lastPull
	return true
}

func (c *conn) waitingPulls() []*pull {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Keys(c.pulls))
}

func (c *conn) cancelPulls(unwanted func(*pull) bool) {
	for _, p := range c.waitingPulls() {
		if unwanted(p) {
			p.cancel()
			c.removePull(p)
		}
	}
}

// appendPullEnd appends the frames that end a pull. They include the status, unless that is nil.
func (c *conn) appendPullEnd(b, inbox, status []byte) []byte {
	if status != nil {
		b = c.appendAnswer(b, &wire.Message{Subject: inbox, Header: status})
	}
	if c.role == forwardingPeer {
		b = append(append(append(b, "UNSUB "...), inbox...), "\r\n"...)
	}
	return b
}

func (c *conn) endPull(inbox, status []byte) { c.send(c.appendPullEnd(nil, inbox, status)) }

// Size implements jetstream.PullClient.
func (p *pull) Size(m *message.Message) int {
	var space [256]byte
	return len(m.Subject) + len(p.ackPrefix) + len(wire.AppendHeader(space[:0], m)) + len(m.Payload)
}

// Deliver implements jetstream.PullClient.
func (p *pull) Deliver(run jetstream.Run) (writable bool) {
	c, b := p.conn, newBuffer()
	defer b.free()
	var listenerSpace [2]*subscription
	var stampSpace [20]byte
	var replySpace, headerSpace [256]byte
	listeners := c.listeners(listenerSpace[:0], p.inbox)
	stamp, prefix := strconv.AppendInt(stampSpace[:0], run.Time.UnixNano(), 10), append(replySpace[:0], p.ackPrefix...)
	for i := range run.Messages {
		stored := &run.Messages[i]
		m := wire.Message{
			Subject: stored.Subject, Reply: appendAckNumbers(prefix, &run, i, stamp),
			Header: wire.AppendHeader(headerSpace[:0], stored), Payload: stored.Payload,
		}
		for j := range listeners {
			if len(b.bytes) >= maxPooledBuffer/2 {
				c.deliverStored(b)
			}
			b.bytes = c.appendFor(b.bytes, listeners[j:j+1], &m)
		}
		p.bytes += int64(m.Size())
	}
	p.messages += int64(len(run.Messages))
	writable = c.deliverStored(b)
	if !writable {
		c.out.Wait(&p.turn)
	}
	return writable
}

// deliverStored queues a buffer's frames, which are deliveries of a pull or a push consumer, and empties the buffer.
//
// Frames may take many times the memory of the entry that was read for them. Once they have filled Reads twice over
// they are no longer charged to it, and then the outbox spills them as they come.
func (c *conn) deliverStored(b *buffer) (writable bool) {
	frames, reads := b.bytes, c.server.config.Topics.Env().Memory.Reads
	charge := int64(len(frames))
	if reads.Used() > 2*reads.Limit() && !c.out.Writable() {
		charge = 0
	}
	reads.Force(charge)
	if cap(frames) > maxPooledBuffer { // It won't be used again, so it needs no copy.
		b.bytes = nil
		return c.out.Deliver(charge, nil, frames)
	}
	b.bytes = frames[:0]
	return c.out.Deliver(charge, frames)
}

// Heartbeat implements jetstream.PullClient.
func (p *pull) Heartbeat() { p.conn.sendStatus(p.inbox, idleHeartbeat) }

// End implements jetstream.PullClient. Clients keep count of what they have asked for, so a status
// must say exactly how much of that won't come.
func (p *pull) End(reason jetstream.PullEnd) {
	messages, size := int64(p.state.Batch)-p.messages, max(p.state.MaxBytes-p.bytes, 0)
	withRemainder := func(status string) []byte {
		return wire.Status(status,
			message.Property{Name: "Nats-Pending-Messages", Value: strconv.FormatInt(messages, 10)},
			message.Property{Name: "Nats-Pending-Bytes", Value: strconv.FormatInt(size, 10)})
	}
	var status []byte
	switch {
	case reason == jetstream.PullFilled && size > 0:
		status = withRemainder("409 Batch Completed")
	case reason == jetstream.PullOutOfBytes:
		status = withRemainder("409 Message Size Exceeds MaxBytes")
	case reason == jetstream.PullDry && p.messages == 0:
		status = noMessages
	case reason == jetstream.PullDry, reason == jetstream.PullExpired:
		status = withRemainder("408 Request Timeout")
	case reason == jetstream.PullUnpinned:
		status = withRemainder("423 Nats-Wrong-Pin-Id")
	case reason == jetstream.PullInterrupted && p.conn.server.stopping.Load() && p.conn.server.clusterInfo() == nil:
		status = serverShutdown // No other node will serve it, so its client asks again once it has reconnected.
	case reason == jetstream.PullInterrupted && p.mustTell():
		status = leadershipChange
	case reason == jetstream.PullConsumerDeleted:
		status = consumerDeleted
	}
	p.conn.removePull(p)
	p.conn.endPull(p.inbox, status)
}

var _ jetstream.Addressed = (*pull)(nil)

// Address implements jetstream.Addressed. For a forwarded pull it names the node through which that came, since a
// forwarder doesn't pass its client's address on.
func (p *pull) Address() string {
	if p.conn.fromPeer {
		return "through node " + p.conn.options.Node
	}
	return p.conn.socket.RemoteAddr().String()
}
