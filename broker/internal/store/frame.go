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
	// errUnknownFields is for bytes that pass their checksum and still can't be decoded. They are as
	// some program wrote them, so they stop the store and are not treated as damage.
	errUnknownFields = errors.New("not laid out as this version of Weir expects")

	le         = binary.LittleEndian
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

func checksum(salt uint32, data []byte) uint32 { return crc32.Update(salt, castagnoli, data) }

func frame(magic string, format Format, body []byte) []byte {
	b := append(make([]byte, 0, frameOverhead+len(body)), magic...)
	b = le.AppendUint32(le.AppendUint32(b, uint32(format)), uint32(len(body)))
	b = append(b, body...)
	return le.AppendUint32(b, checksum(0, b))
}

// readFrame returns the body and the format of the frame that starts a file.
func readFrame(f vfs.File, magic string) ([]byte, Format, error) {
	size, err := f.Size()
	if err != nil {
		return nil, 0, err
	}
	head, err := readAt(f, 0, frameHead)
	if err != nil {
		return nil, 0, err
	}
	length := frameOverhead + int64(le.Uint32(head[12:]))
	if string(head[:8]) != magic || length > size {
		return nil, 0, fmt.Errorf("%w: bad header", errDamaged)
	}
	b, err := readAt(f, 0, length)
	if err != nil {
		return nil, 0, err
	}
	format, good := Format(le.Uint32(b[8:])), le.Uint32(b[length-4:]) == checksum(0, b[:length-4])
	switch {
	case !good && format > LatestFormat:
		return nil, 0, fmt.Errorf("%w, or in the newer format %d", errDamaged, format)
	case !good:
		return nil, 0, fmt.Errorf("%w: the header fails its checksum", errDamaged)
	case format > LatestFormat:
		return nil, 0, fmt.Errorf("%w, in format %d where this one reads up to %d: run the newer version",
			ErrNewerFormat, format, LatestFormat)
	case format < Format1:
		return nil, 0, fmt.Errorf("%w: there is no format %d", errUnknownFields, format)
	}
	return b[frameHead : length-4], format, nil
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
