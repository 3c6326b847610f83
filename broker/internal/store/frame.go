package store

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/weir/weir/broker/internal/vfs"
)

// Every file starts with a frame: magic (8 bytes), format version (4), body length (4), the body, and
// a checksum of all that (4). Later versions must keep this much, so that this one can refuse them.
const (
	formatVersion = 1
	frameHead     = 16
	frameOverhead = frameHead + 4

	manifestMagic = "weir-man"
	journalMagic  = "weir-jnl"
	segmentMagic  = "weir-seg"
)

var (
	// ErrNewerFormat refuses files that a later version of Weir wrote.
	ErrNewerFormat = errors.New("written by a newer Weir")

	errDamaged = errors.New("damaged")

	le         = binary.LittleEndian
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

func checksum(salt uint32, data []byte) uint32 { return crc32.Update(salt, castagnoli, data) }

func frame(magic string, body []byte) []byte {
	b := append(make([]byte, 0, frameOverhead+len(body)), magic...)
	b = le.AppendUint32(le.AppendUint32(b, formatVersion), uint32(len(body)))
	b = append(b, body...)
	return le.AppendUint32(b, checksum(0, b))
}

// readFrame returns the body of the frame that starts a file.
func readFrame(f vfs.File, magic string) ([]byte, error) {
	size, err := f.Size()
	if err != nil {
		return nil, err
	}
	head, err := readAt(f, 0, frameHead)
	if err != nil {
		return nil, err
	}
	length := frameOverhead + int64(le.Uint32(head[12:]))
	if string(head[:8]) != magic || length > size {
		return nil, fmt.Errorf("%w: bad header", errDamaged)
	}
	b, err := readAt(f, 0, length)
	if err != nil {
		return nil, err
	}
	switch version, good := le.Uint32(b[8:]), le.Uint32(b[length-4:]) == checksum(0, b[:length-4]); {
	case !good && version > formatVersion:
		return nil, fmt.Errorf("%w, or in the newer format %d", errDamaged, version)
	case !good:
		return nil, fmt.Errorf("%w: the header fails its checksum", errDamaged)
	case version > formatVersion:
		return nil, fmt.Errorf("%w, in format %d where this one reads %d: run the newer version", ErrNewerFormat, version, formatVersion)
	}
	return b[frameHead : length-4], nil
}

// readAt reads a range. If the file ends early it returns what there is, and errDamaged.
func readAt(f vfs.File, offset, length int64) ([]byte, error) {
	b := make([]byte, length)
	n, err := f.ReadAt(b, offset)
	switch {
	case n == len(b):
		return b, nil
	case errors.Is(err, io.EOF):
		return b[:n], fmt.Errorf("%w: the file is too short", errDamaged)
	}
	return nil, err
}

// encoder builds a body out of varints.
type encoder []byte

func (e *encoder) uint(v uint64) { *e = binary.AppendUvarint(*e, v) }
func (e *encoder) int(v int64)   { *e = binary.AppendVarint(*e, v) }

func (e *encoder) bool(v bool) {
	if v {
		e.uint(1)
	} else {
		e.uint(0)
	}
}

func (e *encoder) string(v string) {
	e.uint(uint64(len(v)))
	*e = append(*e, v...)
}

// set writes a count, then each id's distance from the one before.
func (e *encoder) set(ids *roaring64.Bitmap) {
	e.uint(ids.GetCardinality())
	var previous uint64
	for it := ids.Iterator(); it.HasNext(); {
		id := it.Next()
		e.uint(id - previous)
		previous = id
	}
}

// decoder reads what an encoder wrote. After a fault it returns zeros, and end reports it.
type decoder struct {
	rest []byte
	bad  bool
}

func (d *decoder) fail() { d.rest, d.bad = nil, true }

func (d *decoder) uint() uint64 {
	v, n := binary.Uvarint(d.rest)
	if n <= 0 {
		d.fail()
		return 0
	}
	d.rest = d.rest[n:]
	return v
}

func (d *decoder) int() int64 {
	v := d.uint()
	return int64(v>>1) ^ -int64(v&1)
}

func (d *decoder) bool() bool { return d.uint() != 0 }

// size reads a number of bytes, small enough that sums of sizes can't overflow.
func (d *decoder) size() int64 {
	v := d.uint()
	if v > math.MaxInt64>>16 {
		d.fail()
		return 0
	}
	return int64(v)
}

// count reads the number of the items that follow, each of which takes a byte or more.
func (d *decoder) count() int {
	v := d.uint()
	if v > uint64(len(d.rest)) {
		d.fail()
		return 0
	}
	return int(v)
}

func (d *decoder) bytes(n uint64) []byte {
	if n > uint64(len(d.rest)) {
		d.fail()
		return nil
	}
	b := d.rest[:n:n]
	d.rest = d.rest[n:]
	return b
}

func (d *decoder) string() string { return string(d.bytes(d.uint())) }

func (d *decoder) set() *roaring64.Bitmap {
	ids := make([]uint64, d.count())
	var id uint64
	for i := range ids {
		id += d.uint()
		ids[i] = id
	}
	return setOf(ids)
}

func (d *decoder) end() error {
	if d.bad || len(d.rest) > 0 {
		return fmt.Errorf("%w: malformed fields", errDamaged)
	}
	return nil
}

func setOf(ids []uint64) *roaring64.Bitmap {
	set := roaring64.BitmapOf(ids...)
	set.RunOptimize()
	return set
}
