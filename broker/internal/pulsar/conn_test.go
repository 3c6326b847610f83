package pulsar

import (
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/auth"
	"github.com/weir/weir/broker/internal/budget"
	"github.com/weir/weir/broker/internal/outbox"
	"github.com/weir/weir/broker/internal/pulsar/wire"
)

// These tests span minutes, so they run in synctest's time, over a pipe and with no topics behind it.

func pipeToServer(t *testing.T) (client net.Conn, s *Server) {
	memory := budget.Divide(16 << 20)
	s = &Server{
		config: Config{Guard: new(auth.Guard), Outboxes: outbox.NewPool(memory, zap.NewNop()), Log: zap.NewNop()},
		memory: memory, ctx: t.Context(),
	}
	client, socket := net.Pipe()
	s.workers.Go(newConn(s, socket, false).run)
	t.Cleanup(s.workers.Wait)
	return client, s
}

func expectFrame(t *testing.T, in *wire.Reader, want wire.Type, after time.Duration) {
	t.Helper()
	start := time.Now()
	f, err := in.Next(1 << 10)
	if f.Type != want || want == 0 && !errors.Is(err, io.EOF) || time.Since(start) != after {
		t.Fatalf("got type %d, %v, after %v; want type %d after %v", f.Type, err, time.Since(start), want, after)
	}
}

var connectFrame = wire.Encode(wire.TypeConnect, &wire.CommandConnect{ClientVersion: new("test")})

func TestHandshakeMustBePrompt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, _ := pipeToServer(t)
		_, _ = client.Write(connectFrame[:9])
		expectFrame(t, wire.NewReader(client), 0, handshakeTimeout)
	})
}

func TestSilentClientIsPingedAndThenDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, s := pipeToServer(t)
		in := wire.NewReader(client)
		_, _ = client.Write(connectFrame)
		expectFrame(t, in, wire.TypeConnected, 0)
		for range 3 {
			expectFrame(t, in, wire.TypePing, pingAfter)
			_, _ = client.Write(pong)
		}
		expectFrame(t, in, wire.TypePing, pingAfter)
		expectFrame(t, in, 0, dropAfter-pingAfter)
		synctest.Wait()
		if s.Stats() != (Stats{Faults: 1}) {
			t.Errorf("%+v", s.Stats())
		}
	})
}

func TestClientThatNeverReadsItsAnswersIsNotReadAndThenDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, s := pipeToServer(t)
		_, err := client.Write(connectFrame)
		for sent := 0; err == nil; sent += len(ping) {
			if sent > 1<<20 {
				t.Fatal("the server keeps reading")
			}
			_, err = client.Write(ping)
		}
		synctest.Wait()
		if s.memory.Stalled.Used() != 0 {
			t.Errorf("%d bytes are still held", s.memory.Stalled.Used())
		}
	})
}

func TestQuotedNameDoesNotMakeAnErrorFinal(t *testing.T) {
	code, text := explain(fmt.Errorf("topic %s is moving", "TopicNotFound"))
	if *code != wire.ServerError_ServiceNotReady || strings.Contains(*text, "TopicNotFound") {
		t.Errorf("got %v, %q", *code, *text)
	}
}
