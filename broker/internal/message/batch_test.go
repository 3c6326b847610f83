package message

import (
	"encoding/binary"
	"errors"
	"fmt"
	"testing"

	"github.com/weir/weir/broker/internal/message/field"
)

// numberedBatch returns a batch with a key, whose members have these ids. A negative id is left out.
func numberedBatch(t testing.TB, compression, outerID uint64, ids ...int64) []byte {
	var plain []byte
	for _, id := range ids {
		payload := fmt.Sprint("m", id)
		member := field.AppendNumber(nil, tagMemberSize, uint64(len(payload)))
		if id >= 0 {
			member = field.AppendNumber(member, tagMemberSequenceID, uint64(id))
		}
		plain = append(append(binary.BigEndian.AppendUint32(plain, uint32(len(member))), member...), payload...)
	}
	metadata := field.AppendBytes(field.AppendBytes(nil, tagProducer, "p"), tagKey, "k")
	for _, f := range [][2]uint64{
		{tagSequenceID, outerID}, {tagPublishTime, 5}, {tagCompression, compression},
		{tagUncompressedSize, uint64(len(plain))},
		{tagBatchCount, uint64(len(ids))}, {tagHighestSequenceID, uint64(max(ids[len(ids)-1], 0))},
	} {
		metadata = field.AppendNumber(metadata, f[0], f[1])
	}
	payload, err := compress(compression, plain)
	if err != nil {
		t.Fatal(err)
	}
	return assemble(metadata, payload)
}

func TestCutKeepsTheChosenMembersAndTheRestOfTheMetadata(t *testing.T) {
	var b Batch
	for compression := range uint64(compressionSnappy + 1) {
		if err := b.Open(numberedBatch(t, compression, 1, 1, 3, 4, 8), 1<<10); err != nil {
			t.Fatal(err)
		}
		frame, err := b.Cut([]int{1, 2})
		if err != nil {
			t.Fatal(err)
		}
		frame = Rename(frame, "other")
		info, checkErr := Check(frame)
		messages, err := Unpack(frame, 1<<10)
		if err = errors.Join(checkErr, err); err != nil {
			t.Fatal(err)
		}
		got := fmt.Sprintf("%s %s %d-%d at %d:",
			info.Producer, info.Key, info.SequenceID, info.HighestSequenceID, info.PublishTime)
		for _, m := range messages {
			got += fmt.Sprintf(" %d=%s", m.SequenceID, m.Payload)
		}
		if got != "other k 3-4 at 5: 3=m3 4=m4" || info.Compressed != (compression != compressionNone) {
			t.Errorf("compression %d: got %s", compression, got)
		}
	}
}

func TestOpenRefusesIDsThatItCannotTrust(t *testing.T) {
	for name, test := range map[string]struct {
		frame []byte
		want  error
	}{
		"a member has no id":           {numberedBatch(t, compressionNone, 1, 1, -1), ErrUnnumbered},
		"no member has the frame's id": {numberedBatch(t, compressionNone, 7, 0, 1), ErrUnnumbered},
		"it is too large":              {numberedBatch(t, compressionZlib, 1, 1, 2, 3), ErrTooLarge},
		"the last member has its id":   {numberedBatch(t, compressionNone, 2, 1, 2), nil},
	} {
		if err := new(Batch).Open(test.frame, 20); !errors.Is(err, test.want) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func FuzzCut(f *testing.F) {
	f.Add(numberedBatch(f, compressionNone, 1, 1, 2))
	f.Add(numberedBatch(f, compressionLZ4, 1, 1, 2, 3))
	f.Fuzz(func(t *testing.T, frame []byte) {
		if len(frame) < headerSize {
			return
		}
		Seal(frame)
		var b Batch
		if _, err := Check(frame); err != nil || b.Open(frame, 1<<16) != nil {
			return
		}
		last := b.Members[len(b.Members)-1].SequenceID
		cut, err := b.Cut([]int{len(b.Members) - 1})
		_, checkErr := Check(cut)
		if err = errors.Join(err, checkErr, b.Open(cut, 1<<16)); err != nil || b.Members[0].SequenceID != last {
			t.Errorf("the cut batch is not its last member: %v", err)
		}
	})
}
