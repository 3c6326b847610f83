package store

import (
	"encoding/binary"
	"fmt"
	"math"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
)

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

func (d *decoder) bool() bool {
	v := d.uint()
	if v > 1 {
		d.fail()
	}
	return v == 1
}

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
	switch {
	case d.bad:
		return fmt.Errorf("%w: a field is missing or out of range", errUnknownFields)
	case len(d.rest) > 0:
		return fmt.Errorf("%w: %d bytes follow the last known field", errUnknownFields, len(d.rest))
	}
	return nil
}

func setOf(ids []uint64) *roaring64.Bitmap {
	set := roaring64.BitmapOf(ids...)
	set.RunOptimize()
	return set
}
