package peer

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"time"
)

// A frame is a body length (4 bytes), a kind (1), a method length (1) and a
// call id (8), all big-endian, and then the method and the body.
const headerBytes = 14

// maxBodyBytes bounds a request and a response.
const maxBodyBytes = 256 << 20

const (
	// maxSilence is how long a link may receive nothing before it counts as dead. An idle end sends four pings in
	// that time.
	maxSilence = 4 * time.Second
	// Pieces under copyBelow are cheaper to copy into one buffer than to pass to the kernel separately.
	copyBelow   = 2 << 10
	bufferBytes = 32 << 10
)

type frameKind byte

const (
	kindPing frameKind = iota
	kindRequest
	kindResponse
	kindFailure // the body is an error's text
)

type frame struct {
	kind   frameKind
	id     uint64
	method Method
	body   [][]byte
}

func totalBytes(pieces [][]byte) (n int) {
	for _, piece := range pieces {
		n += len(piece)
	}
	return n
}

// frameReader reads frames, and reuses everything but their bodies.
type frameReader struct {
	in     *bufio.Reader
	header [headerBytes]byte
	name   [255]byte
	method Method // the last one read, which the next is likely to repeat
}

func newFrameReader(r io.Reader) *frameReader {
	return &frameReader{in: bufio.NewReaderSize(r, bufferBytes)}
}

// next returns the next frame that is not a ping. Its body is returned separately, in a new buffer.
func (r *frameReader) next() (frame, []byte, error) {
	for {
		if _, err := io.ReadFull(r.in, r.header[:]); err != nil {
			return frame{}, nil, err
		}
		size := binary.BigEndian.Uint32(r.header[:])
		f := frame{kind: frameKind(r.header[4]), id: binary.BigEndian.Uint64(r.header[6:])}
		if size > maxBodyBytes || f.kind > kindFailure {
			return f, nil, fmt.Errorf("malformed frame of kind %d and %d bytes", f.kind, size)
		}
		name := r.name[:r.header[5]]
		if _, err := io.ReadFull(r.in, name); err != nil {
			return f, nil, err
		}
		if string(name) != string(r.method) {
			r.method = Method(name)
		}
		f.method = r.method
		body := make([]byte, size)
		if _, err := io.ReadFull(r.in, body); err != nil || f.kind != kindPing {
			return f, body, err
		}
	}
}

// watchedReader fails a read that receives nothing for maxSilence. Time spent outside Read, under back-pressure,
// does not count against the peer.
type watchedReader struct{ conn net.Conn }

func (w watchedReader) Read(p []byte) (int, error) {
	if err := w.conn.SetReadDeadline(time.Now().Add(maxSilence)); err != nil {
		return 0, err
	}
	n, err := w.conn.Read(p)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = fmt.Errorf("nothing heard for %v", maxSilence)
	}
	return n, err
}

// outbox queues the frames of one connection. The frames that arrive during one write go out together in the next.
type outbox struct {
	wake chan struct{}

	mu      sync.Mutex
	drained sync.Cond
	frames  []frame
	bytes   int // queued or being written
	closed  bool
}

func newOutbox() *outbox {
	o := &outbox{wake: make(chan struct{}, 1)}
	o.drained.L = &o.mu
	return o
}

// put queues a frame, or reports false if limit bytes are queued already.
// A closed outbox drops the frame, as the broken connection would have.
func (o *outbox) put(f frame, limit int) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.closed || o.bytes >= limit {
		return o.closed
	}
	o.frames = append(o.frames, f)
	o.bytes += headerBytes + totalBytes(f.body)
	o.signal()
	return true
}

func (o *outbox) signal() {
	select {
	case o.wake <- struct{}{}:
	default:
	}
}

// waitBelow waits until fewer than limit bytes are queued, and reports whether the outbox is still open.
func (o *outbox) waitBelow(limit int) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	for o.bytes >= limit && !o.closed {
		o.drained.Wait()
	}
	return !o.closed
}

func (o *outbox) close() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.closed, o.frames = true, nil
	o.signal()
	o.drained.Broadcast()
}

// run writes until the outbox closes or the connection breaks, and then ends both.
func (o *outbox) run(c *conn) {
	defer c.Close()
	defer o.close()
	pings := time.NewTicker(maxSilence / 4)
	defer pings.Stop()
	var (
		batch  []frame
		writer frameWriter
	)
	for {
		select {
		case <-o.wake:
		case <-pings.C:
			o.put(frame{kind: kindPing}, 1)
		}
		o.mu.Lock()
		batch, o.frames = o.frames, batch[:0]
		size, closed := o.bytes, o.closed
		o.mu.Unlock()
		if closed || writer.write(c.Conn, batch) != nil {
			return
		}
		clear(batch)
		o.mu.Lock()
		o.bytes -= size
		o.drained.Broadcast()
		o.mu.Unlock()
	}
}

// frameWriter turns frames into vectored writes.
type frameWriter struct {
	small  []byte // headers and small pieces
	listed int    // how much of small is in vector
	vector net.Buffers
}

func (w *frameWriter) write(to io.Writer, frames []frame) error {
	for _, f := range frames {
		w.small = binary.BigEndian.AppendUint32(w.small, uint32(totalBytes(f.body)))
		w.small = append(w.small, byte(f.kind), byte(len(f.method)))
		w.small = binary.BigEndian.AppendUint64(w.small, f.id)
		w.small = append(w.small, f.method...)
		for _, piece := range f.body {
			if len(piece) < copyBelow {
				w.small = append(w.small, piece...)
			} else {
				w.listSmall()
				w.vector = append(w.vector, piece)
			}
			if len(w.small) >= 4*bufferBytes {
				if err := w.flush(to); err != nil {
					return err
				}
			}
		}
	}
	return w.flush(to)
}

func (w *frameWriter) listSmall() {
	if w.listed < len(w.small) {
		w.vector = append(w.vector, w.small[w.listed:])
		w.listed = len(w.small)
	}
}

func (w *frameWriter) flush(to io.Writer) error {
	w.listSmall()
	vector := w.vector
	_, err := w.vector.WriteTo(to)
	clear(vector)
	w.small, w.listed, w.vector = w.small[:0], 0, vector[:0]
	return err
}
