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

// The states of a connection as the far end of a tunnel.
const (
	tunnelUnused int32 = iota
	tunnelInUse
	tunnelRetiring
)

// endForwarded is the far end's UNSUB: of a pull, or with retireID of the whole tunnel.
func (c *conn) endForwarded(id string) {
	if id == retireID {
		c.settle()
		c.tunnelState.Store(tunnelUnused)
		return
	}
	c.flush() // the pull must have begun
	c.cancelPulls(func(p *pull) bool { return string(p.inbox) == id })
}

// tunnel carries one connection's requests to another node, and the answers back.
//
// A request is a PUB with a number in the place of its reply subject, and each answer a MSG with
// that number as its sid. A pull has many answers, so either side ends one with UNSUB.
type tunnel struct {
	conn   *conn
	node   string
	socket net.Conn
	out    *outbox.Outbox
	pongs  chan struct{}
	dead   chan struct{}

	// Only the connection's reader uses these.
	lastID    int64
	unsettled bool
	// lastCreation is the id of the last request to create a stream.
	lastCreation int64

	mu sync.Mutex
	// open holds the requests that await an answer, and is nil once the tunnel is dead. The far
	// end's limits on memory and pulls bound it.
	open    map[int64]forwarded
	retired bool
}

type forwarded struct {
	kind  kind
	reply []byte
	pull  *pull
}

func (c *conn) tunnelTo(ctx context.Context, node string) (*tunnel, error) {
	if t := c.tunnels[node]; t != nil && !t.isDead() {
		return t, nil
	}
	socket, err := c.door.dial(ctx, node, false)
	if err != nil {
		return nil, err
	}
	t := &tunnel{
		conn: c, node: node, socket: socket, out: c.door.config.Outboxes.New(socket, func() {}),
		pongs: make(chan struct{}, 1), dead: make(chan struct{}), open: map[int64]forwarded{},
	}
	if c.tunnels == nil {
		c.tunnels = map[string]*tunnel{}
	}
	c.tunnels[node] = t
	c.door.workers.Go(t.serve)
	return t, nil
}

func (t *tunnel) isDead() bool {
	select {
	case <-t.dead:
		return true
	default:
		return false
	}
}

// forward sends requests, or none of them if it fails. It waits while the other node doesn't read.
func (t *tunnel) forward(requests []request) error {
	if err := t.out.WaitRoom(); err != nil {
		return err
	}
	b := newBuffer()
	defer b.free()
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.open == nil || t.retired {
		return fmt.Errorf("node %s, which served the stream, is gone or going", t.node)
	}
	var digits [20]byte
	for _, r := range requests {
		if len(r.Reply) > 0 {
			t.lastID++
			t.remember(t.lastID, forwarded{kind: r.kind, reply: bytes.Clone(r.Reply)})
			r.Reply = strconv.AppendInt(digits[:0], t.lastID, 10)
			if r.kind == apiRequest && bytes.HasPrefix(r.Subject, []byte(apiPrefix+"STREAM.CREATE.")) {
				t.lastCreation = t.lastID
			}
		}
		b.bytes = wire.AppendPub(b.bytes, &r.Message)
	}
	t.out.Send(b.bytes)
	t.unsettled = true
	return nil
}

// isCreatingStream reports whether a request to create a stream awaits its answer.
func (t *tunnel) isCreatingStream() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	_, open := t.open[t.lastCreation]
	return open
}

func (t *tunnel) remember(id int64, f forwarded) {
	if f.kind == pullRequest {
		f.pull = &pull{conn: t.conn, inbox: f.reply, cancel: func() {
			t.take(id, true)
			t.out.Send(fmt.Appendf(nil, "UNSUB %d\r\n", id))
		}}
		t.conn.addPull(f.pull)
	} else if t.conn.role == tunnelEnd {
		t.conn.door.relaying.Add(1)
	}
	t.open[id] = f
}

// take returns an open request, and closes it unless it is a pull that goes on.
func (t *tunnel) take(id int64, endPull bool) (forwarded, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	f, open := t.open[id]
	if open && (f.kind != pullRequest || endPull) {
		delete(t.open, id)
		t.forget(f)
	}
	return f, open
}

func (t *tunnel) forget(f forwarded) {
	if f.kind == pullRequest {
		t.conn.removePull(f.pull)
	} else if t.conn.role == tunnelEnd {
		t.conn.door.relaying.Add(-1)
	}
}

// settle returns once the other node has taken in all that was forwarded, or is gone.
func (t *tunnel) settle() {
	if !t.unsettled {
		return
	}
	t.unsettled = false
	t.out.Send(pingLine)
	select {
	case <-t.pongs:
	case <-t.dead:
	case <-t.conn.door.ctx.Done():
	}
}

// serve passes answers on until the tunnel breaks, and then answers what is left itself.
func (t *tunnel) serve() {
	t.relay()
	t.out.Close(0)
	t.conn.door.removeLink(t.socket)
	t.mu.Lock()
	open := t.open
	t.open = nil
	t.mu.Unlock()
	close(t.dead)
	cause := fmt.Errorf("lost node %s, which serves the stream; the request may or may not have taken effect", t.node)
	for _, id := range slices.Sorted(maps.Keys(open)) {
		_ = t.conn.out.WaitRoom() // a closed outbox drops what follows
		t.forget(open[id])
		t.conn.answerFailure(open[id].kind, open[id].reply, cause)
	}
}

func (t *tunnel) relay() {
	c := t.conn
	reader := &wire.Reader{Source: t.socket, MaxLine: maxPeerLine, MaxPayload: maxPeerPayload}
	b := newBuffer()
	var op wire.Op
	for {
		ok, err := reader.Next(&op)
		if ok {
			b.bytes = t.handle(b.bytes, &op)
			continue
		}
		c.send(b.bytes)
		b.free()
		_ = c.out.WaitRoom() // a client that is gone still needs its PONG read
		if err != nil || reader.Fill() != nil {
			return
		}
		b = newBuffer()
	}
}

// handle appends to b what an operation of the other node means for the connection.
func (t *tunnel) handle(b []byte, op *wire.Op) []byte {
	switch {
	case op.Verb == wire.Unsub && string(op.SID) == retireID:
		t.mu.Lock()
		defer t.mu.Unlock()
		t.retired = true
		t.out.Send(retireLine)
		return b
	case op.Verb == wire.Ping:
		t.out.Send(pongLine)
		return b
	case op.Verb == wire.Pong:
		select {
		case t.pongs <- struct{}{}:
		default:
		}
		return b
	}
	id, _ := wire.Number(op.SID)
	f, open := t.take(id, op.Verb == wire.Unsub)
	switch {
	case !open:
		return b
	case op.Verb == wire.Unsub:
		return t.conn.appendPullEnd(b, f.reply, nil)
	case len(op.Reply) > 0: // a stored message, which keeps its own subject
		var space [2]*subscription
		return t.conn.appendFor(b, t.conn.listeners(space[:0], f.reply), &op.Message)
	}
	op.Subject = f.reply
	return t.conn.appendAnswer(b, &op.Message)
}
