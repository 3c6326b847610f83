// Package entry defines the unit that logs store and dispatchers hand out: one batch of
// messages behind a small header.
//
// Invariants: an entry takes at least one sequence; once stamped it is immutable, so any
// number of goroutines may share it; and its bytes are the same in every ledger, cache and
// store that it passes through.
//
// Layout, little-endian:
//
//	0  checksum  CRC32-C of all that follows
//	4  count     messages in the batch
//	8  first     sequence of the first message
//	16 time      broker time in Unix nanoseconds; never falls within a ledger
//	24 body
package entry

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"time"
)

const (
	// HeaderSize is the number of bytes ahead of the body.
	HeaderSize = 24
	// MaxSize bounds an entry, so that a damaged or foreign length can't demand any amount of memory.
	MaxSize = 256 << 20
)

// ErrDamaged reports bytes that are not the entry that was stamped.
var ErrDamaged = errors.New("entry fails its checksum")

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Entry is a header and a body in one buffer.
type Entry []byte

// Alloc returns an entry of one message whose body, of the given size, is still to be filled.
// A protocol server reads straight into it, so a publish is never copied to gain its header.
func Alloc(bodySize int) Entry {
	e := make(Entry, HeaderSize+bodySize)
	e.SetCount(1)
	return e
}

// New returns an unstamped entry of count messages that holds a copy of body.
func New(count int, body []byte) Entry {
	e := Alloc(len(body))
	e.SetCount(count)
	copy(e.Body(), body)
	return e
}

// SetCount sets the number of messages of an entry that is not yet stamped.
func (e Entry) SetCount(count int) {
	if count < 1 {
		panic("entry: an entry takes at least one sequence")
	}
	binary.LittleEndian.PutUint32(e[4:], uint32(count))
}

// Stamp gives the entry its place in a log and its checksum. It must not change afterwards.
func (e Entry) Stamp(first int64, at time.Time) {
	binary.LittleEndian.PutUint64(e[8:], uint64(first))
	binary.LittleEndian.PutUint64(e[16:], uint64(at.UnixNano()))
	binary.LittleEndian.PutUint32(e, crc32.Checksum(e[4:], castagnoli))
}

// Verify checks bytes that came from a disk or a peer. The other methods assume that it passes.
func (e Entry) Verify() error {
	if len(e) < HeaderSize || e.Count() < 1 || binary.LittleEndian.Uint32(e) != crc32.Checksum(e[4:], castagnoli) {
		return ErrDamaged
	}
	return nil
}

// Count returns the number of messages.
func (e Entry) Count() int { return int(binary.LittleEndian.Uint32(e[4:])) }

// First returns the sequence of the first message.
func (e Entry) First() int64 { return int64(binary.LittleEndian.Uint64(e[8:])) }

// End returns the sequence after the last message.
func (e Entry) End() int64 { return e.First() + int64(e.Count()) }

// Time returns the broker time.
func (e Entry) Time() time.Time { return time.Unix(0, int64(binary.LittleEndian.Uint64(e[16:]))) }

// Body returns what follows the header: a Pulsar frame in a message log, records in a state log.
func (e Entry) Body() []byte { return e[HeaderSize:] }

// Size returns the bytes that entries take together.
func Size(entries []Entry) (size int64) {
	for _, e := range entries {
		size += int64(len(e))
	}
	return size
}
