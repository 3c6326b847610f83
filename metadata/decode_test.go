package metadata

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"strings"
	"testing"
)

// withNovelField returns an encoded command as a newer release might write it, with one more field after opening.
func withNovelField(t *testing.T, c Command, opening string) []byte {
	t.Helper()
	data, err := encodeCommand(c)
	noError(t, err)
	data = append(data[:4:4], bytes.Replace(data[4:], []byte(opening), []byte(opening+`"novel":1,`), 1)...)
	binary.LittleEndian.PutUint32(data, crc32.Checksum(data[4:], castagnoli))
	return data
}

func TestOnlyANodesRecordMayHaveUnknownFields(t *testing.T) {
	_, err := decodeCommand(withNovelField(t, RollLog{}, `"log":{`))
	errorSays(t, err, `RollLog: json: unknown field "novel"`)
	register := RegisterNode{Node: Node{Name: "a", Store: "s", MaxVersion: 9}}
	if got, err := decodeCommand(withNovelField(t, register, `"node":{`)); got != register || err != nil {
		t.Fatalf("a newer node's registration gave %+v, %v", got, err)
	}

	state := NewState()
	noError(t, state.Apply(register))
	var snapshot strings.Builder
	noError(t, state.snapshot().encode(&snapshot))
	restore := func(opening string) error {
		if !strings.Contains(snapshot.String(), opening) {
			t.Fatalf("the snapshot lacks %s", opening)
		}
		text := strings.Replace(snapshot.String(), opening, opening+`"novel":1,`, 1)
		return NewState().restore(strings.NewReader(text))
	}
	noError(t, restore(`"node":{`))
	for _, opening := range []string{`"cluster":{`, `"tenant":{`, `"namespace":{`} {
		errorSays(t, restore(opening), `"novel"`)
	}
}
