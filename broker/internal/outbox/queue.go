package outbox

import (
	"net"
	"sync"
)

const (
	chunkSize = 32 << 10
	// copyBelow is the size under which copying a body costs less than another element of a writev.
	copyBelow = 2 << 10
	// pieceSize is the most that one write takes. It is also the least that counts as progress.
	pieceSize = 256 << 10
)

var (
	chunks  = sync.Pool{New: func() any { return new([chunkSize]byte) }}
	batches = sync.Pool{New: func() any { return new(batch) }}
)

// segment is a run of bytes to write, and the Reads bytes to release after it.
type segment struct {
	data   []byte
	charge int64
}

// batch is what was queued between two turns of the writer. Small frames are copied into
// chunks, where neighbours make one segment; large bodies are segments of their own.
type batch struct {
	segments []segment
	written  int // segments that the writer is done with
	chunks   []*[chunkSize]byte
	free     []byte // the unused end of the last chunk
	growing  bool   // the last segment ends where free starts
	vector   net.Buffers
}

func (b *batch) copy(data []byte) {
	for len(data) > 0 {
		if len(b.free) == 0 {
			chunk := chunks.Get().(*[chunkSize]byte)
			b.chunks, b.free, b.growing = append(b.chunks, chunk), chunk[:], false
		}
		if !b.growing {
			b.segments, b.growing = append(b.segments, segment{data: b.free[:0]}), true
		}
		n := copy(b.free, data)
		last := &b.segments[len(b.segments)-1]
		last.data = last.data[:len(last.data)+n]
		b.free, data = b.free[n:], data[n:]
	}
}

func (b *batch) refer(data []byte) {
	if len(data) < copyBelow {
		b.copy(data)
		return
	}
	b.segments, b.growing = append(b.segments, segment{data: data}), false
}

// charge records n bytes of Reads to release once everything added so far has been written.
func (b *batch) charge(n int64) {
	if len(b.segments) == 0 {
		b.segments = append(b.segments, segment{})
	}
	b.segments[len(b.segments)-1].charge += n
}

func (b *batch) done() bool { return b.written == len(b.segments) }

// writePiece writes the next pieceSize bytes at most, and returns the charges that they complete.
func (b *batch) writePiece(conn net.Conn) (size int, charge int64, err error) {
	vector := b.vector[:0]
	for !b.done() && size < pieceSize {
		s := &b.segments[b.written]
		n := min(len(s.data), pieceSize-size)
		vector, s.data, size = append(vector, s.data[:n]), s.data[n:], size+n
		if len(s.data) == 0 {
			charge += s.charge
			*s = segment{}
			b.written++
		}
	}
	b.vector = vector
	_, err = b.vector.WriteTo(conn)
	clear(vector)
	b.vector = vector
	return size, charge, err
}

func (b *batch) recycle() {
	for _, chunk := range b.chunks {
		chunks.Put(chunk)
	}
	clear(b.chunks)
	clear(b.segments)
	*b = batch{segments: b.segments[:0], chunks: b.chunks[:0], vector: b.vector}
	batches.Put(b)
}
