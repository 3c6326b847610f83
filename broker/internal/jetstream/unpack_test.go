package jetstream

import (
	"bytes"
	"compress/zlib"
	"encoding/binary"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/weir/weir/broker/internal/budget"
	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/topic"
)

// zipped returns a compressed batch of one message.
func zipped(m message.Message) entry.Entry {
	var b message.Builder
	b.Add(m)
	size := b.Size()
	plain := b.Finish("p", 0, time.Now()).Body()
	var members bytes.Buffer
	w := zlib.NewWriter(&members)
	_, _ = w.Write(plain[len(plain)-size:]) // a buffer takes everything
	_ = w.Close()
	const compressionField, zlibKind, metadataStart = 8, 2, message.ChecksumSize + 4
	head := protowire.AppendTag(slices.Clone(plain[:len(plain)-size]), compressionField, protowire.VarintType)
	head = append(head, zlibKind)
	binary.BigEndian.PutUint32(head[message.ChecksumSize:], uint32(len(head)-metadataStart))
	e := entry.Alloc(len(head) + members.Len())
	e.SetCount(1)
	copy(e.Body(), append(head, members.Bytes()...))
	return e
}

func TestAllThatABatchUnpacksToCountsAgainstARead(t *testing.T) {
	env := &topic.Env{Memory: &budget.Plan{Reads: budget.NewShare(16 << 20)}}
	for what, m := range map[string]message.Message{
		"payload":         {Payload: make([]byte, 1<<20)},
		"subject":         {Subject: make([]byte, 1<<20)},
		"long property":   {Properties: []message.Property{{Name: "k", Value: strings.Repeat("v", 1<<20)}}},
		"many properties": {Properties: make([]message.Property, 20_000)},
	} {
		u := unpacker{env: env, cache: new(unpackedCache)}
		if got := u.all(slices.Repeat([]entry.Entry{zipped(m)}, 10), nil); len(got) != 1 {
			t.Errorf("%s: unpacked %d batches at once, and one is more than a read may hold", what, len(got))
		}
	}
}
