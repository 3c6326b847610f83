// Package memfs is a disk in memory that fails on request, for tests and simulations.
//
// The same seed and the same calls give the same result. At a power cut each unsynced sector
// keeps its old or its new bytes, an unsynced size lands anywhere between the two, and each unsynced
// change to a directory happened or didn't. A failed sync acts as on Linux: reads still show the
// data, later syncs succeed, and the next power cut loses it unless it is written again.
package memfs

import (
	"errors"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"sync"

	"github.com/weir/weir/broker/internal/vfs"
)

// ErrDown is what every call returns once the power is cut or the process is killed.
var ErrDown = errors.New("the machine is down")

// FS is the disk as one process sees it, from its start to its end.
type FS struct {
	*disk
	down      bool
	locks     map[string]bool
	ops       int
	faults    map[int]error
	syncErr   error
	openFiles int
}

// disk is what outlives a process.
type disk struct {
	mu       sync.Mutex
	rand     *rand.Rand
	capacity int64
	dirs     map[string]bool
	names    map[string]*inode
	durable  map[string]*inode
	unsynced []change
}

// change gives a file a name, takes one from it, or both.
type change struct {
	from, to string
	node     *inode
}

func (c change) dir() string { return filepath.Dir(max(c.from, c.to)) }

func (c change) apply(names map[string]*inode) {
	delete(names, c.from)
	if c.to != "" {
		names[c.to] = c.node
	}
}

// New returns an empty disk of 1 TiB.
func New(seed uint64) *FS {
	return boot(&disk{
		rand: rand.New(rand.NewPCG(seed, 0)), capacity: 1 << 40,
		dirs: map[string]bool{}, names: map[string]*inode{}, durable: map[string]*inode{},
	})
}

func boot(d *disk) *FS { return &FS{disk: d, locks: map[string]bool{}, faults: map[int]error{}} }

// Kill ends the process: every later call on m fails. It returns the disk as the next process
// finds it, unsynced data included.
func (m *FS) Kill() *FS {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.down = true
	return boot(m.disk)
}

// PowerCut is Kill with the loss of some, all or none of what was not synced.
func (m *FS) PowerCut() *FS {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.down = true
	for _, c := range m.unsynced {
		if m.rand.IntN(2) == 0 {
			c.apply(m.durable)
		}
	}
	m.unsynced, m.names = nil, maps.Clone(m.durable)
	for _, path := range slices.Sorted(maps.Keys(m.names)) {
		m.names[path].powerCut(m.rand)
	}
	return boot(m.disk)
}

// Ops counts this process's calls that change the disk: writes, syncs and changes of names.
func (m *FS) Ops() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.ops
}

// FailAt makes the nth such call from now, counted from 1, fail with err. A write gets part of the way.
func (m *FS) FailAt(n int, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.faults[m.ops+n] = err
}

// CutAt takes the machine down during the nth such call from now. PowerCut or Kill brings it back.
func (m *FS) CutAt(n int) { m.FailAt(n, ErrDown) }

// FailNextSync makes the next sync of a file fail with err.
func (m *FS) FailNextSync(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.syncErr = err
}

// Down reports whether the process has ended.
func (m *FS) Down() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.down
}

// OpenFiles counts the files that this process has open.
func (m *FS) OpenFiles() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.openFiles
}

// SetCapacity sets the size of the disk, which may be less than is used.
func (m *FS) SetCapacity(bytes int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.capacity = bytes
}

// Used returns the bytes that files take. Holes take none.
func (m *FS) Used() int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.used()
}

// Files returns every file's path, sorted.
func (m *FS) Files() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Sorted(maps.Keys(m.names))
}

// Size returns the size of a file that exists.
func (m *FS) Size(path string) int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.names[path].cached.size
}

// FlipBit damages a file that exists, in the cache and on the disk. The bit wraps around its size.
func (m *FS) FlipBit(path string, bit int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if n := m.names[path]; n.cached.size > 0 {
		n.cached.flip(bit % (n.cached.size * 8))
		n.stored.flip(bit % (n.cached.size * 8))
	}
}

// BreakBlock makes reads of the 4 KiB block at an offset of a file fail with EIO, as a bad sector does.
// So do writes to a part of it. A write of the whole block replaces it.
func (m *FS) BreakBlock(path string, offset int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.names[path].broken[offset/blockSize] = true
}

// HealBlocks makes the broken blocks of every file readable again, with the bytes that they had.
func (m *FS) HealBlocks() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, n := range m.names {
		clear(n.broken)
	}
}

// Truncate cuts a file that exists short, in the cache and on the disk.
func (m *FS) Truncate(path string, size int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.names[path].cached.truncate(size)
	m.names[path].stored.truncate(size)
}

func (d *disk) used() (bytes int64) {
	for _, n := range d.names {
		bytes += int64(len(n.cached.sectors)) * sectorSize
	}
	return bytes
}

// access runs a call under the lock, unless the machine is down.
func (m *FS) access(op, path string, call func() error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	err := ErrDown
	if !m.down {
		err = call()
	}
	if err != nil {
		return &fs.PathError{Op: op, Path: path, Err: err}
	}
	return nil
}

// modify runs a call that changes the disk, unless it is due to fail.
func (m *FS) modify(op, path string, call func() error) error {
	return m.access(op, path, func() error {
		if err := m.fault(); err != nil {
			return err
		}
		return call()
	})
}

func (m *FS) fault() error {
	m.ops++
	err := m.faults[m.ops]
	m.down = errors.Is(err, ErrDown)
	return err
}

func (m *FS) change(c change) error {
	if c.node == nil || !m.dirs[c.dir()] {
		return fs.ErrNotExist
	}
	c.apply(m.names)
	m.unsynced = append(m.unsynced, c)
	return nil
}

// MkdirAll implements vfs.FS.
func (m *FS) MkdirAll(dir string) error {
	return m.modify("mkdir", dir, func() error {
		for dir = filepath.Clean(dir); !m.dirs[dir]; dir = filepath.Dir(dir) {
			m.dirs[dir] = true
		}
		return nil
	})
}

// Create implements vfs.FS.
func (m *FS) Create(path string) (vfs.File, error) {
	create := func() error { return m.change(change{to: path, node: newInode()}) }
	if err := m.modify("create", path, create); err != nil {
		return nil, err
	}
	return m.Edit(path)
}

// Open implements vfs.FS.
func (m *FS) Open(path string) (vfs.File, error) { return m.open(path, false) }

// OpenUncached implements vfs.FS. It is Open, since damage is done to the cache and the disk alike.
func (m *FS) OpenUncached(path string) (vfs.File, error) { return m.Open(path) }

// Edit implements vfs.FS.
func (m *FS) Edit(path string) (vfs.File, error) { return m.open(path, true) }

func (m *FS) open(path string, writable bool) (f vfs.File, err error) {
	err = m.access("open", path, func() error {
		if m.names[path] == nil {
			return fs.ErrNotExist
		}
		m.openFiles++
		f = &file{fs: m, path: path, node: m.names[path], writable: writable}
		return nil
	})
	return f, err
}

// Rename implements vfs.FS, within one directory.
func (m *FS) Rename(from, to string) error {
	return m.modify("rename", from, func() error { return m.change(change{from: from, to: to, node: m.names[from]}) })
}

// Remove implements vfs.FS.
func (m *FS) Remove(path string) error {
	return m.modify("remove", path, func() error { return m.change(change{from: path, node: m.names[path]}) })
}

// List implements vfs.FS.
func (m *FS) List(dir string) (names []string, err error) {
	dir = filepath.Clean(dir)
	err = m.access("list", dir, func() error {
		if !m.dirs[dir] {
			return fs.ErrNotExist
		}
		for _, path := range slices.AppendSeq(slices.Collect(maps.Keys(m.names)), maps.Keys(m.dirs)) {
			if path != dir && filepath.Dir(path) == dir {
				names = append(names, filepath.Base(path))
			}
		}
		return nil
	})
	slices.Sort(names)
	return names, err
}

// SyncDir implements vfs.FS.
func (m *FS) SyncDir(dir string) error {
	return m.modify("sync", dir, func() error {
		m.unsynced = slices.DeleteFunc(m.unsynced, func(c change) bool {
			if c.dir() != filepath.Clean(dir) {
				return false
			}
			c.apply(m.durable)
			return true
		})
		return nil
	})
}

// Lock implements vfs.FS.
func (m *FS) Lock(dir string) (io.Closer, error) {
	dir = filepath.Clean(dir)
	if err := m.access("lock", dir, func() error {
		if !m.dirs[dir] {
			return fs.ErrNotExist
		}
		if m.locks[dir] {
			return vfs.ErrLocked
		}
		m.locks[dir] = true
		return nil
	}); err != nil {
		return nil, err
	}
	return lock{m, dir}, nil
}

type lock struct {
	fs  *FS
	dir string
}

func (l lock) Close() error {
	return l.fs.access("unlock", l.dir, func() error { delete(l.fs.locks, l.dir); return nil })
}

// Space implements vfs.FS.
func (m *FS) Space(dir string) (space vfs.Space, err error) {
	err = m.access("statfs", dir, func() error {
		space = vfs.Space{Free: max(0, m.capacity-m.used()), Total: m.capacity}
		return nil
	})
	return space, err
}
