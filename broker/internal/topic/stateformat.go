package topic

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/strictjson"
	"github.com/weir/weir/cursor"
)

// A state log is a series of commits. A commit is a series of records, cut into entries of at
// most statePieceBytes, and counts only once its last piece is there.
//
//	entry body: format, flags, a piece of the commit
//	record:     kind, uvarint length, name, uvarint length, data
//
// A snapshot is a commit that replaces all before it; any other commit is a delta.
const (
	stateFormat     = 1
	statePieceBytes = 256 << 10
	stateHeaderSize = 2
)

// The flags of a piece.
const (
	firstPiece byte = 1 << iota
	lastPiece
	snapshotPiece
)

type recordKind byte

const (
	factsRecord        recordKind = 'f' // facts, as JSON
	dedupRecordV1      recordKind = 'd' // what dedup.Table.EncodeV1 gives, or nothing if deduplication is off
	dedupRecord        recordKind = 'D' // what dedup.Table.Encode gives; since version 2
	claimRecord        recordKind = 'p' // the role that uses the producer name from a sequence on; since version 2
	subscriptionRecord recordKind = 's' // the named subscription's settings, as JSON
	cursorRecord       recordKind = 'c' // a snapshot or a delta of the named subscription's cursor
	removalRecord      recordKind = 'r' // the named subscription is gone
)

func appendRecord(commit []byte, kind recordKind, name string, data []byte) []byte {
	commit = append(commit, byte(kind))
	commit = append(binary.AppendUvarint(commit, uint64(len(name))), name...)
	return append(binary.AppendUvarint(commit, uint64(len(data))), data...)
}

// mustJSON encodes a value of ours, which has no field that could fail.
func mustJSON(value any) []byte {
	data, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return data
}

// cutCommit returns the entries of a commit, which must not be empty.
func cutCommit(commit []byte, snapshot bool) []entry.Entry {
	var entries []entry.Entry
	for piece := range slices.Chunk(commit, statePieceBytes) {
		e := entry.Alloc(stateHeaderSize + len(piece))
		e.Body()[0] = stateFormat
		if snapshot {
			e.Body()[1] = snapshotPiece
		}
		copy(e.Body()[stateHeaderSize:], piece)
		entries = append(entries, e)
	}
	entries[0].Body()[1] |= firstPiece
	entries[len(entries)-1].Body()[1] |= lastPiece
	return entries
}

// stateLayout is where the last snapshot lies in the state log, and how much has followed it.
type stateLayout struct {
	snapshotStart, snapshotEnd int64
	snapshotBytes, deltaBytes  int
}

func (l *stateLayout) note(start, end int64, size int, snapshot bool) {
	if snapshot {
		*l = stateLayout{snapshotStart: start, snapshotEnd: end, snapshotBytes: size}
	} else {
		l.deltaBytes += size + entry.HeaderSize
	}
}

// restoredState is what replaying a state log gives.
type restoredState struct {
	facts         facts
	dedup         *deduplication
	subscriptions map[string]*restoredSubscription
	layout        stateLayout
	// staleDedup says that the log has a record of deduplication, though the policy is now off.
	staleDedup bool

	// The commit that is being put together, and the sequence that its next piece must have.
	commit      []byte
	start, next int64
}

type restoredSubscription struct {
	settings    subscriptionSettings
	hasSettings bool
	cursor      *cursor.Cursor
}

func newRestoredState() *restoredState {
	return &restoredState{subscriptions: map[string]*restoredSubscription{}, next: -1}
}

func (r *restoredState) read(ctx context.Context, log messageLog) error {
	const entriesPerRead = 4096
	for from, end := log.Bounds(); from < end; {
		entries, err := log.Read(ctx, from, entriesPerRead, 4*statePieceBytes)
		if err != nil || len(entries) == 0 {
			return err
		}
		for _, e := range entries {
			if err := r.addPiece(e); err != nil {
				return fmt.Errorf("entry %d: %w", e.First(), err)
			}
			from = e.End()
		}
	}
	return nil
}

func (r *restoredState) addPiece(e entry.Entry) error {
	body := e.Body()
	if len(body) < stateHeaderSize {
		return errors.New("it has no header")
	}
	if body[0] != stateFormat {
		return fmt.Errorf("its format is %d, and this version of Weir reads format %d", body[0], stateFormat)
	}
	flags := body[1]
	if unknown := flags &^ (firstPiece | lastPiece | snapshotPiece); unknown != 0 {
		return fmt.Errorf("its flags %#x are from a newer version of Weir", unknown)
	}
	if flags&firstPiece != 0 {
		r.commit, r.start = r.commit[:0], e.First() // drops a commit that a crash cut short
	} else if e.First() != r.next {
		return nil // the commit's start was trimmed
	}
	r.commit, r.next = append(r.commit, body[stateHeaderSize:]...), e.End()
	if flags&lastPiece == 0 {
		return nil
	}
	r.next = -1
	r.layout.note(r.start, e.End(), len(r.commit), flags&snapshotPiece != 0)
	if flags&snapshotPiece != 0 {
		r.facts, r.dedup = facts{}, nil
		clear(r.subscriptions)
	}
	return r.applyCommit(r.commit)
}

func (r *restoredState) applyCommit(commit []byte) error {
	for len(commit) > 0 {
		name, rest, nameOK := cutField(commit[1:])
		data, rest, dataOK := cutField(rest)
		if !nameOK || !dataOK {
			return errors.New("a record is cut short")
		}
		if err := r.applyRecord(recordKind(commit[0]), string(name), data); err != nil {
			return fmt.Errorf("record %q: %w", commit[0], err)
		}
		commit = rest
	}
	return nil
}

func cutField(b []byte) (field, rest []byte, ok bool) {
	size, n := binary.Uvarint(b)
	if n <= 0 || size > uint64(len(b)-n) {
		return nil, nil, false
	}
	return b[n : n+int(size)], b[n+int(size):], true
}

func (r *restoredState) applyRecord(kind recordKind, name string, data []byte) (err error) {
	switch kind {
	case factsRecord:
		r.facts = facts{}
		return strictjson.Unmarshal(data, &r.facts)
	case dedupRecordV1, dedupRecord:
		r.dedup, err = decodeDedup(kind, data)
		return err
	case claimRecord:
		return r.dedup.restoreClaim(name, data)
	case subscriptionRecord:
		s := r.subscription(name)
		s.settings, s.hasSettings = subscriptionSettings{}, true
		return strictjson.Unmarshal(data, &s.settings)
	case cursorRecord:
		return r.subscription(name).cursor.Apply(data)
	case removalRecord:
		delete(r.subscriptions, name)
		return nil
	}
	return errors.New("its kind is from a newer version of Weir")
}

// subscription makes up one that it hasn't met. Trimming drops whole ledgers, so a log may
// begin with deltas from before its snapshot.
func (r *restoredState) subscription(name string) *restoredSubscription {
	if r.subscriptions[name] == nil {
		r.subscriptions[name] = &restoredSubscription{cursor: cursor.New(0)}
	}
	return r.subscriptions[name]
}
