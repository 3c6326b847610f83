package cursor

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
)

// Snapshots and deltas share one layout. Checksums are left to the log that stores them.
//
//	version  one byte
//	kind     one byte
//	floor    unsigned varint
//	bitmap   sequences above the floor, in Roaring's portable 64-bit format; absent if there are none
const (
	formatVersion = 1

	kindSnapshot = 1 // replaces the cursor
	kindDelta    = 2 // adds to it
)

// Snapshot encodes the whole cursor. It has no effect on what TakeDelta returns.
func (c *Cursor) Snapshot() []byte {
	return c.encode(kindSnapshot, &c.acked)
}

// Changed reports whether TakeDelta has something to return.
func (c *Cursor) Changed() bool { return c.changed }

// TakeDelta encodes what changed since the last call, or returns nil if nothing did. After a
// Reset it returns a snapshot. A cursor that is never stored need not call it.
func (c *Cursor) TakeDelta() []byte {
	var data []byte
	switch {
	case c.rewound:
		data = c.Snapshot()
	case c.changed:
		data = c.encode(kindDelta, &c.recent)
	}
	c.changed, c.rewound = false, false
	c.recent.Clear()
	return data
}

func (c *Cursor) encode(kind byte, bits *roaring64.Bitmap) []byte {
	c.sweep()
	data := binary.AppendUvarint([]byte{formatVersion, kind}, uint64(c.floor))
	if bits.IsEmpty() {
		return data
	}
	bits.RunOptimize()
	buf := bytes.NewBuffer(data)
	if _, err := bits.WritePortableTo(buf); err != nil {
		panic(fmt.Sprintf("cursor: writing to memory failed: %v", err))
	}
	return buf.Bytes()
}

// Apply loads a snapshot or adds a delta. What it loads counts as stored already, so it is not
// part of the next delta. On an error the cursor is unchanged.
func (c *Cursor) Apply(data []byte) error {
	if len(data) < 3 {
		return errors.New("cursor: record is cut short")
	}
	if data[0] != formatVersion {
		return fmt.Errorf("cursor: record has format version %d, and this build reads version %d",
			data[0], formatVersion)
	}
	kind := data[1]
	if kind != kindSnapshot && kind != kindDelta {
		return fmt.Errorf("cursor: record is of unknown kind %d", kind)
	}
	floor, n := binary.Uvarint(data[2:])
	if n <= 0 || floor > math.MaxInt64 {
		return errors.New("cursor: record has an invalid floor")
	}
	bits, err := decodeBitmap(data[2+n:])
	if err != nil {
		return fmt.Errorf("cursor: record has an invalid bitmap: %w", err)
	}

	if kind == kindSnapshot {
		*c = Cursor{}
	}
	if !bits.IsEmpty() {
		c.acked.Or(bits)
		c.top = max(c.top, int64(bits.Maximum())+1)
	}
	c.floor = c.NextUnacked(int64(floor))
	c.sweep()
	return nil
}

func decodeBitmap(data []byte) (bits *roaring64.Bitmap, err error) {
	bits = roaring64.New()
	if len(data) == 0 {
		return bits, nil
	}
	// The library trusts its input. It allocates memory for the bucket count at the start of the data, and indexes
	// into containers before Validate has checked them.
	if len(data) < 8 || binary.LittleEndian.Uint64(data) > uint64(len(data)) {
		return nil, errors.New("it is cut short")
	}
	defer func() {
		if cause := recover(); cause != nil {
			bits, err = nil, fmt.Errorf("%v", cause)
		}
	}()
	reader := bytes.NewReader(data)
	if _, err := bits.ReadPortableFrom(reader); err != nil {
		return nil, err
	}
	if reader.Len() > 0 {
		return nil, fmt.Errorf("%d bytes follow it", reader.Len())
	}
	if err := bits.Validate(); err != nil {
		return nil, err
	}
	if bits.Maximum() >= math.MaxInt64 {
		return nil, errors.New("a sequence is out of range")
	}
	return bits, nil
}
