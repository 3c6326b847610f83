package bare

import (
	"crypto/rand"
	"encoding/binary"
	"hash/crc32"
	"time"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/weir/weir/cmd/internal/wire"
)

// fields holds the first fields of a protobuf message, by their numbers. Unlike [wire.Fields], it reads them in one
// pass.
type fields [4]struct {
	number uint64
	bytes  []byte
}

// parse reports whether the message is well formed. No command that is read here has a field of a fixed width.
func (f *fields) parse(b []byte) bool {
	*f = fields{}
	for len(b) > 0 {
		tag, n := binary.Uvarint(b)
		if n <= 0 {
			return false
		}
		value, m := binary.Uvarint(b[n:])
		if m <= 0 {
			return false
		}
		b = b[n+m:]
		var bytes []byte
		if protowire.Type(tag&7) == protowire.BytesType {
			if value > uint64(len(b)) {
				return false
			}
			bytes, b = b[:value], b[value:]
		}
		if field := tag >> 3; field < uint64(len(f)) {
			f[field].number, f[field].bytes = value, bytes
		}
	}
	return true
}

// checksumBytes is the length of the magic number and the checksum that an entry starts with.
const checksumBytes = 6

// prepareEntry returns what follows the command in a publish of count random messages of size bytes.
func prepareEntry(count, size int) []byte {
	var messages []byte
	for range count {
		if count > 1 {
			single := wire.Body{}.Number(wire.MemberSize, uint64(size))
			messages = append(binary.BigEndian.AppendUint32(messages, uint32(len(single))), single...)
		}
		messages = append(messages, make([]byte, size)...)
		rand.Read(messages[len(messages)-size:])
	}
	metadata := wire.Body{}.Text(wire.MetaProducer, "bare").Number(wire.MetaSequenceID, 0).
		Number(wire.MetaPublishTime, uint64(time.Now().UnixMilli())).
		Number(wire.MetaUncompressedSize, uint64(len(messages)))
	if count > 1 {
		metadata = metadata.Number(wire.MetaBatchCount, uint64(count))
	}
	entry := binary.BigEndian.AppendUint32([]byte{0x0e, 0x01, 0, 0, 0, 0}, uint32(len(metadata)))
	entry = append(append(entry, metadata...), messages...)
	binary.BigEndian.PutUint32(entry[2:], crc32.Checksum(entry[checksumBytes:], crc32.MakeTable(crc32.Castagnoli)))
	return entry
}
