package wire

import (
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/weir/weir/broker/internal/message/field"
)

// The commands here come once for each entry, or carry an id for each message. Generated code
// would allocate for every field of them.

const (
	tagSession = 1<<3 | field.Varint // the producer or consumer, in every command here

	tagSendSequenceID      = 2<<3 | field.Varint
	tagSendTransactionLow  = 4<<3 | field.Varint
	tagSendTransactionHigh = 5<<3 | field.Varint
	tagSendHighest         = 6<<3 | field.Varint

	tagReceiptID      = 3<<3 | field.Delimited
	tagReceiptHighest = 4<<3 | field.Varint

	tagDeliveryID           = 2<<3 | field.Delimited
	tagDeliveryRedeliveries = 3<<3 | field.Varint
	tagDeliveryUnacked      = 4<<3 | field.Varint
	tagDeliveryEpoch        = 5<<3 | field.Varint

	tagAckCumulative      = 2<<3 | field.Varint
	tagAckID              = 3<<3 | field.Delimited
	tagAckTransactionLow  = 6<<3 | field.Varint
	tagAckTransactionHigh = 7<<3 | field.Varint
	tagAckRequest         = 8<<3 | field.Varint

	tagFlowPermits = 2<<3 | field.Varint

	tagIDLedger        = 1<<3 | field.Varint
	tagIDEntry         = 2<<3 | field.Varint
	tagIDPartition     = 3<<3 | field.Varint
	tagIDUnacked       = 5<<3 | field.Varint
	tagIDUnackedPacked = 5<<3 | field.Delimited
)

// ID names an entry.
type ID struct{ Ledger, Entry int64 }

func (id ID) append(b []byte, tag uint64, partition int32) []byte {
	var room [40]byte
	fields := field.AppendNumber(room[:0], tagIDLedger, uint64(id.Ledger))
	fields = field.AppendNumber(fields, tagIDEntry, uint64(id.Entry))
	if partition >= 0 { // Unset reads as -1.
		fields = field.AppendNumber(fields, tagIDPartition, uint64(partition))
	}
	return field.AppendBytes(b, tag, fields)
}

// Send is the command ahead of a published entry.
type Send struct {
	Producer, SequenceID, HighestSequenceID uint64
	Transactional                           bool
}

// DecodeSend reads the body of a SEND.
func DecodeSend(body []byte) (Send, error) {
	var send Send
	var hasProducer, hasSequenceID bool
	s := field.Scan(body)
	for s.Next() {
		switch s.Tag {
		case tagSession:
			send.Producer, hasProducer = s.Number, true
		case tagSendSequenceID:
			send.SequenceID, hasSequenceID = s.Number, true
		case tagSendHighest:
			send.HighestSequenceID = s.Number
		case tagSendTransactionLow, tagSendTransactionHigh:
			send.Transactional = send.Transactional || s.Number != 0
		}
	}
	if s.Broken || !hasProducer || !hasSequenceID {
		return Send{}, malformed("SEND is garbled, or lacks its producer or sequence id")
	}
	return send, nil
}

// AppendReceipt appends the frame that says that a SEND is stored under id.
func AppendReceipt(b []byte, send Send, id ID) []byte {
	var room [80]byte
	body := field.AppendNumber(room[:0], tagSession, send.Producer)
	body = field.AppendNumber(body, tagSendSequenceID, send.SequenceID)
	body = id.append(body, tagReceiptID, -1)
	body = field.AppendNumber(body, tagReceiptHighest, send.HighestSequenceID)
	return AppendFrame(b, TypeReceipt, body, 0)
}

// Delivery is the command ahead of an entry sent to a consumer.
type Delivery struct {
	Consumer     uint64
	ID           ID
	Partition    int32 // -1 for none
	Redeliveries uint32
	// Unacked has a bit for each message of a partly acknowledged batch; otherwise it is empty.
	Unacked []uint64
	// Epoch is stamped only if HasEpoch: Java drops what carries an older one, 0 included.
	Epoch    uint64
	HasEpoch bool
}

// Append appends the frame, up to where payloadSize bytes must follow.
func (d *Delivery) Append(b []byte, payloadSize int) []byte {
	var room [128]byte
	body := field.AppendNumber(room[:0], tagSession, d.Consumer)
	body = d.ID.append(body, tagDeliveryID, d.Partition)
	if d.Redeliveries > 0 {
		body = field.AppendNumber(body, tagDeliveryRedeliveries, uint64(d.Redeliveries))
	}
	for _, word := range d.Unacked {
		body = field.AppendNumber(body, tagDeliveryUnacked, word)
	}
	if d.HasEpoch {
		body = field.AppendNumber(body, tagDeliveryEpoch, d.Epoch)
	}
	return AppendFrame(b, TypeDelivery, body, payloadSize)
}

// DecodeFlow reads the body of a FLOW.
func DecodeFlow(body []byte) (consumer uint64, permits uint32, err error) {
	var hasConsumer, hasPermits bool
	s := field.Scan(body)
	for s.Next() {
		switch s.Tag {
		case tagSession:
			consumer, hasConsumer = s.Number, true
		case tagFlowPermits:
			permits, hasPermits = uint32(s.Number), true
		}
	}
	if s.Broken || !hasConsumer || !hasPermits {
		return 0, 0, malformed("FLOW is garbled, or lacks its consumer or permits")
	}
	return consumer, permits, nil
}

// Ack acknowledges entries, or parts of them.
type Ack struct {
	Consumer   uint64
	Cumulative bool
	// Request is to be answered if WantsAnswer.
	Request       uint64
	WantsAnswer   bool
	Transactional bool
	Entries       []AckedEntry

	words []uint64 // backs every Unacked
}

// AckedEntry is one id of an Ack.
type AckedEntry struct {
	ID
	// Unacked has a bit set for each message of the batch that is not acknowledged. Missing words
	// are 0, so without any the whole entry is.
	Unacked []uint64
}

// Decode reads the body of an ACK, reusing the memory of the one that a held before.
func (a *Ack) Decode(body []byte) error {
	*a = Ack{Entries: a.Entries[:0], words: a.words[:0]}
	var hasConsumer, hasKind bool
	s := field.Scan(body)
	for s.Next() {
		switch s.Tag {
		case tagSession:
			a.Consumer, hasConsumer = s.Number, true
		case tagAckCumulative:
			a.Cumulative, hasKind = s.Number == 1, s.Number <= 1
		case tagAckRequest:
			a.Request, a.WantsAnswer = s.Number, true
		case tagAckTransactionLow, tagAckTransactionHigh:
			a.Transactional = a.Transactional || s.Number != 0
		case tagAckID:
			if !a.addEntry(s.Bytes) {
				return malformed("ACK has a garbled message id")
			}
		}
	}
	if s.Broken || !hasConsumer || !hasKind {
		return malformed("ACK is garbled, or lacks its consumer or kind")
	}
	return nil
}

func (a *Ack) addEntry(id []byte) bool {
	var e AckedEntry
	var hasLedger, hasEntry bool
	start := len(a.words)
	s := field.Scan(id)
	for s.Next() {
		switch s.Tag {
		case tagIDLedger:
			e.Ledger, hasLedger = int64(s.Number), true
		case tagIDEntry:
			e.Entry, hasEntry = int64(s.Number), true
		case tagIDUnacked:
			a.words = append(a.words, s.Number)
		case tagIDUnackedPacked:
			for packed := s.Bytes; len(packed) > 0; {
				word, n := protowire.ConsumeVarint(packed)
				if n < 0 {
					return false
				}
				a.words, packed = append(a.words, word), packed[n:]
			}
		}
	}
	if end := len(a.words); end > start {
		e.Unacked = a.words[start:end:end]
	}
	a.Entries = append(a.Entries, e)
	return !s.Broken && hasLedger && hasEntry
}
