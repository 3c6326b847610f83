package peer

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/broker/internal/gate"
)

// streamPair is two nodes at a cluster version, of which b listens for NATS.
type streamPair struct {
	testing.TB
	a, b     *Transport
	listener net.Listener
}

func newStreamPair(t testing.TB, version int, secret string, limitOfA, limitOfB int64) streamPair {
	a, b := pair(t, Config{Secret: secret, Sockets: &gate.Sockets{Limit: limitOfA}},
		Config{Secret: secret, Sockets: &gate.Sockets{Limit: limitOfB}})
	a.RequireVersion(version)
	b.RequireVersion(version)
	return streamPair{t, a, b, b.Listen(NATS)}
}

func (p streamPair) open() (near, far net.Conn) {
	p.Helper()
	near, err := p.a.Dial(p.Context(), "b", NATS)
	if err == nil {
		far, err = p.listener.Accept()
	}
	if err != nil {
		p.Fatal(err)
	}
	p.Cleanup(func() { near.Close(); far.Close() })
	return near, far
}

func (p streamPair) await(what string, condition func() bool) {
	p.Helper()
	for deadline := time.Now().Add(testTimeout); !condition(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			p.Fatal("timed out waiting until", what)
		}
	}
}

func TestStreamsShareOneSocketAndKeepTheirBytes(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes seconds")
	}
	t.Parallel()
	for _, secret := range []string{"", secret} {
		p := newStreamPair(t, 2, secret, 1, 1)
		source := make([]byte, 4*streamWindow)
		_, _ = rand.NewChaCha8([32]byte{1}).Read(source)
		var group errgroup.Group
		for i := range 40 {
			near, far := p.open()
			sent := source[i : i+max(12, i*i*500)]
			group.Go(func() error {
				defer far.Close()
				_, err := io.Copy(far, far)
				return err
			})
			group.Go(func() error {
				_, err := near.Write(sent)
				return errors.Join(err, near.(*sharedStream).CloseWrite())
			})
			group.Go(func() error {
				got, err := io.ReadAll(near)
				if !bytes.Equal(got, sent) {
					t.Errorf("stream %d echoed %d bytes that differ from the %d sent", i, len(got), len(sent))
				}
				return err
			})
		}
		expect(t, group.Wait(), "")
		if a, b := p.a.config.Sockets.Open(), p.b.config.Sockets.Open(); a != 1 || b != 1 {
			t.Errorf("the nodes count %d and %d sockets", a, b)
		}
	}
}

func TestStreamThatIsNotReadHoldsOneWindowAndDelaysNoOther(t *testing.T) {
	t.Parallel()
	p := newStreamPair(t, 2, "", 1, 1)
	stuck, _ := p.open()
	_, err := stuck.Write(make([]byte, streamWindow))
	expect(t, errors.Join(err, stuck.SetWriteDeadline(time.Now().Add(50*time.Millisecond))), "")
	if n, err := stuck.Write([]byte("more")); n > 0 || !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("wrote %d bytes past the window: %v", n, err)
	}
	near, far := p.open()
	go func() { _, _ = near.Write(make([]byte, 8*streamWindow)) }()
	_, err = io.CopyN(io.Discard, far, 8*streamWindow)
	expect(t, err, "")
}

func TestClosingASharedStreamEndsItsCallsAndFreesIt(t *testing.T) {
	t.Parallel()
	p := newStreamPair(t, 2, "", 1, 1)
	near, far := p.open()
	ended := make(chan error)
	go func() { _, err := near.Read(make([]byte, 1)); ended <- err }()
	go func() { _, err := near.Write(make([]byte, 4*streamWindow)); ended <- err }()
	_, err := far.Read(make([]byte, 1))
	expect(t, errors.Join(err, near.Close()), "")
	expect(t, <-ended, net.ErrClosed.Error())
	expect(t, <-ended, net.ErrClosed.Error())
	_, err = far.Write(make([]byte, 4*streamWindow)) // Nobody reads it, but it must not wait for ever.
	expect(t, err, "")
	_, err = io.Copy(io.Discard, far)
	expect(t, errors.Join(err, far.Close()), "")
	p.await("both ends have forgotten the stream", func() bool {
		return near.(*sharedStream).Session().NumStreams()+far.(*sharedStream).Session().NumStreams() == 0
	})
}

func TestSharedConnectionIsReplacedOnceBrokenOrAbandoned(t *testing.T) {
	t.Parallel()
	p := newStreamPair(t, 2, "", 1, 1)
	near, far := p.open()
	expect(t, far.(*sharedStream).Session().Close(), "")
	if _, err := near.Read(make([]byte, 1)); err == nil {
		t.Fatal("read from a broken connection")
	}
	near, far = p.open()
	shared, err := p.a.sharedConn(t.Context(), route{"b", NATS})
	expect(t, err, "")
	p.a.abandon(route{"b", NATS}, shared)
	if next, _ := p.open(); next.(*sharedStream).Session() == shared.session {
		t.Fatal("an abandoned connection got a new stream")
	}
	_, err = near.Write([]byte("still open"))
	expect(t, errors.Join(err, near.Close(), far.Close()), "")
	p.await("one socket is left", func() bool { return p.a.config.Sockets.Open()+p.b.config.Sockets.Open() == 2 })

	p.listener.Close()
	_, err = p.a.Dial(t.Context(), "b", NATS)
	expect(t, err, "does not serve the channel")
}

func TestAtVersion1EachStreamCountsAsASocketAtBothEnds(t *testing.T) {
	t.Parallel()
	for _, limits := range [][2]int64{{2, 9}, {9, 2}} {
		p := newStreamPair(t, 1, "", limits[0], limits[1])
		p.open()
		near, far := p.open()
		_, err := p.a.Dial(t.Context(), "b", NATS)
		expect(t, err, "its limit of 2 sockets")
		expect(t, ping(p.a, "b"), "") // Calls have the descriptors that are kept back.
		near.Close()
		far.Close()
		far.Close()
		if a, b := p.a.config.Sockets.Open(), p.b.config.Sockets.Open(); a != 1 || b != 1 {
			t.Errorf("the nodes count %d and %d sockets", a, b)
		}
		p.open()
	}
}

// BenchmarkStream compares a stream that has its own socket, at version 1, with one that shares it.
func BenchmarkStream(b *testing.B) {
	for i, name := range []string{"own", "shared"} {
		b.Run(name+"/bulk", func(b *testing.B) {
			near, far := newStreamPair(b, i+1, "", 1, 1).open()
			go func() { _, _ = io.Copy(io.Discard, far) }()
			block := make([]byte, 16<<10)
			b.SetBytes(int64(len(block)))
			for b.Loop() {
				if _, err := near.Write(block); err != nil {
					b.Fatal(err)
				}
			}
		})
		b.Run(name+"/round-trip", func(b *testing.B) {
			near, far := newStreamPair(b, i+1, "", 1, 1).open()
			go func() { _, _ = io.Copy(far, far) }()
			block := make([]byte, 100)
			for b.Loop() {
				_, writeErr := near.Write(block)
				if _, err := io.ReadFull(near, block); err != nil || writeErr != nil {
					b.Fatal(writeErr, err)
				}
			}
		})
	}
}
