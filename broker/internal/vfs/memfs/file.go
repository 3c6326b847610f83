package memfs

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"slices"
	"syscall"
)

const (
	sectorSize = 512
	blockSize  = 4096
)

// image is a file's content. Sectors never change, so that images can share them; a hole is nil.
type image struct {
	sectors map[int64]*[sectorSize]byte
	size    int64
}

// edit replaces a sector with a copy and returns that.
func (im *image) edit(sector int64) []byte {
	fresh := new([sectorSize]byte)
	if old := im.sectors[sector]; old != nil {
		*fresh = *old
	}
	im.sectors[sector] = fresh
	return fresh[:]
}

func (im *image) flip(bit int64) {
	if at := bit / 8; at < im.size {
		im.edit(at / sectorSize)[at%sectorSize] ^= 1 << (bit % 8)
	}
}

func (im *image) truncate(size int64) {
	im.size = min(im.size, size)
	maps.DeleteFunc(im.sectors, func(sector int64, _ *[sectorSize]byte) bool { return sector*sectorSize >= im.size })
	if last := im.size / sectorSize; im.sectors[last] != nil {
		clear(im.edit(last)[im.size%sectorSize:])
	}
}

type inode struct {
	cached, stored image
	dirty          map[int64]bool
	// broken has the numbers of the blocks that can't be read.
	broken map[int64]bool
}

func newInode() *inode {
	return &inode{
		cached: image{sectors: map[int64]*[sectorSize]byte{}},
		stored: image{sectors: map[int64]*[sectorSize]byte{}},
		dirty:  map[int64]bool{},
		broken: map[int64]bool{},
	}
}

// writeBack moves the dirty sectors that keep picks to the disk, and forgets the rest.
func (n *inode) writeBack(keep func() bool) {
	for _, sector := range slices.Sorted(maps.Keys(n.dirty)) {
		if data := n.cached.sectors[sector]; data != nil && keep() {
			n.stored.sectors[sector] = data
		}
	}
	clear(n.dirty)
}

// replaceBroken heals the broken blocks that a write covers, unless it covers only a part of one.
func (n *inode) replaceBroken(from, to int64) error {
	touched := func(block int64, _ bool) bool { return from < to && from < (block+1)*blockSize && block*blockSize < to }
	for block := range n.broken {
		if touched(block, true) && (block*blockSize < from || to < min((block+1)*blockSize, n.cached.size)) {
			return syscall.EIO
		}
	}
	maps.DeleteFunc(n.broken, touched)
	return nil
}

func (n *inode) powerCut(r *rand.Rand) {
	odds := []int{0, 50, 90, 100}[r.IntN(4)]
	keep := func() bool { return r.IntN(100) < odds }
	n.writeBack(keep)
	if grown := n.cached.size - n.stored.size; grown > 0 && keep() {
		n.stored.size = n.cached.size
	} else if grown > 0 {
		n.stored.size += r.Int64N(grown)
	}
	n.stored.truncate(n.stored.size)
	n.cached = image{sectors: maps.Clone(n.stored.sectors), size: n.stored.size}
}

type file struct {
	fs       *FS
	path     string
	node     *inode
	writable bool
	closed   bool
}

func (f *file) use(op string, call func() error) error {
	return f.fs.access(op, f.path, func() error {
		if f.closed {
			return fs.ErrClosed
		}
		return call()
	})
}

func (f *file) ReadAt(p []byte, offset int64) (n int, err error) {
	err = f.use("read", func() error {
		n = int(max(0, min(int64(len(p)), f.node.cached.size-offset)))
		for block := range f.node.broken {
			if n > 0 && offset < (block+1)*blockSize && block*blockSize < offset+int64(n) {
				n = 0
				return syscall.EIO
			}
		}
		clear(p[:n])
		for at := offset; at < offset+int64(n); at += sectorSize - at%sectorSize {
			if data := f.node.cached.sectors[at/sectorSize]; data != nil {
				copy(p[at-offset:n], data[at%sectorSize:])
			}
		}
		return nil
	})
	if err == nil && n < len(p) {
		err = io.EOF
	}
	return n, err
}

func (f *file) Write(offset int64, buffers ...[]byte) error {
	return f.use("write", func() error {
		if !f.writable {
			return fs.ErrPermission
		}
		data := bytes.Join(buffers, nil)
		fault := f.fs.fault()
		if fault != nil {
			data = data[:f.fs.rand.IntN(len(data)+1)]
		}
		if err := f.node.replaceBroken(offset, offset+int64(len(data))); err != nil {
			return err
		}
		free := f.fs.capacity - f.fs.used()
		for im := &f.node.cached; len(data) > 0; {
			sector := offset / sectorSize
			if im.sectors[sector] == nil {
				free -= sectorSize
				if free < 0 {
					return syscall.ENOSPC
				}
			}
			n := copy(im.edit(sector)[offset%sectorSize:], data)
			data, offset = data[n:], offset+int64(n)
			im.size, f.node.dirty[sector] = max(im.size, offset), true
		}
		return fault
	})
}

func (f *file) Sync() error {
	return f.use("sync", func() error {
		err := f.fs.fault()
		if err == nil {
			err, f.fs.syncErr = f.fs.syncErr, nil
		}
		switch {
		case err == nil:
			f.node.writeBack(func() bool { return true })
			f.node.stored.size = f.node.cached.size
		case !errors.Is(err, ErrDown):
			f.node.writeBack(func() bool { return f.fs.rand.IntN(2) == 0 })
		}
		return err
	})
}

func (f *file) Size() (size int64, err error) {
	err = f.use("stat", func() error { size = f.node.cached.size; return nil })
	return size, err
}

func (f *file) Close() error {
	return f.use("close", func() error { f.closed = true; f.fs.openFiles--; return nil })
}

func (f *file) WriteOut(_, _ int64) error { return f.use("write out", func() error { return nil }) }

func (*file) Prefetch(_, _ int64) {}

func (*file) Evict(_, _ int64) {}
