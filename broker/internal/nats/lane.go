package nats

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/balance"
	"github.com/weir/weir/broker/internal/jetstream"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/nats/wire"
	"github.com/weir/weir/broker/internal/subject"
)

const (
	apiPrefix  = "$JS.API."
	ackPrefix  = "$JS.ACK."
	pullPrefix = apiPrefix + "CONSUMER.MSG.NEXT."

	// holdLimit is how long requests wait for a stream that nobody serves. It is under the clients'
	// timeout, which would hide the cause. Then, for refusalPause, they don't wait at all, so that
	// one broken stream can't keep a connection's reader from the rest.
	holdLimit    = 4500 * time.Millisecond
	refusalPause = 500 * time.Millisecond
	retryPause   = 10 * time.Millisecond
	// spareLanes is how many lanes a connection keeps beyond one for each stream.
	spareLanes = 64
)

// kind is what a request wants of a stream.
type kind uint8

const (
	publishRequest kind = iota
	ackRequest
	pullRequest
	apiRequest
)

// request aliases the buffer of its connection's reader.
type request struct {
	kind kind
	wire.Message
}

type requestList struct{ all []request }

var requestLists = sync.Pool{New: func() any { return new(requestList) }}

// lane is the way from one connection to one stream, which need not exist.
type lane struct {
	stream    string
	name      naming.Topic
	ackPrefix []byte // of the JSON that acknowledges a publish
	waiting   *requestList

	// The way holds while catalog is the door's. Without a tunnel, the stream is served here.
	catalog *catalog
	tunnel  *tunnel
	topic   *jetstream.Stream // nil until a request needs it

	// Requests wait for a stream until holdUntil. After that they get refusal, until refuseUntil.
	holdUntil   time.Time
	refusal     error
	refuseUntil time.Time
}

type lanes struct {
	byStream map[string]*lane
	last     *lane
	busy     []*lane
}

// capture puts a message into the lane of the stream that it concerns, if there is one.
func (c *conn) capture(m *wire.Message) bool {
	if rest, ok := bytes.CutPrefix(m.Subject, []byte(ackPrefix)); ok {
		return c.captureAck(rest, m)
	} else if rest, ok = bytes.CutPrefix(m.Subject, []byte(pullPrefix)); ok {
		stream, _ := subject.Cut(rest)
		return len(m.Reply) == 0 || !c.listensTo(m.Reply) || enqueue(c, stream, pullRequest, m)
	} else if bytes.HasPrefix(m.Subject, []byte(apiPrefix)) {
		c.captureAPI(m)
		return true
	}
	stream := c.door.streamOf(m.Subject, c.role == tunnelEnd)
	if stream != nil && stream.NoAck && c.role == client {
		m.Reply = nil
	}
	return stream != nil && enqueue(c, stream.Name, publishRequest, m)
}

// enqueue reports whether a stream could have that name.
func enqueue[T string | []byte](c *conn, stream T, k kind, m *wire.Message) bool {
	l := c.lanes.last
	if l == nil || l.stream != string(stream) {
		if l = c.lane(string(stream)); l == nil {
			return false
		}
	}
	if l.waiting == nil {
		l.waiting, c.lanes.busy = requestLists.Get().(*requestList), append(c.lanes.busy, l)
	}
	l.waiting.all = append(l.waiting.all, request{k, *m})
	return true
}

func (c *conn) lane(stream string) *lane {
	l := c.lanes.byStream[stream]
	if l == nil {
		name, err := jetstream.TopicOf(stream)
		if err != nil {
			return nil
		}
		if len(c.lanes.byStream) == 0 || len(c.lanes.byStream) > len(c.door.catalog.Load().streams)+spareLanes {
			c.settle() // a new lane wouldn't know what the old one still has on its way
			c.lanes.byStream = map[string]*lane{}
		}
		l = &lane{stream: stream, name: name, ackPrefix: slices.Concat([]byte(`{"stream":`), mustJSON(stream), []byte(`,"seq":`))}
		c.lanes.byStream[stream] = l
	}
	c.lanes.last = l
	return l
}

// flush empties the lanes. It waits while a stream moves, loads or has no memory to spare.
func (c *conn) flush() {
	for _, l := range c.lanes.busy {
		c.empty(l, l.waiting.all)
		clear(l.waiting.all)
		l.waiting.all = l.waiting.all[:0]
		requestLists.Put(l.waiting)
		l.waiting = nil
	}
	clear(c.lanes.busy)
	c.lanes.busy = c.lanes.busy[:0]
}

// settle returns once all that the connection has sent has reached the streams' owners.
func (c *conn) settle() {
	c.flush()
	for _, t := range c.tunnels {
		t.settle()
	}
}

// empty serves, forwards or refuses each request, in order.
func (c *conn) empty(l *lane, todo []request) {
	l.holdUntil = time.Time{}
	for len(todo) > 0 {
		if l.refusal != nil && time.Now().Before(l.refuseUntil) {
			c.fail(l, todo, l.refusal)
			return
		}
		count, err := c.attempt(l, todo)
		if isRefusal(err) {
			c.fail(l, todo[:count], err)
		} else if err != nil {
			c.hold(l, err)
			continue
		}
		todo, l.refusal, l.holdUntil = todo[count:], nil, time.Time{}
	}
}

// hold waits a moment for a stream that can't be reached, or gives up on it.
func (c *conn) hold(l *lane, cause error) {
	l.catalog = nil
	isolated := errors.Is(cause, balance.ErrIsolated)
	if isolated {
		c.out.Close(0) // the client will try another node
	}
	if isolated || c.door.ctx.Err() != nil || time.Until(l.deadline()) < retryPause {
		l.refusal, l.refuseUntil = cause, time.Now().Add(refusalPause)
		return
	}
	time.Sleep(retryPause)
}

// deadline starts the clock of the request at the head of the lane, unless it is running.
func (l *lane) deadline() time.Time {
	if l.holdUntil.IsZero() {
		l.holdUntil = time.Now().Add(holdLimit)
	}
	return l.holdUntil
}

// attempt serves or forwards as many of the first requests as go together. After an error none has
// had any effect: a refusal is the answer to all of them, and anything else is worth another attempt.
func (c *conn) attempt(l *lane, todo []request) (count int, err error) {
	if current := c.door.catalog.Load(); l.catalog != current || l.tunnel != nil && l.tunnel.isDead() {
		if err := c.findOwner(l); err != nil {
			return 1, err
		}
		l.catalog = current
	}
	switch {
	case l.tunnel != nil:
		return len(todo), l.tunnel.forward(todo)
	case todo[0].kind == apiRequest:
		return 1, c.serveAPI(l, &todo[0].Message)
	case l.topic == nil:
		ctx, cancel := context.WithDeadline(c.door.ctx, l.deadline())
		defer cancel()
		if l.topic, err = c.door.config.Streams.Open(ctx, l.name); err != nil {
			return 1, err
		}
	}
	switch todo[0].kind {
	case publishRequest:
		return c.store(l, todo)
	case ackRequest:
		return c.acknowledge(l, todo)
	default:
		return 1, c.startPull(l, &todo[0].Message)
	}
}

func (c *conn) findOwner(l *lane) error {
	ctx, cancel := context.WithDeadline(c.door.ctx, l.deadline())
	defer cancel()
	owner, err := c.door.config.Cluster.Owner(ctx, l.name, c.role == tunnelEnd)
	var next *tunnel
	if err == nil && owner != c.door.config.Self.Name {
		next, err = c.tunnelTo(ctx, owner)
	}
	if err != nil {
		return err
	}
	if l.tunnel != nil && l.tunnel != next {
		l.tunnel.settle() // what the former owner passes on must not be overtaken
	}
	l.tunnel, l.topic = next, nil
	return nil
}

// fail answers requests that had no effect.
func (c *conn) fail(l *lane, requests []request, cause error) {
	for i := range requests {
		switch r := &requests[i]; {
		case r.kind == publishRequest && len(r.Reply) == 0:
			c.warnUnstored(l, cause)
		case r.kind == pullRequest && cause == l.refusal: //nolint:errorlint // this very failure, not one like it
			// Its client will ask again at once.
			reply := bytes.Clone(r.Reply)
			time.AfterFunc(refusalPause, func() { c.answerFailure(pullRequest, reply, cause) })
		default:
			c.answerFailure(r.kind, r.Reply, cause)
		}
	}
}

// warnUnstored reports a failed publish whose sender asked for no answer.
func (c *conn) warnUnstored(l *lane, cause error) {
	c.door.warn("can't store a NATS message that has no reply subject", zap.String("stream", l.stream), zap.Error(cause))
}
