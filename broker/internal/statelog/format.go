package statelog

import (
	"encoding/binary"
	"encoding/json"
	"slices"

	"github.com/weir/weir/broker/internal/entry"
)

// A state log is a series of commits. A commit is a series of records, cut into entries of at most pieceBytes.
// It counts only once its last piece is there.
//
//	entry body: format, flags, a piece of the commit
//	record:     kind, uvarint length, name, uvarint length, data
//
// A snapshot is a commit that replaces all before it; any other commit is a delta.
const (
	format     = 1
	pieceBytes = 256 << 10
	headerSize = 2
)

// The flags of a piece.
const (
	firstPiece byte = 1 << iota
	lastPiece
	snapshotPiece
)

// Kind tells which section a record belongs to, and what it holds. No two sections share a kind.
type Kind byte

// Commit is records that become durable together.
type Commit struct{ data []byte }

// Add appends a record.
func (c *Commit) Add(kind Kind, name string, data []byte) {
	c.data = append(c.data, byte(kind))
	c.data = append(binary.AppendUvarint(c.data, uint64(len(name))), name...)
	c.data = append(binary.AppendUvarint(c.data, uint64(len(data))), data...)
}

// JSON encodes the data of a record. It panics if the value has a field that JSON can't hold.
func JSON(value any) []byte {
	data, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return data
}

// pieces returns the entries of a commit, which must not be empty.
func (c *Commit) pieces(snapshot bool) []entry.Entry {
	var entries []entry.Entry
	for piece := range slices.Chunk(c.data, pieceBytes) {
		e := entry.Alloc(headerSize + len(piece))
		e.Body()[0] = format
		if snapshot {
			e.Body()[1] = snapshotPiece
		}
		copy(e.Body()[headerSize:], piece)
		entries = append(entries, e)
	}
	entries[0].Body()[1] |= firstPiece
	entries[len(entries)-1].Body()[1] |= lastPiece
	return entries
}

// cutField splits a field that has its length in front from what follows it.
func cutField(b []byte) (field, rest []byte, ok bool) {
	size, n := binary.Uvarint(b)
	if n <= 0 || size > uint64(len(b)-n) {
		return nil, nil, false
	}
	return b[n : n+int(size)], b[n+int(size):], true
}

// layout is where the last snapshot lies in the log, and how much has followed it.
type layout struct {
	snapshotStart, snapshotEnd int64
	snapshotBytes, deltaBytes  int
}

func (l *layout) add(start, end int64, size int, snapshot bool) {
	if snapshot {
		*l = layout{snapshotStart: start, snapshotEnd: end, snapshotBytes: size}
	} else {
		l.deltaBytes += size + entry.HeaderSize
	}
}
