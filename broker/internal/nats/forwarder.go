package nats

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"sync"

	"github.com/weir/weir/broker/internal/nats/wire"
	"github.com/weir/weir/broker/internal/outbox"
)

// A node that is draining sends retireLine, and the other echoes it after its last request.
const retireID = "0"

var retireLine = []byte("UNSUB " + retireID + "\r\n")

// The states of a connection as the far end of a forwarder.
const (
	forwardingOff int32 = iota
	forwardingOn
	forwardingRetiring
)

// endForwarded handles a forwarder's UNSUB, which ends a pull, or with retireID all forwarding.
func (c *conn) endForwarded(id string) {
	if id == retireID {
		c.flushAndWait()
		c.forwarding.Store(forwardingOff)
		return
	}
	c.flush() // the pull must have begun
	c.cancelPulls(func(p *pull) bool { return string(p.inbox) == id })
}

// forwarder carries one connection's requests to another node, and the answers back.
//
// A request is a PUB with a number in the place of its reply subject, and each answer a MSG with
// that number as its sid. A pull has many answers, so either side ends one with UNSUB.
type forwarder struct {
	conn   *conn
	node   string
	socket net.Conn
	out    *outbox.Outbox
	pongs  chan struct{}
	dead   chan struct{}

	// Only the connection's reader uses these.
	lastID int64
	// unconfirmed says that requests were sent since waitReceived last ran.
	unconfirmed bool
	// lastCreation is the id of the last request to create a stream.
	lastCreation int64

	mu sync.Mutex
	// open holds the requests that await an answer, and is nil once the forwarder is dead. The far
	// end's limits on memory and pulls bound it.
	open    map[int64]forwarded
	retired bool
}

type forwarded struct {
	kind  kind
	reply []byte
	pull  *pull
}

func (c *conn) forwarderTo(ctx context.Context, node string) (*forwarder, error) {
	if f := c.forwarders[node]; f != nil && !f.isDead() {
		return f, nil
	}
	socket, err := c.server.dial(ctx, node, c.namespace)
	if err != nil {
		return nil, err
	}
	f := &forwarder{
		conn: c, node: node, socket: socket, out: c.server.config.Outboxes.New(socket),
		pongs: make(chan struct{}, 1), dead: make(chan struct{}), open: map[int64]forwarded{},
	}
	if c.forwarders == nil {
		c.forwarders = map[string]*forwarder{}
	}
	c.forwarders[node] = f
	c.server.workers.Go(f.serve)
	return f, nil
}

func (f *forwarder) isDead() bool {
	select {
	case <-f.dead:
		return true
	default:
		return false
	}
}

// forward sends requests, or none of them if it fails. It waits while the other node doesn't read.
func (f *forwarder) forward(requests []request) error {
	f.conn.large.beforeWaitingForNode()
	if err := f.out.WaitRoom(); err != nil {
		return err
	}
	b := newBuffer()
	defer b.free()
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.open == nil || f.retired {
		return fmt.Errorf("node %s, which served the stream, is gone or going", f.node)
	}
	var digits [20]byte
	for _, r := range requests {
		if len(r.Reply) > 0 {
			f.lastID++
			f.remember(f.lastID, forwarded{kind: r.kind, reply: bytes.Clone(r.Reply)})
			r.Reply = strconv.AppendInt(digits[:0], f.lastID, 10)
			if r.kind == apiRequest && bytes.HasPrefix(r.Subject, []byte(apiPrefix+"STREAM.CREATE.")) {
				f.lastCreation = f.lastID
			}
		}
		b.bytes = wire.AppendPub(b.bytes, &r.Message)
	}
	f.out.Send(b.bytes)
	f.unconfirmed = true
	return nil
}

// isCreatingStream reports whether a request to create a stream awaits its answer.
func (f *forwarder) isCreatingStream() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	_, open := f.open[f.lastCreation]
	return open
}

func (f *forwarder) remember(id int64, r forwarded) {
	if r.kind == pullRequest {
		r.pull = &pull{conn: f.conn, inbox: r.reply, cancel: func() {
			f.take(id, &wire.Op{Verb: wire.Unsub})
			f.out.Send(fmt.Appendf(nil, "UNSUB %d\r\n", id))
		}}
		f.conn.addPull(r.pull)
	} else if f.conn.role == forwardingPeer {
		f.conn.server.relaying.Add(1)
	}
	f.open[id] = r
}

// endsWith reports whether an operation is the last for the request.
func (r forwarded) endsWith(op *wire.Op) bool {
	switch r.kind {
	case pullRequest:
		return op.Verb == wire.Unsub
	case directBatchRequest:
		return isStatus(op.Header)
	default:
		return true
	}
}

// take returns the open request that an operation is for, and closes it unless more will follow.
func (f *forwarder) take(id int64, op *wire.Op) (forwarded, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	r, open := f.open[id]
	if open && r.endsWith(op) {
		delete(f.open, id)
		f.forget(r)
	}
	return r, open
}

func (f *forwarder) forget(r forwarded) {
	if r.kind == pullRequest {
		f.conn.removePull(r.pull)
	} else if f.conn.role == forwardingPeer {
		f.conn.server.relaying.Add(-1)
	}
}

// waitReceived returns once the other node has taken in all that was forwarded, or is gone.
func (f *forwarder) waitReceived() {
	if !f.unconfirmed {
		return
	}
	f.unconfirmed = false
	f.conn.large.beforeWaitingForNode()
	f.out.Send(pingLine)
	select {
	case <-f.pongs:
	case <-f.dead:
	case <-f.conn.server.ctx.Done():
	}
}

// serve passes answers on until the forwarder breaks, and then answers what is left itself.
func (f *forwarder) serve() {
	f.relay()
	f.out.Close(0)
	f.conn.server.removeLink(f.socket)
	f.mu.Lock()
	open := f.open
	f.open = nil
	f.mu.Unlock()
	close(f.dead)
	cause := fmt.Errorf("lost node %s, which serves the stream; the request may or may not have taken effect", f.node)
	for _, id := range slices.Sorted(maps.Keys(open)) {
		r := open[id]
		_ = f.conn.out.WaitRoom() // a closed outbox drops what follows
		tell := r.kind != pullRequest || r.pull.mustTell()
		if f.forget(r); tell {
			f.conn.answerFailure(r.kind, r.reply, cause)
		}
	}
}

func (f *forwarder) relay() {
	c := f.conn
	large := &arrival{conn: c, socket: f.socket}
	defer large.release()
	reader := &wire.Reader{Source: f.socket, MaxLine: maxPeerLine, MaxPayload: maxPeerPayload, ReadLarge: large.read}
	b := newBuffer()
	var op wire.Op
	for {
		ok, err := reader.Next(&op)
		if ok {
			b.bytes = f.handle(b.bytes, &op)
			continue
		}
		c.send(b.bytes)
		b.free()
		large.release()
		_ = c.out.WaitRoom() // a client that is gone still needs its PONG read
		if err != nil || reader.Fill() != nil {
			return
		}
		b = newBuffer()
	}
}

// handle appends to b what an operation of the other node means for the connection.
func (f *forwarder) handle(b []byte, op *wire.Op) []byte {
	switch {
	case op.Verb == wire.Unsub && string(op.SID) == retireID:
		f.mu.Lock()
		defer f.mu.Unlock()
		f.retired = true
		f.out.Send(retireLine)
		return b
	case op.Verb == wire.Ping:
		f.out.Send(pongLine)
		return b
	case op.Verb == wire.Pong:
		select {
		case f.pongs <- struct{}{}:
		default:
		}
		return b
	}
	id, _ := wire.Number(op.SID)
	r, open := f.take(id, op)
	switch {
	case !open:
		return b
	case op.Verb == wire.Unsub:
		return f.conn.appendPullEnd(b, r.reply, nil)
	case len(op.Reply) > 0: // a stored message, which keeps its own subject
		var space [2]*subscription
		return f.conn.appendFor(b, f.conn.listeners(space[:0], r.reply), &op.Message)
	case r.kind == pullRequest && bytes.Equal(op.Header, leadershipChange) && !r.pull.mustTell():
		return b
	}
	op.Subject = r.reply
	return f.conn.appendAnswer(b, &op.Message)
}
