package store

import (
	"bytes"
	"cmp"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/sched"
	"github.com/weir/weir/broker/internal/vfs/memfs"
)

// sweepStride is the distance between the cases that a sweep tries.
var sweepStride = 1

func TestMain(m *testing.M) {
	flag.Parse()
	if testing.Short() {
		sweepStride = 10 // The full sweeps take most of the package's time.
	}
	m.Run()
}

// steps is a scheduler whose tasks the test runs, one at a time in a seeded order.
type steps struct {
	sched.Scheduler // nil, since a store never waits and so calls only the methods below

	rand   *rand.Rand
	now    time.Time
	ready  []func()
	timers []*stepTimer
}

type stepTimer struct {
	at   time.Time
	task func()
}

func (t *stepTimer) Stop() bool {
	stopped := t.task != nil
	t.task = nil
	return stopped
}

func (s *steps) Now() time.Time { return s.now }
func (s *steps) Go(task func()) { s.ready = append(s.ready, task) }

func (s *steps) AfterFunc(d time.Duration, task func()) sched.Timer {
	s.timers = append(s.timers, &stepTimer{s.now.Add(d), task})
	return s.timers[len(s.timers)-1]
}

func (s *steps) step() bool {
	if len(s.ready) == 0 {
		return false
	}
	i := s.rand.IntN(len(s.ready))
	task := s.ready[i]
	s.ready = slices.Delete(s.ready, i, i+1)
	task()
	return true
}

func (s *steps) drain() {
	for s.step() {
	}
}

// pass runs all that is due within d.
func (s *steps) pass(d time.Duration) {
	end := s.now.Add(d)
	s.drain()
	for len(s.timers) > 0 {
		slices.SortStableFunc(s.timers, func(a, b *stepTimer) int { return a.at.Compare(b.at) })
		next := s.timers[0]
		if next.at.After(end) {
			break
		}
		s.timers, s.now = s.timers[1:], next.at
		if next.task != nil {
			next.task()
		}
		s.drain()
	}
	s.now = end
}

// testEntry is the one entry that tests ever store at a place. It has sequences 10*index up to 10*index+10.
func testEntry(ledger uint64, index int64) entry.Entry {
	size := 20 + int(uint64(index)*131+ledger*17)%700
	e := entry.New(10, bytes.Repeat(fmt.Appendf(nil, "<%d/%d>", ledger, index), size/5+1)[:size])
	e.Stamp(10*index, time.Unix(0, 1000+index/2))
	return e
}

type place struct {
	ledger uint64
	index  int64
}

// rig is a store on a disk in memory, and a record of what it has promised.
type rig struct {
	*testing.T
	*Store
	steps  *steps
	fs     *memfs.FS
	config Config
	// format is what each start raises the store to.
	format      Format
	raiseMidway bool
	label       string
	failures    []error

	acked   map[place]bool
	fences  map[uint64]bool
	dropped map[uint64]bool // true once the deletion was answered
}

func newRig(t *testing.T, seed uint64) *rig {
	return &rig{
		T: t, fs: memfs.New(seed), steps: &steps{rand: rand.New(rand.NewPCG(seed, 1)), now: time.Unix(1e9, 0)},
		config: Config{
			Dir: "/d", Rand: rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}),
			WriteCacheBytes: 32 << 10, JournalFileBytes: 32 << 10, BlockBytes: 1500,
		},
		label: fmt.Sprint("seed ", seed),
		acked: map[place]bool{}, fences: map[uint64]bool{}, dropped: map[uint64]bool{},
	}
}

func started(t *testing.T, seed uint64) *rig { return startedIn(t, seed, Format1) }

func startedIn(t *testing.T, seed uint64, format Format) *rig {
	r := newRig(t, seed)
	r.format, r.label = format, fmt.Sprint(r.label, ", format ", format)
	r.mustOpen()
	return r
}

func (r *rig) require(ok bool, format string, args ...any) {
	if !ok {
		r.Helper()
		r.Fatalf(r.label+": "+format, args...)
	}
}

func (r *rig) open() (err error) {
	r.steps.ready, r.steps.timers = nil, nil
	r.config.FS, r.config.Sched = r.fs, r.steps
	r.config.OnFailure = func(err error) { r.failures = append(r.failures, err) }
	if r.Store, err = Open(r.config); err == nil {
		r.Raise(r.format)
	}
	return err
}

func (r *rig) mustOpen() {
	r.Helper()
	err := r.open()
	r.require(err == nil, "open: %v", err)
}

func (r *rig) powerCut() {
	r.Helper()
	r.fs = r.fs.PowerCut()
	r.mustOpen()
}

// stop lets the store come to rest, and ends its process.
func (r *rig) stop() {
	r.steps.pass(time.Second)
	r.fs = r.fs.Kill()
}

// send starts a request and records what its answer promises.
func (r *rig) send(req Request) *Response {
	answer := &Response{Status: Failed, Err: errUnanswered}
	req.Store = cmp.Or(req.Store, r.Identity())
	r.Do(req, func(response Response) {
		r.require(answer.Err == errUnanswered, "answered twice") //nolint:errorlint // this very value
		r.require((response.Err == nil) == (response.Status <= Absent),
			"status %v with cause %v", response.Status, response.Err)
		*answer = response
		switch {
		case response.Status > Absent:
		case req.Op == OpAdd:
			r.acked[place{req.Ledger, req.Index}] = true
		case req.Op == OpFence || req.Fence:
			r.fences[req.Ledger] = true
		}
		for _, e := range response.Entries {
			r.require(bytes.Equal(e.Entry, testEntry(req.Ledger, e.Index)),
				"wrong bytes for %d/%d", req.Ledger, e.Index)
		}
	})
	return answer
}

var errUnanswered = fmt.Errorf("not answered")

func (r *rig) do(req Request) Response {
	answer := r.send(req)
	r.steps.drain()
	return *answer
}

func (r *rig) expect(want Status, req Request) Response {
	r.Helper()
	got := r.do(req)
	req.Entry = nil
	answered := got.Err != errUnanswered //nolint:errorlint // this very value
	r.require(got.Status == want && answered, "%+v: got %v (%v), want %v", req, got.Status, got.Err, want)
	return got
}

func add(ledger uint64, index int64) Request {
	return Request{Op: OpAdd, Ledger: ledger, Index: index, Confirmed: index, Entry: testEntry(ledger, index)}
}

func repair(ledger uint64, index int64) Request {
	req := add(ledger, index)
	req.Repair = true
	return req
}

func read(ledger uint64, index int64) Request {
	return Request{Op: OpRead, Ledger: ledger, Index: index, MaxEntries: 1}
}

func fence(ledger uint64) Request { return Request{Op: OpFence, Ledger: ledger} }

// fill adds the same indexes to each ledger, a few to a group.
func (r *rig) fill(from, to int64, ledgers ...uint64) {
	for index := from; index < to; index++ {
		for _, ledger := range ledgers {
			r.send(add(ledger, index))
		}
		if index%4 == 3 {
			r.steps.drain()
		}
	}
	r.steps.drain()
}

func (r *rig) collect(counter uint64, live ...uint64) {
	var dead []uint64
	for ledger := range counter {
		if !slices.Contains(live, ledger) && !r.dropped[ledger] {
			dead, r.dropped[ledger] = append(dead, ledger), false
		}
	}
	r.Collect(counter, roaring64.BitmapOf(live...), func(err error) {
		for _, ledger := range dead {
			r.dropped[ledger] = r.dropped[ledger] || err == nil
		}
	})
}

func (r *rig) clearDoubt(ledger uint64) error {
	err := errUnanswered
	r.ClearDoubt(ledger, func(e error) { err = e })
	r.steps.drain()
	return err
}

// promised returns the acknowledged places of ledgers that no one has tried to delete, in order.
func (r *rig) promised() (places []place) {
	for p := range r.acked {
		if _, dropped := r.dropped[p.ledger]; !dropped {
			places = append(places, p)
		}
	}
	slices.SortFunc(places, func(a, b place) int {
		return cmp.Or(cmp.Compare(a.ledger, b.ledger), cmp.Compare(a.index, b.index))
	})
	return places
}

// verify checks that every promise holds and that the store has no doubt.
func (r *rig) verify() {
	r.Helper()
	_, _, cause := r.Doubts()
	r.require(cause == "", "in doubt: %s", cause)
	for _, p := range r.promised() {
		got := r.expect(OK, read(p.ledger, p.index))
		r.require(got.Entries[0].Index == p.index && got.Confirmed >= p.index,
			"%v: index %d, confirmed %d", p, got.Entries[0].Index, got.Confirmed)
	}
	for ledger := range uint64(20) {
		if r.fences[ledger] || r.dropped[ledger] {
			r.expect(Fenced, add(ledger, 1e6))
		}
	}
}

func (r *rig) files(part string) []string {
	return slices.DeleteFunc(r.fs.Files(), func(path string) bool { return !strings.Contains(path, part) })
}

func (r *rig) content(path string) []byte {
	f, err := r.fs.Open(path)
	r.require(err == nil, "%v", err)
	defer f.Close()
	data, err := readAt(f, 0, r.fs.Size(path))
	r.require(err == nil, "%v", err)
	return data
}

// corrupt flips a bit of an entry, or before it, in a file whose path has part.
func (r *rig) corrupt(part string, p place, offset int) {
	r.Helper()
	for _, path := range r.files(part) {
		if at := bytes.Index(r.content(path), testEntry(p.ledger, p.index)); at >= 0 {
			r.fs.FlipBit(path, int64(at+offset)*8)
			return
		}
	}
	r.Fatalf("no %s file has %v", part, p)
}
