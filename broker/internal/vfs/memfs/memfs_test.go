package memfs

import (
	"bytes"
	"errors"
	"syscall"
	"testing"

	"github.com/weir/weir/broker/internal/vfs"
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// withFile returns a disk with a durable file of 4096 a's.
func withFile(t *testing.T, seed uint64) (*FS, vfs.File) {
	m := New(seed)
	must(t, m.MkdirAll("/d"))
	f, err := m.Create("/d/f")
	must(t, err)
	must(t, f.Write(0, bytes.Repeat([]byte("a"), 4096)), f.Sync(), m.SyncDir("/d"))
	return m, f
}

func count(t *testing.T, m *FS, letter string) int {
	f, err := m.Open("/d/f")
	must(t, err)
	b := make([]byte, 4096)
	_, err = f.ReadAt(b, 0)
	must(t, err)
	return bytes.Count(b, []byte(letter))
}

func TestPowerCutKeepsAllSomeOrNoneOfWhatIsUnsynced(t *testing.T) {
	kept, files := map[int]bool{}, map[int]bool{}
	for seed := range uint64(40) {
		m, f := withFile(t, seed)
		_, err := m.Create("/d/unsynced")
		must(t, err, f.Write(0, bytes.Repeat([]byte("b"), 2048)))
		m = m.Kill()
		if count(t, m, "b") != 2048 || !errors.Is(f.Sync(), ErrDown) {
			t.Fatal("a kill lost data, or left the old process alive")
		}
		m = m.PowerCut()
		if count(t, m, "a")+count(t, m, "b") != 4096 || count(t, m, "a") < 2048 {
			t.Fatal("synced data was lost")
		}
		kept[count(t, m, "b")], files[len(m.Files())] = true, true
	}
	if !kept[0] || !kept[2048] || len(kept) < 3 || !files[1] || !files[2] {
		t.Fatalf("bytes kept: %v; files kept: %v", kept, files)
	}
}

func TestSyncAfterAFailedOneProvesNothing(t *testing.T) {
	m, f := withFile(t, 1)
	must(t, f.Write(0, bytes.Repeat([]byte("b"), 4096)))
	m.FailNextSync(syscall.EIO)
	if err := f.Sync(); !errors.Is(err, syscall.EIO) {
		t.Fatal(err)
	}
	must(t, f.Sync())
	if before, after := count(t, m, "b"), count(t, m.PowerCut(), "b"); before != 4096 || after == 4096 {
		t.Fatalf("%d new bytes before the power cut, %d after", before, after)
	}
}

func TestFaultsAndCapacity(t *testing.T) {
	m, f := withFile(t, 1)
	m.SetCapacity(4096)
	must(t, f.Write(0, []byte("overwriting takes no room")))
	if err := f.Write(4096, []byte("x")); !vfs.IsFull(err) {
		t.Fatal(err)
	}
	m.CutAt(2)
	must(t, f.Sync())
	if err := m.Remove("/d/f"); !errors.Is(err, ErrDown) || !m.Down() || len(m.PowerCut().Files()) != 1 {
		t.Fatal(err)
	}
}
