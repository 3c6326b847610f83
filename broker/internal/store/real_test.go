package store

import (
	"bytes"
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/weir/weir/broker/internal/peer"
	"github.com/weir/weir/broker/internal/vfs"
	"github.com/weir/weir/broker/internal/vfs/memfs"
)

func openReal(t testing.TB, cfg Config) *Store {
	t.Helper()
	s, err := Open(cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { s.Close() })
	s.Raise(LatestFormat)
	return s
}

func begin(s *Store, req Request) <-chan Response {
	answer := make(chan Response, 1)
	req.Store = s.Identity()
	s.Do(req, func(r Response) { answer <- r })
	return answer
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting until ", what)
		}
	}
}

func TestReadsDuringFlushAndCompactionOnARealDisk(t *testing.T) {
	cfg := Config{Dir: t.TempDir(), JournalDir: t.TempDir(), WriteCacheBytes: 256 << 10}
	s := openReal(t, cfg)
	const count = 1500
	var durable atomic.Int64
	var readers sync.WaitGroup
	stop := make(chan struct{})
	for n := range int64(3) {
		readers.Go(func() {
			for turn := n; ; turn += 37 {
				select {
				case <-stop:
					return
				case <-time.After(time.Millisecond):
				}
				if end := durable.Load(); end > 0 {
					got := <-begin(s, Request{Op: OpRead, Ledger: 0, Index: turn % end, Limit: end})
					if int64(len(got.Entries)) != end-turn%end {
						t.Errorf("read from %d to %d: %v %v, %d entries",
							turn%end, end, got.Status, got.Err, len(got.Entries))
					}
				}
			}
		})
	}
	for index := range int64(count) {
		for ledger := range uint64(3) {
			begin(s, add(uint64(index/300)*3+ledger+1, index))
		}
		if answer := begin(s, add(0, index)); index%50 == 49 {
			if got := <-answer; got.Status != OK {
				t.Error(got.Err)
			}
			durable.Store(index + 1)
			s.Collect(uint64((index+1)/300)*3+1, roaring64.BitmapOf(0), func(error) {})
		}
	}
	eventually(t, "dead ledgers are compacted away", func() bool {
		stats := s.Stats()
		return stats.Compactions > 0 && stats.SegmentBytes < 1400<<10
	})
	close(stop)
	readers.Wait()

	if _, err := Open(cfg); !errors.Is(err, vfs.ErrLocked) {
		t.Fatalf("a second Open: %v", err)
	}
	if err := s.Close(); err != nil {
		t.Fatal(err)
	}
	s = openReal(t, cfg)
	got := <-begin(s, Request{Op: OpRead})
	if len(got.Entries) != count {
		t.Fatalf("after a restart: %v, %d entries", got.Status, len(got.Entries))
	}
	for index, e := range got.Entries {
		if !bytes.Equal(e.Entry, testEntry(0, int64(index))) {
			t.Fatalf("entry %d differs", index)
		}
	}
	s.Close()
	if err := os.RemoveAll(filepath.Join(cfg.Dir, "segments")); err != nil {
		t.Fatal(err)
	}
	if _, err := Open(cfg); err == nil || !strings.Contains(err.Error(), "segments are out of reach") {
		t.Fatalf("without its segment directory: %v", err)
	}
}

// stallingFS holds up every sync of a file while its gate is locked.
type stallingFS struct {
	vfs.FS
	gate *sync.RWMutex
}

type stallingFile struct {
	vfs.File
	gate *sync.RWMutex
}

func (s stallingFS) Create(path string) (vfs.File, error) {
	f, err := s.FS.Create(path)
	return stallingFile{f, s.gate}, err
}

func (f stallingFile) Sync() error {
	f.gate.RLock()
	defer f.gate.RUnlock()
	return f.File.Sync()
}

func TestStalledDiskHoldsAddsButNotReads(t *testing.T) {
	var gate sync.RWMutex
	s := openReal(t, Config{FS: stallingFS{memfs.New(1), &gate}, Dir: "/d", WriteCacheBytes: 4 << 20})
	<-begin(s, add(1, 0))
	gate.Lock()
	held, big := begin(s, add(1, 1)), bigEntry(8<<20)
	var flood []<-chan Response
	for index := range int64(20) {
		flood = append(flood, begin(s, Request{Op: OpAdd, Ledger: 2, Index: index, Entry: big}))
	}
	if got := <-begin(s, Request{Op: OpRead, Ledger: 1}); len(got.Entries) != 1 || len(held) > 0 {
		t.Errorf("during the stall: %d entries are readable, %d adds are answered", len(got.Entries), len(held))
	}
	s.Collect(3, roaring64.BitmapOf(1), func(error) {})
	gate.Unlock()
	if got := <-held; got.Status != OK {
		t.Errorf("after the stall: %v", got.Err)
	}
	if got := <-flood[19]; !errors.Is(got.Err, errBusy) {
		t.Errorf("the queue has no bound: %v", got.Status)
	}
}

// connect serves s on one node and returns a way to call it from another.
func connect(t *testing.T, s *Store) (call func(Request) <-chan Response, server *peer.Transport) {
	listeners, addresses := map[string]net.Listener{}, map[string]string{}
	for _, node := range []string{"a", "b"} {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		listeners[node], addresses[node] = l, l.Addr().String()
	}
	start := func(node string) *peer.Transport {
		transport, err := peer.New(peer.Config{Listener: listeners[node], Node: node, Peers: addresses})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { transport.Close() })
		return transport
	}
	server = start("b")
	Serve(server, s)
	remote := NewRemote(start("a"))
	return func(req Request) <-chan Response {
		answer := make(chan Response, 1)
		req.Store = s.Identity()
		remote.Do("b", req, func(r Response) { answer <- r })
		return answer
	}, server
}

func TestRemote(t *testing.T) {
	var gate sync.RWMutex
	s := openReal(t, Config{FS: stallingFS{memfs.New(1), &gate}, Dir: "/d", WriteCacheBytes: 64 << 10})
	call, server := connect(t, s)
	gate.Lock()
	var answers []<-chan Response
	for index := range int64(600) {
		answers = append(answers, call(add(1, index)))
	}
	if got := <-call(read(1, 0)); got.Status != Absent {
		t.Errorf("a read behind stalled adds: %v %v", got.Status, got.Err)
	}
	if waiting := s.Stats().WaitingAdds; waiting > 32<<10/callCharge {
		t.Errorf("%d adds were let in", waiting)
	}
	gate.Unlock()
	for _, answer := range answers {
		if got := <-answer; got.Status != OK {
			t.Fatal(got.Err)
		}
	}
	got := <-call(Request{Op: OpRead, Ledger: 1, By: BySequence, Key: 105, Limit: 300, Fence: true})
	if len(got.Entries) != 290 || got.Confirmed != 599 || !bytes.Equal(got.Entries[289].Entry, testEntry(1, 299)) {
		t.Errorf("read: %v %v, %d entries, confirmed %d", got.Status, got.Err, len(got.Entries), got.Confirmed)
	}
	if got := <-call(add(1, 600)); got.Status != Fenced || got.Err == nil {
		t.Errorf("after the fence: %v", got.Status)
	}
	if got := <-call(Request{Op: OpList, Ledger: 1, Index: 5}); !slices.Equal(got.Held, []Range{{5, 600}}) {
		t.Errorf("list: %v", got.Held)
	}
	damaged := add(2, 0)
	damaged.Entry[30]++
	if got := <-call(damaged); got.Status != Failed || (<-call(read(2, 0))).Status != Absent {
		t.Errorf("a damaged entry: %v", got.Status)
	}
	server.Close()
	if got := <-call(read(1, 0)); got.Status != Failed {
		t.Errorf("with the node gone: %v", got.Status)
	}
}
