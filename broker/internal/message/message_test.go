package message

import (
	"bytes"
	"errors"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/klauspost/compress/snappy"
	"github.com/klauspost/compress/zlib"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"

	"github.com/weir/weir/broker/internal/message/field"
)

func number(tag uint64, n int64) []byte { return field.AppendNumber(nil, tag, uint64(n)) }
func text(tag uint64, s string) []byte  { return field.AppendBytes(nil, tag, s) }

var required = slices.Concat(text(tagProducer, "p"), number(tagSequenceID, 7), number(tagPublishTime, 1000))

func frameOf(payload []byte, fields ...[]byte) []byte {
	return assemble(slices.Concat(required, slices.Concat(fields...)), payload)
}

var samples = []Message{
	{Subject: []byte("orders.new"), Payload: []byte("one"),
		Properties: []Property{{"B", "1"}, {"A", ""}, {"B", "2\r\n"}}},
	{Payload: []byte{}},
	{Key: []byte("k"), EventTime: 99, Payload: bytes.Repeat([]byte("long "), 500)},
}

func compressedFrames(t testing.TB) (frames [][]byte, plainSize int) {
	var b Builder
	for _, m := range samples {
		b.Add(m)
	}
	plain := b.members
	block := make([]byte, lz4.CompressBlockBound(len(plain)))
	n, err1 := lz4.CompressBlock(plain, block, nil)
	var flushed bytes.Buffer // never closed, as from Java
	w := zlib.NewWriter(&flushed)
	_, err2 := w.Write(plain)
	encoder, err3 := zstd.NewWriter(nil)
	if err := errors.Join(err1, err2, err3, w.Flush()); err != nil {
		t.Fatal(err)
	}
	payloads := [][]byte{block[:n], flushed.Bytes(), encoder.EncodeAll(plain, nil), snappy.Encode(nil, plain)}
	for i, payload := range payloads {
		frames = append(frames, frameOf(payload, number(tagBatchCount, 3),
			number(tagCompression, int64(i+1)), number(tagUncompressedSize, int64(len(plain)))))
	}
	return frames, len(plain)
}

func TestBuiltBatchUnpacksToItsMessages(t *testing.T) {
	var b Builder
	for range 2 { // The second batch reuses the buffer.
		for _, m := range samples {
			b.Add(m)
		}
		size := int64(b.Size())
		e := b.Finish("gatherer", 5, time.UnixMilli(1234))
		info, err := Check(e.Body())
		want := Info{Count: 3, Batched: true, Producer: []byte("gatherer"), SequenceID: 5, HighestSequenceID: 5,
			PublishTime: 1234, PlainSize: size}
		if err != nil || e.Count() != 3 || !reflect.DeepEqual(info, want) {
			t.Fatalf("Check = %+v, %v; entry of %d", info, err, e.Count())
		}
		if got, err := Unpack(e.Body(), 0); err != nil || !reflect.DeepEqual(got, samples) {
			t.Fatalf("Unpack = %+v, %v", got, err)
		}
	}
}

func TestBatchHasAKeyOnlyIfItsMessagesShareOne(t *testing.T) {
	var b Builder
	for keys, want := range map[string]string{"aaa": "a", "aba": "", "b": "b"} {
		for _, key := range []byte(keys) {
			b.Add(Message{Key: []byte{key}})
		}
		if info, err := Peek(b.Finish("p", 0, time.Now()).Body()); err != nil || string(info.Key) != want {
			t.Errorf("keys %s: batch key %q, %v", keys, info.Key, err)
		}
	}
}

func TestUnpackSingleMessage(t *testing.T) {
	property := field.AppendBytes(nil, tagProperty, slices.Concat(text(tagPairName, "n"), text(tagPairValue, "v")))
	frame := frameOf([]byte("hi"), property, text(tagKey, "a2V5"), number(tagKeyIsBase64, 1), number(tagEventTime, 3))
	want := []Message{{Key: []byte("key"), Properties: []Property{{"n", "v"}}, EventTime: 3, Payload: []byte("hi")}}
	if got, err := Unpack(frame, 0); err != nil || !reflect.DeepEqual(got, want) {
		t.Fatalf("Unpack = %+v, %v", got, err)
	}
}

func TestUnpackEveryCompressionWithinItsBound(t *testing.T) {
	frames, size := compressedFrames(t)
	for i, frame := range frames {
		if got, err := Unpack(frame, size); err != nil || !reflect.DeepEqual(got, samples) {
			t.Errorf("compression %d: %d messages, %v", i+1, len(got), err)
		}
		if whole, err := Whole(frame, size); err != nil || len(whole.Payload) != size {
			t.Errorf("compression %d: Whole has %d bytes, %v", i+1, len(whole.Payload), err)
		}
		if _, err := Unpack(frame, size-1); !errors.Is(err, ErrTooLarge) {
			t.Errorf("compression %d over the bound: %v", i+1, err)
		}
		stated := number(tagUncompressedSize, int64(size))
		understated := bytes.Replace(frame, stated, number(tagUncompressedSize, 200), 1)
		if _, err := Unpack(understated, size); !errors.Is(err, ErrMalformed) {
			t.Errorf("compression %d with an understated size: %v", i+1, err)
		}
	}
}

func TestOpaqueFramesSayWhy(t *testing.T) {
	key := field.AppendBytes(nil, tagEncryptionKey, slices.Concat(text(tagPairName, "n"), text(tagPairValue, "v")))
	for want, frame := range map[error][]byte{
		ErrEncrypted: frameOf([]byte("x"), key),
		ErrChunked:   frameOf([]byte("x"), text(tagUUID, "u"), number(tagChunks, 2), number(tagChunkID, 1)),
	} {
		if _, err := Check(frame); err != nil {
			t.Errorf("%v: Check: %v", want, err)
		}
		if _, err := Unpack(frame, 100); !errors.Is(err, want) {
			t.Errorf("Unpack: %v, want %v", err, want)
		}
		if whole, err := Whole(frame, 100); err != nil || string(whole.Payload) != "x" {
			t.Errorf("%v: Whole = %q, %v", want, whole.Payload, err)
		}
	}
}

func TestPeekPrefersTheOrderingKeyAndDoesNotAllocate(t *testing.T) {
	frame := frameOf(nil, text(tagOrderingKey, "order"), text(tagKey, "partition"), number(tagDeliverAt, 5))
	var info Info
	if allocs := testing.AllocsPerRun(10, func() { info, _ = Peek(frame) }); allocs != 0 {
		t.Errorf("%v allocations", allocs)
	}
	if string(info.Key) != "order" || info.DeliverAt != 5 || info.Count != 1 || info.Batched {
		t.Errorf("Peek = %+v", info)
	}
}

func TestCheckRefuses(t *testing.T) {
	flipped := frameOf([]byte("payload"))
	flipped[len(flipped)-1] ^= 1
	if _, err := Check(flipped); !errors.Is(err, ErrChecksum) {
		t.Errorf("flipped bit: %v", err)
	}
	for name, frame := range map[string][]byte{
		"empty":               nil,
		"no publish time":     assemble(slices.Concat(text(tagProducer, "p"), number(tagSequenceID, 1)), nil),
		"not protobuf":        frameOf(nil, []byte{0xff}),
		"empty batch":         frameOf(nil, number(tagBatchCount, 0)),
		"negative batch":      frameOf(nil, number(tagBatchCount, -1)),
		"overstated batch":    frameOf(make([]byte, 100), number(tagBatchCount, 1000)),
		"unknown compression": frameOf(nil, number(tagCompression, 9)),
		"chunk past the last": frameOf(nil, number(tagChunks, 2), number(tagChunkID, 2)),
		"half a property":     frameOf(nil, field.AppendBytes(nil, tagProperty, text(tagPairName, "n"))),
		"marker":              frameOf(nil, number(tagMarker, 10)),
	} {
		if _, err := Check(frame); !errors.Is(err, ErrMalformed) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func FuzzFrame(f *testing.F) {
	frames, _ := compressedFrames(f)
	for _, frame := range append(frames, frameOf([]byte("x"), text(tagKey, "k"))) {
		f.Add(frame)
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		frame = slices.Clone(frame)
		if len(frame) >= ChecksumSize {
			Seal(frame) // or nothing gets past the checksum
		}
		messages, unpackErr := Unpack(frame, 1<<16)
		info, err := Check(frame)
		if err != nil {
			return
		}
		if peeked, err := Peek(frame); err != nil || !reflect.DeepEqual(peeked, info) {
			t.Fatalf("Peek = %+v, %v; Check = %+v", peeked, err, info)
		}
		if unpackErr == nil && len(messages) != info.Count {
			t.Fatalf("%d messages in a frame of %d", len(messages), info.Count)
		}
	})
}

func FuzzBuilder(f *testing.F) {
	f.Add("a.b", "key", "name", "value", []byte("payload"), int64(1))
	f.Fuzz(func(t *testing.T, subject, key, name, value string, payload []byte, eventTime int64) {
		var b Builder
		m := Message{Subject: []byte(subject), Key: []byte(key), Properties: []Property{{name, value}},
			EventTime: eventTime, Payload: payload}
		b.Add(m)
		b.Add(m)
		frame := b.Finish(name, 0, time.Now()).Body()
		_, checkErr := Check(frame)
		messages, err := Unpack(frame, 0)
		if checkErr != nil || err != nil || len(messages) != 2 {
			t.Fatalf("%d messages; %v, %v", len(messages), checkErr, err)
		}
		if got := messages[1]; string(got.Subject) != subject || string(got.Key) != key || got.EventTime != eventTime ||
			!slices.Equal(got.Properties, m.Properties) || !bytes.Equal(got.Payload, payload) {
			t.Fatalf("got %+v, want %+v", got, m)
		}
	})
}
