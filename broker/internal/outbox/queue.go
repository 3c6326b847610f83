package outbox

import "sync"

const (
	chunkSize = 32 << 10
	// copyBelow is the size under which copying a body costs less than another element of a writev.
	copyBelow = 2 << 10
	// pieceSize is the most that one write takes.
	pieceSize = 256 << 10
)

var (
	chunks  = sync.Pool{New: func() any { return new([chunkSize]byte) }}
	batches = sync.Pool{New: func() any { return new(batch) }}
)

// batch is what was queued between two turns of the writer. Small frames are copied into
// chunks, where neighbours make one segment; large bodies are segments of their own.
type batch struct {
	segments [][]byte
	written  int // segments that the writer is done with
	chunks   []*[chunkSize]byte
	free     []byte // the unused end of the last chunk
	growing  bool   // the last segment ends where free starts
	vector   [][]byte

	// size is the memory that the batch keeps alive. All of it counts until the last byte is written.
	size int64
	// reads and parked are what it holds in Plan.Reads and in Plan.Stalled.
	reads, parked int64
	// forced says that some of parked was taken, without asking for room, for frames that had no charge.
	forced bool
	// answers is the weight of what came through Send.
	answers int64
}

func (b *batch) copy(data []byte) {
	for len(data) > 0 {
		if len(b.free) == 0 {
			chunk := chunks.Get().(*[chunkSize]byte)
			b.chunks, b.free, b.growing = append(b.chunks, chunk), chunk[:], false
			b.size += chunkSize
		}
		if !b.growing {
			b.segments, b.growing = append(b.segments, b.free[:0]), true
		}
		n := copy(b.free, data)
		last := &b.segments[len(b.segments)-1]
		*last = (*last)[:len(*last)+n]
		b.free, data = b.free[n:], data[n:]
	}
}

func (b *batch) refer(data []byte) {
	if len(data) < copyBelow {
		b.copy(data)
		return
	}
	b.segments, b.growing = append(b.segments, data), false
	b.size += int64(len(data))
}

func (b *batch) done() bool { return b.written == len(b.segments) }

// peek returns the next limit bytes at most. They are valid until discard.
func (b *batch) peek(limit int) [][]byte {
	b.vector = b.vector[:0]
	for _, s := range b.segments[b.written:] {
		n := min(len(s), limit)
		b.vector, limit = append(b.vector, s[:n]), limit-n
		if limit == 0 {
			break
		}
	}
	return b.vector
}

// discard drops n bytes from the front.
func (b *batch) discard(n int) {
	clear(b.vector)
	for n > 0 {
		s := &b.segments[b.written]
		if n < len(*s) {
			*s = (*s)[n:]
			return
		}
		n, *s = n-len(*s), nil
		b.written++
	}
}

func (b *batch) recycle() {
	for _, chunk := range b.chunks {
		chunks.Put(chunk)
	}
	clear(b.chunks)
	clear(b.segments)
	*b = batch{segments: b.segments[:0], chunks: b.chunks[:0], vector: b.vector[:0]}
	batches.Put(b)
}
