package store

import (
	"cmp"
	"crypto/rand"
	"io"
	"path/filepath"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/sched"
	"github.com/weir/weir/broker/internal/vfs"
)

// Config describes a store. Only Dir is required.
type Config struct {
	// FS is vfs.OS unless set.
	FS vfs.FS
	// Sched is sched.Real unless set.
	Sched sched.Scheduler
	// Rand makes the identity and the salts. It is crypto/rand unless a simulation seeds it.
	Rand io.Reader
	// Dir holds the manifest and, in "segments", the segments.
	Dir string
	// JournalDir is "journal" in Dir unless set.
	JournalDir string
	// WriteCacheBytes bounds the entries that are not yet in a segment. Adds wait while it is full.
	WriteCacheBytes int64
	Log             *zap.Logger
	// OnFailure is called once, when a write or a sync has failed and the store has stopped for good.
	OnFailure func(error)

	// JournalFileBytes, BlockBytes (what one line of a segment's index covers) and ReserveBytes
	// are for tests. Zero suits them to the disk.
	JournalFileBytes, BlockBytes, ReserveBytes int64
}

func (c Config) withDefaults() Config {
	if c.FS == nil {
		c.FS = vfs.OS{}
	}
	if c.Sched == nil {
		c.Sched = sched.Real{}
	}
	if c.Rand == nil {
		c.Rand = rand.Reader
	}
	if c.Log == nil {
		c.Log = zap.NewNop()
	}
	if c.OnFailure == nil {
		c.OnFailure = func(error) {}
	}
	c.JournalDir = cmp.Or(c.JournalDir, filepath.Join(c.Dir, "journal"))
	c.WriteCacheBytes = cmp.Or(c.WriteCacheBytes, 64<<20)
	c.BlockBytes = cmp.Or(c.BlockBytes, 64<<10)
	return c
}

// Health is what keeps a store from full service.
type Health struct {
	// LowDisk is set while free space is under the reserve.
	LowDisk bool
	// InDoubt is set while Doubts has something to report.
	InDoubt bool
	// Failed is the error that stopped the store.
	Failed error
}

// Stats are a store's figures. Counters run from Open.
type Stats struct {
	// Format is the one that the store writes.
	Format Format

	Adds, AddedBytes, Reads, ReadBytes, JournalSyncs   uint64
	Flushes, FlushedBytes, Compactions, CompactedBytes uint64

	Ledgers, Segments, WaitingAdds int
	// LiveBytes is the part of SegmentBytes that holds ledgers not yet deleted.
	WriteCacheBytes, JournalBytes, SegmentBytes, LiveBytes int64
	// DiskFree and DiskTotal describe the disk of the segments.
	DiskFree, DiskTotal, ReserveBytes int64
}
