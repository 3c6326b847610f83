package topic

import (
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/cursor"
)

// commitOf returns a commit that creates a subscription, padded to span that many entries.
func commitOf(name string, floor int64, pieces int, snapshot bool) []entry.Entry {
	padding := strings.Repeat("x", (pieces-1)*statePieceBytes)
	commit := appendRecord(nil, subscriptionRecord, name, mustJSON(subscriptionSettings{Properties: map[string]string{"pad": padding}}))
	return cutCommit(appendRecord(commit, cursorRecord, name, cursor.New(floor).Snapshot()), snapshot)
}

func replayPieces(t *testing.T, pieces ...[]entry.Entry) []string {
	t.Helper()
	restored := newRestoredState()
	for i, e := range slices.Concat(pieces...) {
		e.Stamp(int64(i), time.Time{})
		if err := restored.addPiece(e); err != nil {
			t.Fatal(err)
		}
	}
	return slices.Sorted(maps.Keys(restored.subscriptions))
}

func TestCommitCountsOnlyOnceItIsWhole(t *testing.T) {
	for name, test := range map[string]struct {
		log  [][]entry.Entry
		want []string
	}{
		"a snapshot replaces what came before": {
			[][]entry.Entry{commitOf("a", 1, 1, false), commitOf("b", 1, 3, true), commitOf("c", 1, 2, false)}, []string{"b", "c"},
		},
		"a snapshot cut short by a crash replaces nothing": {
			[][]entry.Entry{commitOf("a", 1, 1, false), commitOf("b", 1, 3, true)[:2], commitOf("c", 1, 1, false)}, []string{"a", "c"},
		},
		"the end of a commit whose start was trimmed is passed over": {
			[][]entry.Entry{commitOf("a", 1, 3, false)[1:], commitOf("b", 1, 1, false)}, []string{"b"},
		},
	} {
		if got := replayPieces(t, test.log...); !slices.Equal(got, test.want) {
			t.Errorf("%s: got %v, want %v", name, got, test.want)
		}
	}
}

func TestStateOfANewerFormatIsRefused(t *testing.T) {
	e := commitOf("a", 1, 1, false)[0]
	e.Body()[0]++
	if err := newRestoredState().addPiece(e); err == nil || !strings.Contains(err.Error(), "format") {
		t.Errorf("got %v", err)
	}
}

func TestUnknownStateIsRefusedByName(t *testing.T) {
	for want, commit := range map[string][]byte{
		`'z'`:      appendRecord(nil, 'z', "", nil),
		`"frozen"`: appendRecord(nil, factsRecord, "", []byte(`{"frozen":true}`)),
		`"filter"`: appendRecord(nil, subscriptionRecord, "s", []byte(`{"filter":"x"}`)),
		`"ranges"`: appendRecord(nil, dedupRecordV1, "", []byte(`{"through":1,"ranges":[]}`)),
		`"until"`:  appendRecord(nil, claimRecord, "p", []byte(`{"from":1,"until":2}`)),
	} {
		if err := newRestoredState().applyCommit(commit); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v", want, err)
		}
	}
	e := commitOf("a", 1, 1, false)[0]
	e.Body()[1] |= 0x40
	if err := newRestoredState().addPiece(e); err == nil || !strings.Contains(err.Error(), "0x40") {
		t.Errorf("an unknown flag gave %v", err)
	}
}

func FuzzStateCommit(f *testing.F) {
	f.Add(commitOf("a", 7, 1, false)[0].Body()[stateHeaderSize:])
	f.Add(appendRecord(nil, dedupRecordV1, "", []byte(`{"through":3,"producers":{"p":{"stored":{"id":9,"reach":9}}}}`)))
	f.Fuzz(func(t *testing.T, commit []byte) {
		restored := newRestoredState()
		if restored.applyCommit(commit) != nil {
			return
		}
		for name, s := range restored.subscriptions {
			if s.cursor.Floor() < 0 {
				t.Errorf("subscription %q has floor %d", name, s.cursor.Floor())
			}
		}
	})
}
