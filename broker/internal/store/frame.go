package store

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"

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
