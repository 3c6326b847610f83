package vfs

import "golang.org/x/sys/unix"

const errCorrupt = unix.EDEVERR

// OpenUncached implements FS. Reads add nothing to the cache here, but may be served from it.
func (o OS) OpenUncached(path string) (File, error) {
	f, err := o.Open(path)
	if err == nil {
		_, _ = unix.FcntlInt(f.(osFile).Fd(), unix.F_NOCACHE, 1) // Without it, reads are ordinary ones.
	}
	return f, err
}

// Sync is os.File's here, which uses F_FULLFSYNC: plain fsync leaves data in the drive's cache.

func blockUnit(st *unix.Statfs_t) int64 { return int64(st.Bsize) }

func (osFile) WriteOut(_, _ int64) error { return nil }

func (osFile) Evict(_, _ int64) {}

func (osFile) Prefetch(_, _ int64) {}
