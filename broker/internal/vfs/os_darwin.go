package vfs

import "golang.org/x/sys/unix"

// Sync is os.File's here, which uses F_FULLFSYNC: plain fsync leaves data in the drive's cache.

func blockUnit(st *unix.Statfs_t) int64 { return int64(st.Bsize) }

func (osFile) WriteOut(_, _ int64) error { return nil }

func (osFile) Evict(_, _ int64) {}

func (osFile) Prefetch(_, _ int64) {}
