package pulsar

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/broker/internal/outbox"
	"github.com/weir/weir/broker/internal/pulsar/wire"
)

const (
	// pausedPongInterval is how often the server sends a pong unasked while it isn't reading the client's pings.
	pausedPongInterval = 500 * time.Millisecond
	probePoll          = 10 * time.Millisecond
)

var (
	ping = wire.Encode(wire.TypePing, &wire.CommandPing{})
	pong = wire.Encode(wire.TypePong, &wire.CommandPong{})
)

// keepAlive watches a connection for signs of life, with one timer and no goroutine.
type keepAlive struct {
	conn    *conn
	started time.Time
	heard   atomic.Int64 // the age of the connection when bytes last arrived
	paused  atomic.Bool  // the broker isn't reading, so it can't tell whether the client is silent

	mu    sync.Mutex
	timer *time.Timer // nil unless running
	// read is how far the client had read at the last check, and readAt the age of the connection when it was last
	// seen to work through a backlog. It can't answer a ping before it is through.
	read   outbox.Progress
	readAt time.Duration
}

// Read reads from the socket. Any byte is a sign of life, even of a frame that is still arriving.
func (k *keepAlive) Read(b []byte) (int, error) {
	n, err := k.conn.socket.Read(b)
	if n > 0 {
		k.heard.Store(int64(time.Since(k.started)))
	}
	return n, err
}

func (k *keepAlive) start() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.timer = time.AfterFunc(pingAfter, k.check)
}

func (k *keepAlive) stop() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.timer != nil {
		k.timer.Stop()
		k.timer = nil
	}
}

// pause notes that the reader waits for the broker, until resume is called.
func (k *keepAlive) pause() (resume func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.paused.Store(true)
	k.timer.Reset(pausedPongInterval)
	return func() {
		k.heard.Store(int64(time.Since(k.started)))
		k.paused.Store(false)
	}
}

func (k *keepAlive) check() {
	k.mu.Lock()
	defer k.mu.Unlock()
	c, age := k.conn, time.Since(k.started)
	if c.out.Advanced(&k.read) {
		k.readAt = age
	}
	silence := age - max(time.Duration(k.heard.Load()), k.readAt)
	switch {
	case k.timer == nil:
	case c.out.Err() != nil:
		c.cancel() // A paused reader would not notice the error.
	case k.paused.Load():
		c.out.Send(pong)
		k.timer.Reset(pausedPongInterval)
	case silence >= dropAfter:
		c.logEnd(errkind.Internal.Errorf("the client has been silent for %v, and has not answered a ping", dropAfter))
		c.cancel()
	case silence >= pingAfter:
		c.out.Send(ping)
		k.timer.Reset(dropAfter - silence)
	default:
		k.timer.Reset(pingAfter - silence)
	}
}

// probe reports whether the client answers a ping, or is reading what is queued ahead of it.
func (k *keepAlive) probe(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	before := k.heard.Load()
	var read outbox.Progress
	k.conn.out.Send(ping)
	poll := time.NewTicker(probePoll)
	defer poll.Stop()
	// What was just sent is still on its way, even to a client that hangs. So progress counts only from a bit later.
	inFlight := time.NewTimer(probeTimeout / 5)
	defer inFlight.Stop()
	for k.heard.Load() == before {
		select {
		case <-inFlight.C:
			k.conn.out.Advanced(&read)
		case <-poll.C:
		case <-k.conn.ctx.Done():
			return false
		case <-ctx.Done():
			// A paused reader can't read the pong. But if the socket were closed, writing the ping would have
			// failed by now, so the client counts as alive.
			return k.paused.Load() || k.conn.out.Advanced(&read)
		}
	}
	return true
}
