package metadata

import (
	"bytes"
	"fmt"
	"io"
	"strings"
	"testing"
)

func TestSnapshotIsCompressedFromVersion2On(t *testing.T) {
	m := newMachine(latestVersion, func(error) {})
	for i := range 10_000 { // These take several batches of lines.
		noError(t, m.state.Apply(CreateTopic{Name: fmt.Sprint("persistent://public/default/t", i)}))
	}
	for version := 1; version <= 2; version++ {
		noError(t, m.state.Apply(RaiseVersion{Version: version}))
		var stored bytes.Buffer
		noError(t, m.snapshot().encode(&stored))
		text := snapshotText(t, m.state.snapshot())
		if plain := strings.HasSuffix(stored.String(), text); plain != (version == 1) ||
			!plain && stored.Len() > len(text)/5 {
			t.Errorf("at version %d, %d bytes of text are stored as %d", version, len(text), stored.Len())
		}
		restore := func(data []byte) (*machine, error) {
			restored := newMachine(latestVersion, func(error) {})
			return restored, restored.Restore(io.NopCloser(bytes.NewReader(data)))
		}
		restored, err := restore(stored.Bytes())
		noError(t, err)
		if snapshotText(t, restored.state.snapshot()) != text {
			t.Errorf("at version %d another state was restored", version)
		}
		if a, b := m.snapshotBytes.Load(), restored.snapshotBytes.Load(); a != int64(len(text)) || a != b {
			t.Errorf("snapshots are paced by %d bytes, and by %d after a restore; want %d", a, b, len(text))
		}
		if _, err := restore(stored.Bytes()[:stored.Len()/2]); err == nil {
			t.Errorf("at version %d half a snapshot was restored", version)
		}
	}
}

func TestTopicLimitOfVersion1EndsWithTheUpgrade(t *testing.T) {
	g := &Group{config: GroupConfig{MaxTopics: 5, MaxTopicsAtVersion1: 2}, machine: newMachine(latestVersion, nil)}
	before := g.maxTopics()
	noError(t, g.State().Apply(RaiseVersion{Version: 2}))
	if after := g.maxTopics(); before != 2 || after != 5 {
		t.Errorf("the limit is %d at version 1 and %d at version 2, want 2 and 5", before, after)
	}
}
