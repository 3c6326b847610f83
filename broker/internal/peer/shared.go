package peer

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/hashicorp/yamux"
)

const (
	// sharedSince is the cluster version from which raw streams share connections.
	sharedSince = 2
	// streamWindow is how much of one stream the receiving node holds unread. Then its writer waits.
	streamWindow = 256 << 10
	// A shared connection is pinged every pingEvery, and closed if a ping takes longer than pingTimeout.
	pingEvery   = time.Second
	pingTimeout = 10 * time.Second
)

// The answering end begins each stream with one of these bytes.
const (
	streamRefused byte = iota
	streamAccepted
)

// sharedConn is the dialling end of the connection that carries one node's streams of one channel to another.
type sharedConn struct {
	dialled chan struct{} // is closed once session or err is set
	session *yamux.Session
	err     error
	// abandoned is closed when the connection is to get no more streams.
	abandoned chan struct{}
}

func sessionConfig() *yamux.Config {
	config := yamux.DefaultConfig()
	config.MaxStreamWindowSize = streamWindow
	config.KeepAliveInterval, config.ConnectionWriteTimeout = pingEvery, pingTimeout
	config.StreamOpenTimeout = 0  // dialShared has its own, which spares the other streams
	config.LogOutput = io.Discard // the users of the streams report failures
	return config
}

func (t *Transport) sharesConnections() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.versions.Min >= sharedSince
}

// dialShared opens a stream on the route's connection.
func (t *Transport) dialShared(ctx context.Context, r route) (net.Conn, error) {
	for isRetry := false; ; isRetry = true {
		shared, err := t.sharedConn(ctx, r)
		if err != nil {
			return nil, err
		}
		s, err := openStream(ctx, shared.session)
		if err == nil {
			return s, nil
		}
		// A connection that hangs may take long to fail, while a new one would work at once.
		broken := shared.session.IsClosed() || errors.Is(err, yamux.ErrStreamsExhausted)
		if broken || errors.Is(err, ErrTimeout) {
			t.abandon(r, shared)
		}
		if !broken || isRetry {
			return nil, fmt.Errorf("node %s, channel %q: %w", r.node, r.channel, err)
		}
	}
}

// sharedConn returns the route's connection. Callers that find none wait for the same dial.
func (t *Transport) sharedConn(ctx context.Context, r route) (*sharedConn, error) {
	t.mu.Lock()
	if t.ctx.Err() != nil {
		t.mu.Unlock()
		return nil, errClosed
	}
	shared := t.shared[r]
	if shared == nil {
		shared = &sharedConn{dialled: make(chan struct{}), abandoned: make(chan struct{})}
		t.shared[r] = shared
		t.workers.Go(func() { t.runShared(r, shared) })
	}
	t.mu.Unlock()
	select {
	case <-shared.dialled:
		return shared, shared.err
	case <-ctx.Done():
		return nil, fmt.Errorf("cannot reach node %s: %w", r.node, ctx.Err())
	}
}

// runShared dials a connection, and keeps it until it breaks, or is abandoned and has lost its last stream.
func (t *Transport) runShared(r route, shared *sharedConn) {
	c, err := t.dial(t.ctx, r, true)
	if err == nil {
		defer c.Close()
		shared.session, err = yamux.Client(&joiningWriter{Conn: c}, sessionConfig())
	}
	if shared.err = err; err != nil {
		t.abandon(r, shared)
		close(shared.dialled)
		return
	}
	close(shared.dialled)
	defer shared.session.Close()
	select {
	case <-shared.abandoned:
	case <-shared.session.CloseChan():
		t.abandon(r, shared)
	}
	for open := true; open; {
		open = !shared.session.IsClosed() && t.sleep(pingEvery) && shared.session.NumStreams() > 0
	}
}

func (t *Transport) abandon(r route, shared *sharedConn) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.shared[r] == shared {
		delete(t.shared, r)
		close(shared.abandoned)
	}
}

// openStream returns a stream once the other end has accepted it. Until then nothing is sent on it, so that a
// failure has had no effect.
func openStream(ctx context.Context, session *yamux.Session) (net.Conn, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, handshakeTimeout, ErrTimeout)
	defer cancel()
	type result struct {
		stream net.Conn
		err    error
	}
	done := make(chan result)
	go func() { // yamux takes no context
		s, err := awaitAcceptance(ctx, session)
		select {
		case done <- result{s, err}:
		case <-ctx.Done():
			if err == nil {
				s.Close()
			}
		}
	}()
	select {
	case r := <-done:
		return r.stream, r.err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func awaitAcceptance(ctx context.Context, session *yamux.Session) (net.Conn, error) {
	inner, err := session.OpenStream()
	if err != nil {
		return nil, err
	}
	s := &sharedStream{Stream: inner}
	stop := context.AfterFunc(ctx, func() { s.Close() })
	var answer [1]byte
	_, err = io.ReadFull(s, answer[:])
	switch {
	case !stop():
		err = context.Cause(ctx)
	case err == nil && answer[0] == streamAccepted:
		return s, nil
	case err == nil:
		err = errors.New("refused: the node does not serve the channel")
	}
	s.Close()
	return nil, err
}

// serveShared is the answering end of a shared connection.
func (t *Transport) serveShared(c *conn, channel Channel) {
	defer c.Close()
	session, err := yamux.Server(&joiningWriter{Conn: c}, sessionConfig())
	if err != nil {
		t.logRefusal(c.socket, err)
		return
	}
	defer session.Close()
	for {
		inner, err := session.AcceptStream()
		if err != nil {
			return
		}
		t.workers.Go(func() {
			s, l, answer := &sharedStream{Stream: inner}, t.listener(channel), streamAccepted
			if l.ctx.Err() != nil {
				answer = streamRefused
			}
			if _, err := s.Write([]byte{answer}); err != nil || answer == streamRefused {
				s.Close()
				return
			}
			l.offer(s)
		})
	}
}

// joiningWriter sends the header of a data frame together with its body. Yamux writes them one after the other, which
// would double the system calls and the packets.
type joiningWriter struct {
	net.Conn
	frame []byte // the header that waits for its body
}

func (w *joiningWriter) Write(p []byte) (int, error) {
	const headerSize, typeAt, lengthAt, typeData = 12, 1, 8, 0 // from yamux's specification
	switch {
	case len(w.frame) > 0:
		whole := append(w.frame, p...) //nolint:gocritic // the buffer is kept on the next line
		w.frame = whole[:0]
		if _, err := w.Conn.Write(whole); err != nil {
			return 0, err
		}
	case len(p) == headerSize && p[typeAt] == typeData && binary.BigEndian.Uint32(p[lengthAt:]) > 0:
		w.frame = append(w.frame, p...)
	default:
		return w.Conn.Write(p)
	}
	return len(p), nil
}
