package statelog

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/entry"
)

// names is a section that keeps the names of its records, which are of the kind 'n'.
type names []string

func (n *names) Encode(*Commit, bool) func() { return nil }
func (n *names) Reset()                      { *n = nil }
func (n *names) Lost()                       {}

func (n *names) Apply(kind Kind, name string, _ []byte) error {
	if kind != 'n' {
		return ErrUnknownKind
	}
	*n = append(*n, name)
	return nil
}

// commitOf returns a commit of one record, padded to span that many entries.
func commitOf(kind Kind, name string, pieces int, snapshot bool) []entry.Entry {
	var c Commit
	c.Add(kind, name, make([]byte, (pieces-1)*pieceBytes))
	return slices.Collect(c.pieces(snapshot))
}

func replayPieces(commits ...[]entry.Entry) (restored names, err error) {
	r := replay{sections: []Section{&restored}}
	for i, e := range slices.Concat(commits...) {
		e.Stamp(int64(i), time.Time{})
		if err := r.addPiece(e); err != nil {
			return nil, err
		}
	}
	return restored, nil
}

func TestCommitCountsOnlyOnceItIsWhole(t *testing.T) {
	delta := func(name string, pieces int) []entry.Entry { return commitOf('n', name, pieces, false) }
	snapshot := func(name string, pieces int) []entry.Entry { return commitOf('n', name, pieces, true) }
	for name, test := range map[string]struct {
		log  [][]entry.Entry
		want names
	}{
		"a snapshot replaces what came before": {
			[][]entry.Entry{delta("a", 1), snapshot("b", 3), delta("c", 2)}, names{"b", "c"},
		},
		"a snapshot cut short by a crash replaces nothing": {
			[][]entry.Entry{delta("a", 1), snapshot("b", 3)[:2], delta("c", 1)}, names{"a", "c"},
		},
		"the end of a commit whose start was trimmed is passed over": {
			[][]entry.Entry{delta("a", 3)[1:], delta("b", 1)}, names{"b"},
		},
	} {
		if got, err := replayPieces(test.log...); err != nil || !slices.Equal(got, test.want) {
			t.Errorf("%s: got %v and %v, want %v", name, got, err, test.want)
		}
	}
}

func TestSharedRecordsHaveTheBytesOfCopiedOnes(t *testing.T) {
	long := []byte(strings.Repeat("0123456", pieceBytes/3))
	var copied, shared Commit
	for _, name := range []string{"a", "b"} {
		copied.Add('n', name, long)
		shared.AddShared('n', name, long[:10], nil, long[10:])
		copied.Add('n', "between", long[:5])
		shared.Add('n', "between", long[:5])
	}
	pieces := slices.Collect(shared.pieces(true))
	if !slices.EqualFunc(pieces, slices.Collect(copied.pieces(true)), slices.Equal) {
		t.Error("the entries differ")
	}
	if got, err := replayPieces(pieces); err != nil || !slices.Equal(got, names{"a", "between", "b", "between"}) {
		t.Errorf("restored %v and %v", got, err)
	}
}

func TestWhatANewerVersionWroteIsRefusedByName(t *testing.T) {
	newFormat, newFlag := commitOf('n', "a", 1, false), commitOf('n', "a", 1, false)
	newFormat[0].Body()[0]++
	newFlag[0].Body()[1] |= 0x40
	for want, commit := range map[string][]entry.Entry{
		"format is 2": newFormat, "0x40": newFlag, "'z'": commitOf('z', "", 1, false),
	} {
		if _, err := replayPieces(commit); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v", want, err)
		}
	}
}

func FuzzCommit(f *testing.F) {
	f.Add(commitOf('n', "a", 1, false)[0].Body()[headerSize:])
	f.Fuzz(func(t *testing.T, commit []byte) {
		var restored names
		r := replay{sections: []Section{&restored}}
		if err := r.applyCommit(commit); err == nil && len(strings.Join(restored, "")) > len(commit) {
			t.Errorf("a commit of %d bytes gave the names %q", len(commit), restored)
		}
	})
}
