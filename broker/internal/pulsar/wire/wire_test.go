package wire

import (
	"bytes"
	"errors"
	"io"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/weir/weir/broker/internal/message/field"
)

func ackBody(t testing.TB, positions ...*MessageIdData) []byte {
	body := field.AppendNumber(field.AppendNumber(nil, tagSession, 4), tagAckType, 0)
	for _, p := range positions {
		id, err := p.MarshalVT()
		if err != nil {
			t.Fatal(err)
		}
		body = field.AppendBytes(body, tagAckID, id)
	}
	return body
}

func TestFramesSurviveAnySplitOfTheStream(t *testing.T) {
	long := strings.Repeat("t", 3*BufferSize)
	payload := bytes.Repeat([]byte("p"), 2*BufferSize)
	stream := slices.Concat(
		Encode(TypePing, &CommandPing{}),
		Encode(TypeLookup, &CommandLookupTopic{Topic: &long, RequestId: new(uint64(9))}),
		AppendFrame(nil, TypeSend, nil, len(payload)), payload,
		Encode(TypePong, &CommandPong{}))
	for _, source := range []io.Reader{bytes.NewReader(stream), iotest.OneByteReader(bytes.NewReader(stream))} {
		r := NewReader(source)
		next := func(want Type) Frame {
			f, err := r.Next(1 << 20)
			if err != nil || f.Type != want {
				t.Fatalf("frame of type %d, %v; want %d", f.Type, err, want)
			}
			return f
		}
		next(TypePing)
		var lookup CommandLookupTopic
		if err := next(TypeLookup).Decode(&lookup); err != nil || lookup.GetTopic() != long {
			t.Fatalf("topic of %d bytes, %v", len(lookup.GetTopic()), err)
		}
		got := make([]byte, next(TypeSend).PayloadSize)
		if _, err := io.ReadFull(r, got); err != nil || !bytes.Equal(got, payload) {
			t.Fatalf("payload of %d bytes, %v", len(got), err)
		}
		next(TypePong)
		if _, err := r.Next(1 << 20); !errors.Is(err, io.EOF) || r.buffer != nil {
			t.Fatalf("at the end: %v; holds a buffer: %v", err, r.buffer != nil)
		}
	}
}

func TestBadFramesNameTheirCause(t *testing.T) {
	for stream, cause := range map[string]string{
		"\x00\x10\x00\x00\x00\x00\x00\x02":                 "the limit is 1000",
		"GET / HTTP/1.1\r\n":                               "looks like HTTP",
		"\x16\x03\x01\x02\x00\x01\x00\x01":                 "looks like TLS",
		"\x00\x00\x00\x05\x00\x00\x00\x09":                 "a command of 9 bytes in a frame of 5",
		"\x00\x00\x00\x05\x00\x00\x00\x01\xff":             "not protobuf",
		"\x00\x00\x00\x08\x00\x00\x00\x04\x08\x02\x1a\x00": "type 2 with a body of type 3",
		"\x00\x00\x00\x08\x00\x00\x00\x04\x08":             "unexpected EOF",
	} {
		_, err := NewReader(strings.NewReader(stream)).Next(1000)
		if err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%q: %v, want %q", stream, err, cause)
		}
	}
}

func TestAckMasksMayBePackedOrNot(t *testing.T) {
	body := ackBody(t, &MessageIdData{LedgerId: new(int64(1)), EntryId: new(int64(-1))},
		&MessageIdData{LedgerId: new(int64(1)), EntryId: new(int64(2)), AckSet: []uint64{1 << 63, 5}})
	packed := field.AppendNumber(field.AppendNumber(nil, tagIDLedger, 1), tagIDEntry, 3)
	packed = field.AppendBytes(packed, tagIDAckSetPacked, protowire.AppendVarint([]byte{6}, 300))
	body = field.AppendBytes(body, tagAckID, packed)

	var ack CommandAck
	want := []AckedID{{ID: ID{1, -1}}, {ID{1, 2}, []uint64{1 << 63, 5}}, {ID{1, 3}, []uint64{6, 300}}}
	err := ack.Decode(body)
	if err != nil || ack.ConsumerID != 4 || ack.HasRequestID || !reflect.DeepEqual(ack.MessageIDs, want) {
		t.Fatalf("Decode = %+v, %v", ack, err)
	}
}

func TestHotCommandsDoNotAllocate(t *testing.T) {
	id := &MessageIdData{LedgerId: new(int64(1)), EntryId: new(int64(2)), AckSet: []uint64{3}}
	acks := ackBody(t, slices.Repeat([]*MessageIdData{id}, 2000)...)
	pair := field.AppendNumber(field.AppendNumber(nil, tagSession, 1), tagSendSequenceID, 2)
	var ack CommandAck
	allocs := testing.AllocsPerRun(10, func() {
		var room [128]byte
		send, sendErr := DecodeSend(pair)
		_, _, flowErr := DecodeFlow(pair)
		if err := ack.Decode(acks); err != nil || sendErr != nil || flowErr != nil {
			t.Fatal(err, sendErr, flowErr)
		}
		AppendSendReceipt(room[:0], send, ID{1, 2})
		(&CommandMessage{MessageID: ID{1, 2}, AckSet: ack.MessageIDs[0].AckSet}).Append(room[:0], 100)
	})
	if allocs != 0 {
		t.Errorf("%v allocations", allocs)
	}
}

func FuzzReader(f *testing.F) {
	f.Add(Encode(TypeConnect, &CommandConnect{ClientVersion: new("v")}))
	id := &MessageIdData{LedgerId: new(int64(1)), EntryId: new(int64(2)), AckSet: []uint64{3}}
	f.Add(AppendFrame(nil, TypeAck, ackBody(f, id), 0))
	f.Add(append(AppendFrame(nil, TypeSend, []byte{8, 1, 16, 2}, 3), "abc"...))
	f.Fuzz(func(t *testing.T, stream []byte) {
		const limit = 1 << 17
		r := NewReader(bytes.NewReader(stream))
		for {
			frame, err := r.Next(limit)
			if err != nil {
				return
			}
			if frame.PayloadSize < 0 || len(frame.Body)+frame.PayloadSize > limit {
				t.Fatalf("a body of %d bytes and a payload of %d", len(frame.Body), frame.PayloadSize)
			}
			_, sendErr := DecodeSend(frame.Body)
			_, _, flowErr := DecodeFlow(frame.Body)
			for _, err := range []error{
				sendErr, flowErr, new(CommandAck).Decode(frame.Body), frame.Decode(new(CommandConnect)),
				frame.Decode(new(CommandSubscribe)), frame.Decode(new(CommandProducer)),
				frame.Decode(new(CommandRedeliverUnacknowledgedMessages)),
			} {
				if err != nil && !errors.Is(err, ErrMalformed) {
					t.Fatalf("an error of no known kind: %v", err)
				}
			}
			if r.Discard(frame.PayloadSize) != nil {
				return
			}
		}
	})
}
