package raftstore

import (
	"fmt"
	"strings"
	"testing"

	"github.com/hashicorp/raft"
)

func entries(first, last, term uint64) (logs []*raft.Log) {
	for index := first; index <= last; index++ {
		logs = append(logs, &raft.Log{Index: index, Term: term})
	}
	return logs
}

func openBlank(t *testing.T) (*Store, string) {
	dir := t.TempDir()
	must(t, Create(dir, []byte("me")))
	s, err := Open(dir, func(err error) { t.Error(err) })
	must(t, err)
	t.Cleanup(func() { _ = s.Close() })
	return s, dir
}

func bounds(c *Contents) string {
	first, _ := c.FirstIndex()
	last, _ := c.LastIndex()
	return fmt.Sprint(first, "-", last)
}

// The snapshot ends at entry 10 of term 1.
func TestOnlyEntriesThatLeadUpToTheSnapshotStayBehindIt(t *testing.T) {
	for name, test := range map[string]struct {
		logs []*raft.Log
		want string
	}{
		"they lead up to it":  {entries(1, 12, 1), "1-12"},
		"they end before it":  {entries(1, 7, 1), "0-0"},
		"another term":        {entries(1, 12, 2), "11-12"},
		"a hole before them":  {append(entries(1, 3, 1), entries(8, 12, 1)...), "8-12"},
		"a hole that it ends": {append(entries(1, 3, 1), entries(11, 12, 1)...), "11-12"},
	} {
		for _, released := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", written by the first release: ", released), func(t *testing.T) {
				s, dir := openBlank(t)
				must(t, s.StoreLogs(test.logs))
				if released {
					must(t, s.try(func(w *writer) { w.putSnapshot(&raft.SnapshotMeta{Index: 10, Term: 1}, nil) }))
					must(t, s.Close())
					var err error
					s, err = Open(dir, nil)
					must(t, err)
				} else {
					saveSnapshot(t, s, 10, nil)
				}
				must(t, s.DeleteRange(0, 0)) // Raft compacts from 0 when the log is empty
				must(t, s.Close())
				stored, err := Load(dir)
				must(t, err)
				if bounds(s.Contents) != test.want || bounds(stored) != test.want {
					t.Fatalf("memory holds %s and the file %s, want %s", bounds(s.Contents), bounds(stored), test.want)
				}
			})
		}
	}
}

func TestUnknownRecordsAreRefusedByName(t *testing.T) {
	for want, change := range map[string]func(*writer){
		`the record "lease/a"`:  func(w *writer) { w.put("lease/a", nil) },
		`unknown field "Codec"`: func(w *writer) { w.put(keySnapshot, []byte(`{"Index":1,"Codec":"zstd"}`+"\n")) },
		"entry 1 of type 77":    func(w *writer) { w.put(logKey(1), encodeLog(&raft.Log{Index: 1, Type: 77})) },
	} {
		s, dir := openBlank(t)
		must(t, s.try(change))
		must(t, s.Close())
		_, err := Load(dir)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "damaged") {
			t.Errorf("got %v, want a refusal that names %s", err, want)
		}
	}
}
