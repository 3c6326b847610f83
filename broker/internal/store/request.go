package store

import (
	"fmt"

	"github.com/weir/weir/broker/internal/entry"
)

// Op is what a request asks for.
type Op uint8

// The operations of a store.
const (
	// OpAdd stores Entry at Index and answers once it is synced. It may be repeated.
	OpAdd Op = iota + 1
	// OpRead returns held entries in index order, with gaps where the store holds none.
	OpRead
	// OpFence refuses the ledger's writer from now on, and answers once that is synced.
	OpFence
	// OpProbe is a trial synced write.
	OpProbe
	// OpList reads all that is held of a ledger from Index on and below Limit, and returns the
	// indexes that are intact. It is OK even in doubt: what it leaves out needs a new copy.
	OpList
)

// By says where a read starts.
type By uint8

// The starts of a read.
const (
	// ByIndex starts at Index. If that very entry isn't held, the status is Absent, Torn or Unknown.
	ByIndex By = iota
	// BySequence starts at the last held entry whose first sequence is at or below Key, else at the first held.
	BySequence
	// ByTime starts at the last held entry whose time is before Key, else at the first held.
	ByTime
)

// Request is one call on a store.
type Request struct {
	Op Op
	// Format is the newest that the caller knows the cluster to allow, or zero. The store raises its
	// own to that before it writes, even if its node has yet to see the cluster's version.
	Format Format
	// Store is the identity meant. Any other store answers WrongStore.
	Store  string
	Ledger uint64
	Index  int64

	// Confirmed is the writer's count of confirmed entries.
	Confirmed int64
	// Entry is stamped, and is kept without a copy.
	Entry entry.Entry
	// Repair lets an add pass fences and doubt.
	Repair bool
	// Reserve lets an add or a probe use the disk reserve: for state logs and takeover.
	Reserve bool

	// Fence makes a read fence the ledger first.
	Fence bool
	By    By
	// Key is a sequence or a time in Unix nanoseconds.
	Key int64
	// Limit keeps a read or a list to the indexes below it. Zero is no limit.
	Limit int64
	// MaxEntries and MaxBytes bound a read, which returns at least one entry all the same, and may stop a little short.
	// Zero leaves the bound to the store: MaxReadEntries and MaxReadBytes.
	MaxEntries, MaxBytes int
}

// The most that one read returns, past its first entry.
const (
	MaxReadEntries = 1 << 16
	MaxReadBytes   = 8 << 20
)

// Status is the outcome of a request.
type Status uint8

// The outcomes of a request.
const (
	OK Status = iota
	// Absent denies that the store holds the entry. Unless the ledger was deleted, it never acknowledged it.
	Absent
	// Unknown means that the store is in doubt about the ledger, or that its copy is damaged.
	// It also answers the adds and fences of a ledger in doubt.
	Unknown
	// Fenced refuses an add: the ledger is fenced or deleted.
	Fenced
	// Full refuses a write for lack of disk.
	Full
	// WrongStore means that the store has another identity than the one meant.
	WrongStore
	// Failed is an I/O error, a timeout, a bad request or a store out of reach. An add may have been stored.
	Failed
	// Torn takes the place of Absent for a ledger that is torn: the store lacks the entry, and most
	// likely never acknowledged it. It also refuses that ledger's writer. Format 1 doesn't have it.
	Torn

	lastStatus = Torn
)

func (s Status) String() string {
	names := [...]string{"ok", "absent", "unknown", "fenced", "full", "wrong store", "failed", "torn"}
	if int(s) < len(names) {
		return names[s]
	}
	return fmt.Sprintf("status %d", uint8(s))
}

// Response answers a request.
type Response struct {
	Status Status
	// Err gives the cause of every status but OK and Absent.
	Err error
	// Confirmed is the highest confirmed count that the store has heard for the ledger.
	Confirmed int64
	// HeldEntries and HeldBytes answer OpFence with about how much of the ledger is here: an entry that
	// was added twice may count twice.
	HeldEntries, HeldBytes int64
	// Entries are verified and immutable. Those of one response may share a buffer.
	Entries []Stored
	// Held answers OpList, in order.
	Held []Range
	// LowDisk is set while free space is under the reserve.
	LowDisk bool
}

// Stored is an entry at its place in a ledger.
type Stored struct {
	Index int64
	Entry entry.Entry
}

// Range is the indexes from From up to, but not including, To.
type Range struct{ From, To int64 }
