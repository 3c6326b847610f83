package cluster

import (
	"bytes"
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Cut is a delay so long that the wire carries nothing. The bytes that it holds arrive once the delay is lifted.
	Cut = 24 * time.Hour

	wirePoll     = 5 * time.Millisecond
	chunkBytes   = 32 << 10
	chunksQueued = 256
)

// Wire carries all bytes from one node to another, whichever of them dialled.
type Wire struct {
	delay   atomic.Int64
	delayed atomic.Bool
}

// Delay holds bytes back for that long. Zero restores the wire.
func (w *Wire) Delay(delay time.Duration) {
	w.delayed.Store(false)
	w.delay.Store(int64(delay))
}

// Delayed reports whether the wire has held anything back since the last Delay.
func (w *Wire) Delayed() bool { return w.delayed.Load() }

// pass waits until something that was sent at that time may arrive.
func (w *Wire) pass(ctx context.Context, sent time.Time) {
	for ctx.Err() == nil && time.Since(sent) < time.Duration(w.delay.Load()) {
		w.delayed.Store(true)
		time.Sleep(wirePoll)
	}
}

// carry copies bytes until from is closed. The close is delayed just as the bytes are.
func (w *Wire) carry(ctx context.Context, to, from *net.TCPConn) {
	type chunk struct {
		data []byte
		sent time.Time
	}
	queue := make(chan chunk, chunksQueued)
	go func() {
		defer close(queue)
		for buffer := make([]byte, chunkBytes); ; {
			n, err := from.Read(buffer)
			queue <- chunk{bytes.Clone(buffer[:n]), time.Now()}
			if err != nil {
				return
			}
		}
	}()
	for c := range queue {
		w.pass(ctx, c.sent)
		if _, err := to.Write(c.data); err != nil {
			from.Close()
		}
	}
	_ = to.CloseWrite() // it fails only if the connection is gone already
}

// proxy forwards connections to target until ctx ends. Requests pass over out, and answers over back.
func proxy(ctx context.Context, listener net.Listener, target string, out, back *Wire) {
	var workers sync.WaitGroup
	defer workers.Wait()
	context.AfterFunc(ctx, func() { listener.Close() })
	for {
		near, err := listener.Accept()
		if err != nil {
			return
		}
		workers.Go(func() {
			defer near.Close()
			out.pass(ctx, time.Now())
			far, err := new(net.Dialer).DialContext(ctx, "tcp", target)
			if err != nil {
				return
			}
			defer far.Close()
			defer context.AfterFunc(ctx, func() { near.Close(); far.Close() })()
			var both sync.WaitGroup
			both.Go(func() { out.carry(ctx, far.(*net.TCPConn), near.(*net.TCPConn)) })
			back.carry(ctx, near.(*net.TCPConn), far.(*net.TCPConn))
			both.Wait()
		})
	}
}
