package raftstore

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hashicorp/raft"
	bolt "go.etcd.io/bbolt"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func saveSnapshot(t testing.TB, s *Store, index uint64, data []byte) {
	sink, err := s.Snapshots().Create(1, index, 1, raft.Configuration{}, 1, nil)
	must(t, err)
	_, err = sink.Write(data)
	must(t, err)
	must(t, sink.Close())
}

// filled returns a closed store's directory, with branch pages, free pages and a long record.
func filled(t testing.TB) string {
	dir := t.TempDir()
	must(t, Create(dir, []byte("me")))
	s, err := Open(dir, func(err error) { t.Error(err) })
	must(t, err)
	var logs []*raft.Log
	for i := range uint64(60) {
		logs = append(logs, &raft.Log{Index: i + 1, Term: 1, Data: bytes.Repeat([]byte{byte(i)}, 150)})
	}
	must(t, s.StoreLogs(logs))
	saveSnapshot(t, s, 20, bytes.Repeat([]byte("snapshot"), 700))
	must(t, s.DeleteRange(1, 10))
	must(t, s.DeleteRange(58, 60))
	must(t, s.SetUint64([]byte("term"), 7))
	must(t, s.Set([]byte("vote"), []byte("n2")))
	must(t, s.db.View(func(tx *bolt.Tx) error { return s.file.Truncate(tx.Size()) })) // the headroom only slows tests
	must(t, s.Close())
	return dir
}

func describe(dir string) (string, error) {
	c, meta, snapshot, err := LoadWithSnapshot(dir)
	if err != nil {
		return "", err
	}
	term, _ := c.GetUint64([]byte("term"))
	vote, _ := c.Get([]byte("vote"))
	first, _ := c.FirstIndex()
	last, _ := c.LastIndex()
	var text strings.Builder
	fmt.Fprintf(&text, "%s %d %s %d-%d %v %s", c.Identity, term, vote, first, last, meta, snapshot)
	for log := new(raft.Log); c.GetLog(first, log) == nil; first++ {
		text.Write(encodeLog(log))
	}
	return text.String(), nil
}

func TestContentsSurviveReopening(t *testing.T) {
	dir := filled(t)
	got, err := describe(dir)
	must(t, err)
	if !strings.HasPrefix(got, "me 7 n2 11-57 ") {
		t.Fatalf("got %.40q", got)
	}
	s, err := Open(dir, nil)
	must(t, err)
	defer s.Close()
	_, source, err := s.Snapshots().Open("1-20")
	must(t, err)
	if data, _ := io.ReadAll(source); !bytes.Equal(data, bytes.Repeat([]byte("snapshot"), 700)) {
		t.Fatal("the snapshot changed")
	}
	if _, err := Load(dir); err == nil || !strings.Contains(err.Error(), "in use") {
		t.Fatalf("loading an open store: %v", err)
	}
}

// Whatever bolt makes of any history must pass the check, or a healthy node would be stopped.
func TestEveryHistoryVerifies(t *testing.T) {
	rounds := 150
	if testing.Short() {
		rounds = 20
	}
	random, dir := rand.New(rand.NewPCG(1, 2)), t.TempDir()
	must(t, Create(dir, nil))
	first, next := uint64(1), uint64(1)
	for range rounds {
		s, err := Open(dir, func(err error) { t.Error(err) })
		must(t, err)
		if last, _ := s.LastIndex(); first < next && last != next-1 {
			t.Fatalf("the log ends at %d, want %d", last, next-1)
		}
		switch cut := first + random.Uint64N(next-first+1); {
		case cut == next || random.IntN(4) > 0:
			var logs []*raft.Log
			for range 1 + random.IntN(200) {
				logs = append(logs, &raft.Log{Index: next, Data: make([]byte, random.IntN(1<<random.IntN(14)))})
				next++
			}
			must(t, s.StoreLogs(logs))
		case random.IntN(2) == 0:
			saveSnapshot(t, s, cut, make([]byte, random.IntN(1<<random.IntN(18))))
			must(t, s.DeleteRange(first, cut))
			first = cut + 1
		default:
			must(t, s.DeleteRange(cut, next-1))
			next = cut
		}
		must(t, s.Close())
	}
}

// Damage is either reported, or lies where nothing is kept and leaves a store that works.
func TestDamageIsReportedOrHarmless(t *testing.T) {
	if testing.Short() {
		t.Skip("opens about a thousand damaged files")
	}
	dir := filled(t)
	path := filepath.Join(dir, fileName)
	whole, err := os.ReadFile(path)
	must(t, err)
	want, err := describe(dir)
	must(t, err)
	reported := 0
	try := func(what string, data []byte, write bool) {
		must(t, os.WriteFile(path, data, 0o600))
		got, err := describe(dir)
		if err != nil {
			reported++
			_, err = Open(dir, nil)
			after, _ := os.ReadFile(path)
			if err == nil || !strings.Contains(err.Error(), "is damaged") || !bytes.Equal(after, data) {
				t.Fatalf("%s: %v", what, err)
			}
			return
		}
		if write {
			s, err := Open(dir, func(error) {})
			must(t, err)
			must(t, s.StoreLog(&raft.Log{Index: 58}))
			must(t, s.DeleteRange(58, 58))
			must(t, s.Close())
			got, err = describe(dir)
			must(t, err)
		}
		if got != want {
			t.Fatalf("%s changed the contents unnoticed", what)
		}
	}
	random, page := rand.New(rand.NewPCG(3, 4)), os.Getpagesize()
	used := len(bytes.TrimRight(whole, "\x00"))
	for i := range 900 {
		at := random.IntN(used)
		if i%3 > 0 { // a page's structure is at its start
			at = at/page*page + random.IntN(1<<(4+random.IntN(4)))
		}
		data := bytes.Clone(whole)
		data[at] ^= 1 << random.IntN(8)
		try(fmt.Sprintf("a flip at %d", at), data, i%4 == 0)
	}
	for size := 0; size < len(whole); size += page / 2 {
		try(fmt.Sprintf("a cut at %d", size), whole[:size], true)
	}
	if reported < 300 {
		t.Fatalf("only %d cases hit anything", reported)
	}
}

func TestNewerFormatIsRefused(t *testing.T) {
	dir := filled(t)
	s, err := Open(dir, nil)
	must(t, err)
	must(t, s.write(func(w *writer) { w.put(keyFormat, []byte{0, 0, 0, 0, 0, 0, 0, format + 1}) }))
	must(t, s.Close())
	if _, err := Open(dir, nil); err == nil || !strings.Contains(err.Error(), "newer version") {
		t.Fatal(err)
	}
}

func TestDamageWhileOpenFailsTheStore(t *testing.T) {
	for name, use := range map[string]func(*Store) error{
		"write":    func(s *Store) error { return s.StoreLog(&raft.Log{Index: 58}) },
		"snapshot": func(s *Store) error { _, _, err := s.Snapshots().Open("1-20"); return err },
	} {
		var failure error
		dir := filled(t)
		s, err := Open(dir, func(err error) { failure = err })
		must(t, err)
		must(t, os.Truncate(filepath.Join(dir, fileName), 2*int64(os.Getpagesize())))
		if err := use(s); err == nil || failure == nil || !strings.Contains(failure.Error(), "damaged") {
			t.Fatalf("%s: %v, %v", name, err, failure)
		}
		must(t, s.Close())
	}
}

func FuzzWalk(f *testing.F) {
	whole, err := os.ReadFile(filepath.Join(filled(f), fileName))
	must(f, err)
	f.Add(uint32(0), []byte{})
	f.Add(uint32(3*os.Getpagesize()+10), []byte{0xff, 0xff})
	f.Fuzz(func(t *testing.T, at uint32, patch []byte) {
		data := bytes.Clone(whole)
		copy(data[int(at)%len(data):], patch)
		l := loader{contents: &Contents{InmemStore: raft.NewInmemStore()}}
		err := walk(bytes.NewReader(data), int64(len(data)), l.take)
		if err == nil && l.checkWhole() == nil && string(l.contents.Identity) != "me" {
			t.Fatalf("the identity became %q", l.contents.Identity)
		}
	})
}
