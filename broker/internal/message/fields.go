package message

import "google.golang.org/protobuf/encoding/protowire"

// Tags join a field's number to its wire type. As in any protobuf parser, a known number with
// another type is an unknown field.
const (
	varint    = uint64(protowire.VarintType)
	delimited = uint64(protowire.BytesType)

	// The metadata of a frame.
	tagProducer          = 1<<3 | delimited
	tagSequenceID        = 2<<3 | varint
	tagPublishTime       = 3<<3 | varint
	tagProperty          = 4<<3 | delimited
	tagKey               = 6<<3 | delimited
	tagCompression       = 8<<3 | varint
	tagUncompressedSize  = 9<<3 | varint
	tagBatchCount        = 11<<3 | varint
	tagEventTime         = 12<<3 | varint
	tagEncryptionKey     = 13<<3 | delimited
	tagKeyIsBase64       = 17<<3 | varint
	tagOrderingKey       = 18<<3 | delimited
	tagDeliverAt         = 19<<3 | varint
	tagMarker            = 20<<3 | varint
	tagTransactionLow    = 22<<3 | varint
	tagTransactionHigh   = 23<<3 | varint
	tagHighestSequenceID = 24<<3 | varint
	tagUUID              = 26<<3 | delimited
	tagChunks            = 27<<3 | varint
	tagChunkID           = 29<<3 | varint

	// The metadata of one member of a batch.
	tagMemberProperty    = 1<<3 | delimited
	tagMemberKey         = 2<<3 | delimited
	tagMemberSize        = 3<<3 | varint
	tagMemberEventTime   = 5<<3 | varint
	tagMemberKeyIsBase64 = 6<<3 | varint
	tagMemberSubject     = 1000<<3 | delimited

	// A property or an encryption key; only the latter has pairs of its own.
	tagPairName  = 1<<3 | delimited
	tagPairValue = 2<<3 | delimited
	tagPairPair  = 3<<3 | delimited
)

// fields walks a protobuf message without allocating.
type fields struct {
	rest   []byte
	broken bool

	tag    uint64
	number uint64 // the value of a varint field
	bytes  []byte // the value of a delimited field
}

// next moves to the next field. It returns false at the end, and on bytes that are not protobuf.
func (f *fields) next() bool {
	if len(f.rest) == 0 {
		return false
	}
	num, typ, n := protowire.ConsumeTag(f.rest)
	if n < 0 || num > protowire.MaxValidNumber {
		f.broken = true
		return false
	}
	f.tag = protowire.EncodeTag(num, typ)
	value := f.rest[n:]
	switch typ {
	case protowire.VarintType:
		f.number, n = protowire.ConsumeVarint(value)
	case protowire.BytesType:
		f.bytes, n = protowire.ConsumeBytes(value)
		f.bytes = f.bytes[:len(f.bytes):len(f.bytes)]
	case protowire.Fixed32Type, protowire.Fixed64Type:
		n = protowire.ConsumeFieldValue(num, typ, value)
	default: // Groups too: the Java client can't skip one.
		n = -1
	}
	if n < 0 {
		f.broken = true
		return false
	}
	f.rest = value[n:]
	return true
}

// parsePair reads a name and a value, both of which clients require.
func parsePair(b []byte) (name, value []byte, ok bool) {
	for f := (fields{rest: b}); ; {
		if !f.next() {
			return name, value, !f.broken && name != nil && value != nil
		}
		switch f.tag {
		case tagPairName:
			name = f.bytes
		case tagPairValue:
			value = f.bytes
		}
	}
}

func appendNumber(b []byte, tag, value uint64) []byte {
	return protowire.AppendVarint(protowire.AppendVarint(b, tag), value)
}

func appendBytes[T string | []byte](b []byte, tag uint64, value T) []byte {
	return append(appendNumber(b, tag, uint64(len(value))), value...)
}
