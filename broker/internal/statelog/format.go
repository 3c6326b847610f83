package statelog

import (
	"encoding/binary"
	"encoding/json"
	"iter"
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
type Commit struct {
	// Its bytes are those of parts, and then data.
	parts [][]byte
	data  []byte
}

// Add appends a record.
func (c *Commit) Add(kind Kind, name string, data []byte) {
	c.addHead(kind, name, len(data))
	c.data = append(c.data, data...)
}

// AddShared appends a record whose data is the parts, without copying them. So they must never change.
func (c *Commit) AddShared(kind Kind, name string, parts ...[]byte) {
	c.addHead(kind, name, totalSize(parts))
	c.parts, c.data = append(append(c.parts, c.data), parts...), nil
}

func (c *Commit) addHead(kind Kind, name string, size int) {
	c.data = append(c.data, byte(kind))
	c.data = append(binary.AppendUvarint(c.data, uint64(len(name))), name...)
	c.data = binary.AppendUvarint(c.data, uint64(size))
}

func (c *Commit) size() int { return totalSize(c.parts) + len(c.data) }

func totalSize(parts [][]byte) (size int) {
	for _, part := range parts {
		size += len(part)
	}
	return size
}

// JSON encodes the data of a record. It panics if the value has a field that JSON can't hold.
func JSON(value any) []byte {
	data, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return data
}

// pieces yields the entries of a commit, and makes each only when it is asked for.
func (c *Commit) pieces(snapshot bool) iter.Seq[entry.Entry] {
	return func(yield func(entry.Entry) bool) {
		parts, flags := append(slices.Clone(c.parts), c.data), firstPiece
		for left := c.size(); left > 0; flags = 0 {
			size := min(left, pieceBytes)
			left -= size
			if left == 0 {
				flags |= lastPiece
			}
			if snapshot {
				flags |= snapshotPiece
			}
			e := entry.Alloc(headerSize + size)
			e.Body()[0], e.Body()[1] = format, flags
			for room := e.Body()[headerSize:]; len(room) > 0; {
				n := copy(room, parts[0])
				room, parts[0] = room[n:], parts[0][n:]
				if len(parts[0]) == 0 {
					parts = parts[1:]
				}
			}
			if !yield(e) {
				return
			}
		}
	}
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
