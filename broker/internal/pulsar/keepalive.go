package pulsar

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/broker/internal/pulsar/wire"
)

const (
	// heldBeat is how often a client whose pings aren't being read is sent a pong all the same.
	heldBeat  = 500 * time.Millisecond
	probePoll = 10 * time.Millisecond
)

var (
	ping = wire.Encode(wire.TypePing, &wire.CommandPing{})
	pong = wire.Encode(wire.TypePong, &wire.CommandPong{})
)

// keepAlive watches a connection for signs of life, with one timer and no goroutine.
type keepAlive struct {
	conn  *conn
	born  time.Time
	heard atomic.Int64 // the age of the connection when bytes last arrived
	held  atomic.Bool  // the broker isn't reading, so silence says nothing

	mu    sync.Mutex
	timer *time.Timer // nil unless running
}

// Read reads from the socket. Any byte is a sign of life, even of a frame that is still arriving.
func (k *keepAlive) Read(b []byte) (int, error) {
	n, err := k.conn.socket.Read(b)
	if n > 0 {
		k.heard.Store(int64(time.Since(k.born)))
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

// hold marks a time in which the reader waits for the broker.
func (k *keepAlive) hold() (resume func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.held.Store(true)
	k.timer.Reset(heldBeat)
	return func() {
		k.heard.Store(int64(time.Since(k.born)))
		k.held.Store(false)
	}
}

func (k *keepAlive) check() {
	k.mu.Lock()
	defer k.mu.Unlock()
	c, held := k.conn, k.held.Load()
	switch silence := time.Since(k.born) - time.Duration(k.heard.Load()); {
	case k.timer == nil:
	case c.out.Err() != nil:
		c.cancel() // A reader that is held would not notice.
	case held:
		c.out.Send(pong)
		k.timer.Reset(heldBeat)
	case silence >= dropAfter:
		c.logEnd(refuse(wire.ServerError_UnknownError, "the client has been silent for %v, and has not answered a ping", dropAfter))
		c.cancel()
	case silence >= pingAfter:
		c.out.Send(ping)
		k.timer.Reset(dropAfter - silence)
	default:
		k.timer.Reset(pingAfter - silence)
	}
}

// probe reports whether the client answers a ping.
func (k *keepAlive) probe(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	before := k.heard.Load()
	k.conn.out.Send(ping)
	poll := time.NewTicker(probePoll)
	defer poll.Stop()
	for k.heard.Load() == before {
		select {
		case <-poll.C:
		case <-k.conn.ctx.Done():
			return false
		case <-ctx.Done():
			// Its answer can't be read while it is held, but by now a closed socket has refused the ping.
			return k.held.Load()
		}
	}
	return true
}
