package peer

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/yamux"
)

// shrinkAfter is how long after a read a stream gives up its buffer, if that is empty.
const shrinkAfter = time.Second

// sharedStream makes a stream of yamux behave as a socket does. Yamux's own Close may block, and ends only the writing.
type sharedStream struct {
	*yamux.Stream
	reading    sync.Mutex // keeps what Close discards from a Read that is still running
	willShrink atomic.Bool

	mu     sync.Mutex // keeps a new deadline from undoing those that Close sets
	closed atomic.Bool
}

func (s *sharedStream) Read(p []byte) (int, error) {
	s.reading.Lock()
	defer s.reading.Unlock()
	if s.closed.Load() {
		return 0, net.ErrClosed
	}
	n, err := s.Stream.Read(p)
	if n > 0 && !s.willShrink.Swap(true) {
		time.AfterFunc(shrinkAfter, func() {
			s.willShrink.Store(false)
			s.Shrink()
		})
	}
	return n, s.socketError(err)
}

func (s *sharedStream) Write(p []byte) (int, error) {
	if s.closed.Load() {
		return 0, net.ErrClosed
	}
	n, err := s.Stream.Write(p)
	return n, s.socketError(err)
}

func (s *sharedStream) socketError(err error) error {
	switch {
	case err != nil && s.closed.Load():
		return net.ErrClosed
	case errors.Is(err, yamux.ErrTimeout):
		return os.ErrDeadlineExceeded
	}
	return err
}

// CloseWrite ends one direction, as a relay needs.
func (s *sharedStream) CloseWrite() error { return s.Stream.Close() }

// Close never blocks. The other end still reads all that was written, and what it sends from now on is discarded.
func (s *sharedStream) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed.Swap(true) {
		return nil
	}
	_ = s.Stream.SetDeadline(time.Unix(1, 0)) // It wakes Read and Write, and can't fail.
	go s.finish()
	return nil
}

// finish ends when the other end closes too, when the connection breaks, or at yamux's StreamCloseTimeout.
func (s *sharedStream) finish() {
	_ = s.Stream.Close()
	s.reading.Lock()
	_ = s.Stream.SetReadDeadline(time.Time{})
	s.reading.Unlock()
	_, _ = io.Copy(io.Discard, s.Stream)
}

func (s *sharedStream) SetDeadline(t time.Time) error { return s.whileOpen(s.Stream.SetDeadline, t) }

func (s *sharedStream) SetReadDeadline(t time.Time) error {
	return s.whileOpen(s.Stream.SetReadDeadline, t)
}

func (s *sharedStream) SetWriteDeadline(t time.Time) error {
	return s.whileOpen(s.Stream.SetWriteDeadline, t)
}

func (s *sharedStream) whileOpen(set func(time.Time) error, t time.Time) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed.Load() {
		return net.ErrClosed
	}
	return set(t)
}
