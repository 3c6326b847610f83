package store

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/vfs"
)

// populated returns a stopped store with entries and fences in segments and in the journal.
func populated(t *testing.T, seed uint64) *rig { return populatedIn(t, seed, Format1) }

func populatedIn(t *testing.T, seed uint64, format Format) *rig {
	r := startedIn(t, seed, format)
	r.send(fence(7))
	r.fill(0, 26, 1, 2, 3)
	r.do(fence(2))
	r.fill(26, 30, 1, 3)
	r.stop()
	return r
}

// verifyDamaged checks that the store is in doubt about each entry that it has lost, and returns their number.
func (r *rig) verifyDamaged() (lost int) {
	r.Helper()
	for _, p := range r.promised() {
		bySequence := Request{Op: OpRead, Ledger: p.ledger, By: BySequence, Key: 10*p.index + 5}
		byTime := Request{Op: OpRead, Ledger: p.ledger, By: ByTime, Key: 1000 + p.index/2 + 1}
		for i, req := range []Request{read(p.ledger, p.index), bySequence, byTime} {
			want := p.index
			if req.By == ByTime && r.acked[place{p.ledger, want | 1}] {
				want |= 1
			}
			got := r.do(req)
			r.require(got.Status == Unknown || got.Status == OK && got.Entries[0].Index == want,
				"%+v: %v %v", req, got.Status, got.Err)
			if i == 0 && got.Status == Unknown {
				all, ledgers, _ := r.Doubts()
				r.require(all || slices.Contains(ledgers, p.ledger), "%v is lost, but not in doubt", p)
				lost++
			}
		}
	}
	for ledger := range r.fences {
		r.require(r.do(add(ledger, 1000)).Status != OK, "the fence of %d is forgotten", ledger)
	}
	return lost
}

// mend does what repair does, after which the store must be as good as new.
func (r *rig) mend() {
	r.Helper()
	r.collect(8, 1, 2, 3, 7)
	r.steps.drain()
	r.expect(OK, add(8, 0))
	for round := 0; r.Health().InDoubt || r.Stats().TornLedgers > 0; round++ { // Mending a segment asks for one more.
		r.require(round < 4, "the store is never whole: %+v", r.Stats())
		r.repairAll()
	}
	r.verify()
	r.powerCut()
	r.verify()
}

// repairAll gives each ledger that is in doubt or torn the entries that it lacks, and clears it.
func (r *rig) repairAll() {
	r.Helper()
	_, doubted, _ := r.Doubts()
	_, torn := r.Torn()
	for _, ledger := range slices.Concat(doubted, torn) {
		held := r.expect(OK, Request{Op: OpList, Ledger: ledger}).Held
		for _, p := range r.promised() {
			holds := func(h Range) bool { return h.From <= p.index && p.index < h.To }
			if p.ledger == ledger && !slices.ContainsFunc(held, holds) {
				r.expect(OK, repair(ledger, p.index))
			}
		}
		r.require(r.clearDoubt(ledger) == nil, "can't clear ledger %d", ledger)
		r.fences[ledger] = true
	}
}

func TestDamageIsNeverAbsence(t *testing.T) {
	for _, format := range []Format{Format1, Format2} {
		t.Run(fmt.Sprint("format ", format), func(t *testing.T) {
			t.Parallel()
			sweepDamage(t, format)
		})
	}
}

func sweepDamage(t *testing.T, format Format) {
	model := populatedIn(t, 1, format)
	harmful := map[string]int{}
	for _, path := range model.fs.Files() {
		content := model.content(path)
		faults := map[string]func(*rig){"removed": func(r *rig) { _ = r.fs.Remove(path) }}
		for _, size := range []int{0, 10, 200, 4096, 5000, len(content) / 2, len(content) - 1} {
			faults[fmt.Sprint("cut to ", size)] = func(r *rig) { r.fs.Truncate(path, int64(size)) }
		}
		for at := 0; at < len(content); at += 2 * blockSize {
			faults[fmt.Sprint("unreadable at ", at)] = func(r *rig) { r.fs.BreakBlock(path, int64(at)) }
		}
		for at, b := range content { // Headers get more than their share.
			if b != 0 && (at%1009 == 0 || at%blockSize < 80 && at%13 == 0 || at < 1000 && at%71 == 0) {
				faults[fmt.Sprint("flipped at ", at)] = func(r *rig) { r.fs.FlipBit(path, int64(at*8+at%8)) }
			}
		}
		for n, name := range slices.Sorted(maps.Keys(faults)) {
			// Segments are the same in both formats, so each takes half of their faults.
			if n%sweepStride != 0 || strings.HasSuffix(path, segmentSuffix) && (n/sweepStride+int(format))%2 == 0 {
				continue
			}
			r := populatedIn(t, 1, format)
			r.label = path + " " + name
			faults[name](r)
			report, err := Inspect(r.fs, "/d", "")
			r.require(err == nil, "inspect: %v", err)
			r.mustOpen()
			r.powerCut() // Mending the files must not hide the doubt.
			if r.verifyDamaged() > 0 {
				harmful[strings.Split(path, "/")[2]]++
				r.require(len(report.Damage) > 0, "Inspect saw nothing")
			}
			r.mend()
			if n%4 == 0 {
				r.requireMendedForGood()
			}
		}
	}
	if len(harmful) != 2 || min(harmful["journal"], harmful["segments"]) < 10/sweepStride {
		t.Fatalf("faults that cost entries: %v; want many in the journal and in segments, and none elsewhere", harmful)
	}
}

func TestDamageToAPayloadTouchesOneLedger(t *testing.T) {
	r := populated(t, 1)
	r.corrupt("journal", place{3, 29}, 30) // The last group: only the empty one after it tells this from a torn tail.
	r.mustOpen()
	all, ledgers, cause := r.Doubts()
	r.require(!all && slices.Equal(ledgers, []uint64{3}) && strings.Contains(cause, "journal-"),
		"doubts: %v %v %s", all, ledgers, cause)
	r.require(r.verifyDamaged() == 1, "more than one entry is lost")
	r.expect(Unknown, add(3, 30))
	r.expect(Unknown, fence(3))
	r.expect(Unknown, read(3, 500))
	r.expect(Absent, read(1, 500))
	r.expect(OK, add(1, 30))
}

func TestDoubtAboutAnyLedgerNarrows(t *testing.T) {
	r := populated(t, 1)
	_ = r.fs.Remove(r.files(".seg")[0])
	r.mustOpen()
	r.expect(Unknown, read(5, 0))
	r.require(r.clearDoubt(1) != nil, "cleared while any ledger is in doubt")
	r.collect(6, 1, 5)
	r.steps.drain()
	r.powerCut()
	all, ledgers, _ := r.Doubts()
	r.require(!all && slices.Equal(ledgers, []uint64{1, 5}), "doubts: %v %v", all, ledgers)
	r.expect(Unknown, add(5, 0))
	r.expect(OK, add(6, 0))
	r.expect(Absent, read(6, 1))
	r.collect(7, 6)
	r.steps.drain()
	r.require(!r.Health().InDoubt, "in doubt about deleted ledgers")
}

func TestReadStopsAtDamageAndCompactionKeepsIt(t *testing.T) {
	r := populated(t, 1)
	r.corrupt(".seg", place{1, 5}, 30)
	r.mustOpen()
	r.collect(8, 1)
	r.steps.pass(time.Second)
	r.require(r.Stats().Compactions > 0, "nothing was compacted")
	got := r.expect(OK, Request{Op: OpRead, Ledger: 1})
	r.require(len(got.Entries) == 5 && r.Health().InDoubt, "read %d entries", len(got.Entries))
	r.expect(Unknown, read(1, 5))
	held := r.expect(OK, Request{Op: OpList, Ledger: 1}).Held
	r.require(slices.Equal(held, []Range{{0, 5}, {6, 30}}), "held: %v", held)
}

func TestSegmentThatCannotBeCompactedIsLeft(t *testing.T) {
	r := populated(t, 1)
	path := r.files(".seg")[0]
	r.fs.Truncate(path, 1500)
	r.mustOpen()
	r.collect(8, 1)
	r.steps.pass(time.Second)
	r.require(r.Health().Failed == nil && slices.Contains(r.fs.Files(), path) && r.verifyDamaged() > 0,
		"health: %+v", r.Health())
	r.collect(8)
	r.steps.pass(time.Second)
	r.require(len(r.files(".seg")) == 0, "left: %v", r.files(".seg"))
}

func (r *rig) overwrite(path string, data []byte) {
	f, err := r.fs.Create(path)
	r.require(err == nil && f.Write(0, data) == nil && f.Close() == nil, "can't write %s", path)
}

func (r *rig) remove(part string) {
	for _, path := range r.files(part) {
		r.require(r.fs.Remove(path) == nil, "can't remove %s", path)
	}
}

func TestOpenRefuses(t *testing.T) {
	newer := func(part string) func(*rig) {
		return func(r *rig) {
			path := r.files(part)[0]
			b := r.content(path)
			end := frameHead + le.Uint32(b[12:])
			le.PutUint32(b[8:], uint32(LatestFormat+1))
			le.PutUint32(b[end:], checksum(0, b[:end]))
			r.overwrite(path, b)
		}
	}
	foreign := func(part string) func(*rig) {
		return func(r *rig) { r.overwrite(r.files(part)[0], populated(r.T, 2).content(r.files(part)[0])) }
	}
	for name, tc := range map[string]struct {
		prepare func(*rig)
		want    string
		is      error
	}{
		"a second process":     {(*rig).mustOpen, "/d is in use", vfs.ErrLocked},
		"a newer manifest":     {newer("manifest"), "format 3", ErrNewerFormat},
		"a newer journal":      {newer("journal-"), "format 3", ErrNewerFormat},
		"a newer segment":      {newer(".seg"), "format 3", ErrNewerFormat},
		"another's journal":    {foreign("journal-"), "belongs to store", nil},
		"another's segment":    {foreign(".seg"), "a file of store", nil},
		"an empty mount point": {func(r *rig) { r.remove(".seg") }, "none of the store's", nil},
		"another's unlisted segment": {func(r *rig) {
			r.overwrite(segmentPath("/d/segments", 99), populated(r.T, 2).content(r.files(".seg")[0]))
		}, "a file of store", nil},
		"no journal":             {func(r *rig) { r.remove("journal-") }, "has no journal", nil},
		"no manifest":            {func(r *rig) { r.remove("manifest") }, "manifest is lost", nil},
		"a wiped data directory": {func(r *rig) { r.remove("manifest"); r.remove(".seg") }, "manifest is lost", nil},
	} {
		r := populated(t, 1)
		r.label = name
		tc.prepare(r)
		files := r.fs.Files()
		err := r.open()
		r.require(err != nil && strings.Contains(err.Error(), tc.want) && !strings.Contains(err.Error(), "\n"),
			"got %v", err)
		r.require(tc.is == nil || errors.Is(err, tc.is), "got %v", err)
		r.require(slices.Equal(files, r.fs.Files()), "the files changed")
	}
}

func TestSegmentsThatAreGoneForGoodCanBeGivenUp(t *testing.T) {
	r := populated(t, 1)
	r.remove(".seg")
	_, path, _ := strings.Cut(fmt.Sprint(r.open()), "create an empty file ")
	r.overwrite(path, nil)
	r.mustOpen()
	r.require(r.verifyDamaged() > 0, "nothing is lost")
}

func TestInspectChangesNothing(t *testing.T) {
	r := populated(t, 1)
	report, err := Inspect(r.fs, "/d", "")
	r.require(err == nil && r.fs.Ops() == 0 && r.fs.OpenFiles() == 0, "%v after %d changes", err, r.fs.Ops())
	r.require(report.Identity == r.Identity() && len(report.Damage) == 0, "%+v", report)
	r.require(report.JournalRecords > 0 && len(report.Ledgers) == 4, "%+v", report)
	two := report.Ledgers[1]
	r.require(two.ID == 2 && two.Entries == 26 && two.Indexes == Range{0, 26} && two.Confirmed == 25 && two.Fenced,
		"%+v", two)
	r.mustOpen()
	_, err = Inspect(r.fs, "/d", "")
	r.require(errors.Is(err, vfs.ErrLocked), "inspected a running store: %v", err)
}

func TestSegmentThatIsPutBackIsKept(t *testing.T) {
	for name, harm := range map[string]func(r *rig, paths []string){
		"one was missing":     func(r *rig, paths []string) { r.remove(paths[0]) },
		"one lost its header": func(r *rig, paths []string) { r.fs.Truncate(paths[0], 10) },
		"all were given up":   func(r *rig, paths []string) { r.remove(".seg"); r.overwrite(paths[0], nil) },
	} {
		r := populated(t, 1)
		r.label = name
		paths, backup := r.files(".seg"), map[string][]byte{}
		for _, path := range paths {
			backup[path] = r.content(path)
		}
		harm(r, paths)
		r.mustOpen()
		r.stop()

		restored := slices.DeleteFunc(paths, func(path string) bool { return slices.Contains(r.fs.Files(), path) })
		for _, path := range restored {
			r.overwrite(path, backup[path])
		}
		warnings := r.watchLog()
		r.mustOpen()
		r.require(r.verifyDamaged() > 0, "nothing is lost")
		r.collect(8)
		r.stop()
		r.mustOpen()
		r.require(len(restored) > 0 && !r.Health().InDoubt, "restored %v; health: %+v", restored, r.Health())
		for _, path := range restored {
			r.require(slices.Contains(r.fs.Files(), path) && bytes.Equal(r.content(path), backup[path]),
				"%s is gone or changed", path)
			r.require(warnings.FilterField(zap.String("file", path)).Len() == 2, "not each start named %s", path)
		}
		r.stop()
		report, err := Inspect(r.fs, "/d", "")
		r.require(err == nil && len(report.Damage) == 0 && report.Segments == 0, "%+v (%v)", report, err)
	}
}

func TestOpenRemovesOnlyItsOwnLeftovers(t *testing.T) {
	r := populated(t, 1)
	first, leftover := r.files(".seg")[0], segmentPath("/d/segments", 99)
	for _, copied := range []string{strings.TrimSuffix(first, segmentSuffix), "/d/segments/1.seg", first + ".bak"} {
		r.overwrite(copied, r.content(first))
	}
	want := r.fs.Files()
	r.overwrite(leftover, []byte("half a segment"))
	r.mustOpen()
	r.require(slices.Equal(r.fs.Files(), want), "the files are %v, want %v", r.fs.Files(), want)
	r.verify()
}
