package message

import (
	"bytes"
	"errors"
	"reflect"
	"testing"
)

func TestStripKeepsThePlacesAndTheOtherMembers(t *testing.T) {
	frames, plainSize := compressedFrames(t)
	var b Builder
	for _, m := range samples {
		b.Add(m)
	}
	frames = append(frames, frameOf(b.members, number(tagBatchCount, 3)))
	for _, frame := range frames {
		stripped := Strip(frame, plainSize, func(index int) bool { return index == 2 })
		info, checkErr := Check(stripped)
		messages, err := Unpack(stripped, plainSize)
		if err = errors.Join(checkErr, err); err != nil {
			t.Fatal(err)
		}
		before, _ := Peek(frame)
		if info.Count != 3 || info.SequenceID != before.SequenceID || info.Compressed != before.Compressed ||
			len(stripped) >= len(frame) {
			t.Errorf("%d bytes with %+v became %d with %+v", len(frame), before, len(stripped), info)
		}
		if want := []Message{samples[0], samples[1], {Payload: []byte{}}}; !reflect.DeepEqual(messages, want) {
			t.Errorf("the stripped batch holds %+v", messages)
		}
		plain, _ := Whole(stripped, plainSize)
		if !bytes.HasSuffix(plain.Payload, []byte{0, 0, 0, 4, 3 << 3, 0, 4 << 3, 1}) {
			t.Errorf("the last member is not marked compacted_out: %x", plain.Payload)
		}
	}
}

func TestStripLeavesWholeWhatItCannotOpen(t *testing.T) {
	frames, plainSize := compressedFrames(t)
	var b Builder
	b.Add(samples[2])
	for name, frame := range map[string][]byte{
		"too large": frames[0],
		"encrypted": frameOf(b.members[:100], number(tagBatchCount, 1), text(tagEncryptionKey, "")),
		"cut short": frameOf(b.members[:100], number(tagBatchCount, 1)),
		"no batch":  frameOf(b.members),
		"no frame":  []byte("x"),
	} {
		if got := Strip(frame, plainSize-1, func(int) bool { return true }); !bytes.Equal(got, frame) {
			t.Errorf("%s: the frame was changed", name)
		}
		if MemberSizes(frame, plainSize-1, func(int, int) {}) {
			t.Errorf("%s: its members have sizes", name)
		}
	}
}
