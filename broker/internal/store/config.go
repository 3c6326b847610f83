package store

import (
	"cmp"
	"crypto/rand"
	"io"
	"path/filepath"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/entry"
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
	// OnRemoteAdd, if set, is told of each entry that a message log's writer on another node sends. It must not block.
	OnRemoteAdd func(ledger uint64, e entry.Entry)

	// ScrubRate (8 MiB) is the most bytes that the scrub reads in a second, and ScrubRest (1 min) the
	// least that it waits between passes.
	ScrubRate int64
	ScrubRest time.Duration

	// JournalFileBytes, BlockBytes (what one row of a segment's index covers) and ReserveBytes
	// are for tests. Zero selects a default, which for the journal and the reserve depends on the disk.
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
	c.ScrubRate = cmp.Or(c.ScrubRate, 8<<20)
	c.ScrubRest = cmp.Or(c.ScrubRest, time.Minute)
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

	// DamageFound counts the segments, and the journals at a start, in which damage was found. Mends
	// counts the segments that were rewritten without it, and DamagedSegments those that have yet to be.
	DamageFound, Mends uint64
	DamagedSegments    int

	ScrubbedBytes, ScrubPasses uint64
	// ScrubRemainingBytes is what the pass under way has left. ScrubFinished is when the last pass
	// ended, in Unix seconds, or zero.
	ScrubRemainingBytes, ScrubFinished int64

	Ledgers, TornLedgers, Segments, WaitingAdds int
	// LiveBytes is the part of SegmentBytes that holds ledgers not yet deleted.
	WriteCacheBytes, JournalBytes, SegmentBytes, LiveBytes int64
	// DiskFree and DiskTotal describe the disk of the segments.
	DiskFree, DiskTotal, ReserveBytes int64
}
