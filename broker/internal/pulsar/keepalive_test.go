package pulsar

import (
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/auth"
	"github.com/weir/weir/broker/internal/budget"
	"github.com/weir/weir/broker/internal/outbox"
	"github.com/weir/weir/broker/internal/pulsar/wire"
)

// connected returns both ends of a connection, over a pipe, that has had its handshake.
func connected(t *testing.T) (client net.Conn, c *conn) {
	memory := budget.Divide(16 << 20)
	s := &Server{memory: memory, ctx: t.Context(), config: Config{
		Guard: new(auth.Guard), Outboxes: outbox.NewPool(memory, zap.NewNop()), Log: zap.NewNop(),
	}}
	client, socket := net.Pipe()
	c = newConn(s, socket, false)
	s.workers.Go(c.run)
	t.Cleanup(s.workers.Wait)
	_, _ = client.Write(connectFrame)
	expectFrame(t, wire.NewReader(client), wire.TypeConnected, 0)
	return client, c
}

func TestSilentClientLivesWhileItReadsALongMessage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, c := connected(t)
		c.out.Deliver(0, nil, make([]byte, 4<<20))
		alive := make(chan bool, 1)
		go func() { alive <- c.keepAlive.probe(t.Context()) }()
		for start := time.Now(); time.Since(start) < 10*dropAfter; time.Sleep(time.Second) {
			if _, err := io.CopyN(io.Discard, client, 5000); err != nil {
				t.Fatalf("closed after %v: %v", time.Since(start), err)
			}
		}
		if !<-alive {
			t.Error("a rival would have taken its place")
		}
		time.Sleep(pingAfter + dropAfter + 2*linger)
		if c.out.Err() == nil {
			t.Error("it stopped reading, and is still there")
		}
	})
}

func TestPublishMayTakeAnyTimeWhileSomeOfItArrives(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, socket := net.Pipe()
		defer client.Close()
		memory := budget.Divide(16 << 20)
		s := &Server{memory: memory, ctx: t.Context(), config: Config{Outboxes: outbox.NewPool(memory, zap.NewNop())}}
		c := newConn(s, socket, false)
		const pieces, size = 10, 100_000
		go func() {
			_, _ = client.Write(ping)
			for range pieces + 1 { // The second message stops after one piece.
				_, _ = client.Write(make([]byte, size))
				time.Sleep(publishTimeout - time.Second)
			}
		}()
		expectFrame(t, c.in, wire.TypePing, 0) // A payload comes after a command.
		e, err := c.readEntry(pieces * size)
		if err != nil {
			t.Fatal(err)
		}
		memory.Publishes.Release(int64(len(e)))
		if _, err := c.readEntry(pieces * size); err == nil || memory.Publishes.Used()+memory.Stalled.Used() > 0 {
			t.Errorf("a publish that stopped: %v, with %d bytes held", err, memory.Stalled.Used())
		}
	})
}
