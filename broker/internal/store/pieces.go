package store

import "github.com/weir/weir/broker/internal/vfs"

// Segments go to and from the device in pieces, and a write of the journal may have to wait behind one. Small pieces
// keep that wait short. Large ones cost less, and are used when the write cache fills too quickly for small ones.
const (
	smallPieceBytes = 128 << 10
	largePieceBytes = 1 << 20
)

// pieceBytes returns the size of the maintenance worker's next piece.
func (s *Store) pieceBytes() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.frozen != nil && s.active.bytes > s.fullSegmentBytes()/16 {
		return largePieceBytes
	}
	return smallPieceBytes
}

// pieceWriter writes a file from its start, a piece at a time. It doesn't copy its input, so the buffers must
// not change until their piece is written.
type pieceWriter struct {
	file     vfs.File
	nextSize func() int64
	// The piece that is being filled goes to offset, and is to have size bytes.
	offset, size int64
	pending      [][]byte
	pendingBytes int64
}

func (w *pieceWriter) write(buffers ...[]byte) error {
	for _, b := range buffers {
		for w.pendingBytes+int64(len(b)) >= w.size {
			room := w.size - w.pendingBytes
			if err := w.file.Write(w.offset, append(w.pending, b[:room])...); err != nil {
				return err
			}
			if err := w.file.WriteOut(w.offset, w.size); err != nil {
				return err
			}
			b, w.pending, w.pendingBytes = b[room:], w.pending[:0], 0
			w.offset, w.size = w.offset+w.size, w.nextSize()
		}
		w.pending, w.pendingBytes = append(w.pending, b), w.pendingBytes+int64(len(b))
	}
	return nil
}

func (w *pieceWriter) finish() error { return writeSynced(w.file, w.offset, w.pending...) }
