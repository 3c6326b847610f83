package outbox

import (
	"errors"
	"io"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
)

const (
	blockSize = 64 << 10
	// maxSpill bounds the spill file. It also takes no more than a quarter of the disk's spare room.
	maxSpill = 4 << 30
	// shrinkBy is the least that the file is cut by while it is in use.
	shrinkBy = 16 << 20
)

var errSpillFull = errors.New("the spill file has no room")

// spillFile lends out the blocks of one file. The file has no name and is never synced, and it exists only while a
// block is lent. So it takes one descriptor at most, and a crash leaves nothing behind.
type spillFile struct {
	dir   string
	spare func() int64
	log   *zap.Logger
	size  atomic.Int64

	mu   sync.Mutex
	file *os.File
	// Blocks from end on are unused. free lists the unused ones below it in order, so that the lowest is lent first
	// and the file can shrink.
	end  int32
	free []int32
	// limit is the most that the file may take, as of measured.
	limit    int64
	measured time.Time
	warned   time.Time
}

// take lends a block. The file stays open until all blocks are given back.
func (f *spillFile) take() (*os.File, int32, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.free) > 0 {
		block := f.free[0]
		f.free = f.free[1:]
		return f.file, block, nil
	}
	if f.spare != nil && time.Since(f.measured) >= time.Second {
		f.limit, f.measured = min((f.spare()+f.size.Load())/4, maxSpill), time.Now()
	}
	size := int64(f.end+1) * blockSize
	if size > f.limit {
		return nil, 0, errSpillFull
	}
	if f.file == nil {
		file, err := os.CreateTemp(f.dir, "spill-")
		if err != nil {
			return nil, 0, err
		}
		if err := os.Remove(file.Name()); err != nil {
			return nil, 0, errors.Join(err, file.Close())
		}
		f.file = file
	}
	f.size.Store(max(size, f.size.Load()))
	f.end++
	return f.file, f.end - 1, nil
}

func (f *spillFile) giveBack(blocks []int32) {
	if len(blocks) == 0 {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, block := range blocks {
		i, _ := slices.BinarySearch(f.free, block)
		f.free = slices.Insert(f.free, i, block)
	}
	for n := len(f.free); n > 0 && f.free[n-1] == f.end-1; n-- {
		f.free, f.end = f.free[:n-1], f.end-1
	}
	switch size := int64(f.end) * blockSize; {
	case size == 0:
		_ = f.file.Close() // Nothing in it is wanted.
		f.file, f.free = nil, nil
		f.size.Store(0)
	case f.size.Load()-size >= shrinkBy && f.file.Truncate(size) == nil:
		f.size.Store(size)
	}
}

// warn logs why the file took no more, once a minute at most.
func (f *spillFile) warn(cause error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.spare != nil && time.Since(f.warned) >= time.Minute {
		f.warned = time.Now()
		f.log.Warn("can't move the messages of slow clients to disk, so they may delay other clients",
			zap.String("dir", f.dir), zap.Int64("limit_bytes", max(f.limit, 0)), zap.Error(cause))
	}
}

// A Spool is a queue of bytes in the spill file. It is not safe for concurrent use.
type Spool struct {
	spill  *spillFile
	file   *os.File
	blocks []int32
	// The bytes are [start, end) of the blocks laid end to end.
	start, end int
}

// NewSpool returns an empty spool. It must be reset unless it is read to its end.
func (p *Pool) NewSpool() *Spool { return &Spool{spill: &p.spill} }

// Len returns the bytes that have yet to be read.
func (s *Spool) Len() int { return s.end - s.start }

func (s *Spool) offset(at int) int64 {
	return int64(s.blocks[at/blockSize])*blockSize + int64(at%blockSize)
}

// Write adds bytes to the end. What it wrote before an error can still be read.
func (s *Spool) Write(data []byte) (written int, err error) {
	for written < len(data) && err == nil {
		var n int
		n, err = s.writeBlock(data[written:])
		written += n
	}
	if err != nil {
		s.spill.warn(err)
		s.discard(0)
	}
	return written, err
}

// writeBlock writes as much as fits in the last block, or in a new one.
func (s *Spool) writeBlock(data []byte) (int, error) {
	if s.end == len(s.blocks)*blockSize {
		file, block, err := s.spill.take()
		if err != nil {
			return 0, err
		}
		s.file, s.blocks = file, append(s.blocks, block)
	}
	n, err := s.file.WriteAt(data[:min(len(data), blockSize-s.end%blockSize)], s.offset(s.end))
	s.end += n
	return n, err
}

// Read takes bytes from the front.
func (s *Spool) Read(buffer []byte) (int, error) {
	if s.Len() == 0 {
		return 0, io.EOF
	}
	n, err := s.peek(buffer)
	s.discard(n)
	return n, err
}

// peek copies bytes from the first block of a spool that isn't empty.
func (s *Spool) peek(buffer []byte) (int, error) {
	return s.file.ReadAt(buffer[:min(len(buffer), s.Len(), blockSize-s.start)], s.offset(s.start))
}

// discard drops n bytes from the front, and gives back the blocks that hold no others.
func (s *Spool) discard(n int) {
	s.start += n
	if s.Len() == 0 {
		s.Reset()
		return
	}
	done := s.start / blockSize
	s.spill.giveBack(s.blocks[:done])
	s.blocks, s.start, s.end = s.blocks[done:], s.start-done*blockSize, s.end-done*blockSize
}

// Reset drops all the bytes.
func (s *Spool) Reset() {
	s.spill.giveBack(s.blocks)
	*s = Spool{spill: s.spill}
}
