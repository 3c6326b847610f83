package store

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
)

// crashedAfterAGroup returns a store that was killed just after it acknowledged one group. That group
// has entry 2 of the ledgers 1, 2 and 4, and the fence of ledger 3. Ledger 5 has only older entries.
func crashedAfterAGroup(t *testing.T, format Format) (*rig, group) {
	r := startedIn(t, 1, format)
	r.fill(0, 2, 1, 2, 3, 4, 5)
	for _, req := range []Request{add(1, 2), add(2, 2), fence(3), add(4, 2)} {
		r.send(req)
	}
	r.steps.drain()
	r.fs = r.fs.Kill()
	found, err := readJournal(r.fs, "/d/journal", r.m)
	r.require(err == nil, "%v", err)
	last := found.groups[len(found.groups)-1]
	r.require(last.records == 4, "the last group has %d records", last.records)
	return r, last
}

func (r *rig) watchLog() *observer.ObservedLogs {
	core, logs := observer.New(zap.WarnLevel)
	r.config.Log = zap.New(core)
	return logs
}

func TestFlippedBitInTheLastGroupCostsOneRecordAndIsReported(t *testing.T) {
	_, g := crashedAfterAGroup(t, Format2)
	// owner returns the ledger whose record has a byte of the group, or 0.
	owner := func(at int64) uint64 {
		at -= g.front()
		for _, rec := range g.intact {
			if 0 <= at && at < rec.size() {
				return rec.ledger
			}
			at -= rec.size()
		}
		return 0
	}
	size := g.end() - g.offset
	for at := int64(0); at < size; at += int64(5 * sweepStride) {
		if g.front()+int64(g.length) <= at && at < size-g.back() {
			continue
		}
		r, _ := crashedAfterAGroup(t, Format2)
		r.label = fmt.Sprint("byte ", at)
		r.fs.FlipBit(g.path, (g.offset+at)*8+at%8)
		report, err := Inspect(r.fs, "/d", "")
		r.require(err == nil, "%v", err)
		logs := r.watchLog()
		r.mustOpen()
		r.require(logs.Len() == 1, "logged: %v", logs.All())
		r.fs.CutAt(1 + int(at)%9) // What the start found must outlast a power cut in what follows.
		r.steps.drain()
		r.powerCut()

		all, torn := r.Torn()
		victim := owner(at)
		if victim == 0 {
			r.require(!all && len(torn) == 0 && report.Torn == nil && len(report.Damage) == 1,
				"torn %v; %+v", torn, report)
			r.verify()
			continue
		}
		r.require(!all && slices.Equal(torn, []uint64{victim}), "torn: %v %v, want %d", all, torn, victim)
		r.require(report.Torn != nil && slices.Equal(report.Torn.Ledgers, torn), "Inspect found %+v", report.Torn)
		r.expect(Torn, add(victim, 3))
		r.expect(Torn, read(victim, 2))
		r.expect(OK, read(victim, 1))
		r.expect(Absent, read(5, 2))
		r.expect(OK, add(5, 2))
		r.expect(OK, fence(victim))
		delete(r.acked, place{victim, 2})
		r.verify()

		r.require(r.clearDoubt(victim) == nil, "can't clear the ledger")
		r.stop()
		report, err = Inspect(r.fs, "/d", "")
		r.require(err == nil && report.Torn == nil && len(report.Damage) == 0, "afterwards: %+v, %v", report, err)
	}
}

func TestLastGroupThatLostBothItsContentsTearsEveryLiveLedger(t *testing.T) {
	r, g := crashedAfterAGroup(t, Format2)
	for _, at := range []int64{g.offset + headSize2, g.end() - g.back(), g.offset + g.front() + g.intact[0].size()} {
		r.fs.FlipBit(g.path, 8*at)
	}
	r.mustOpen()
	r.expect(OK, read(1, 2))
	r.expect(Torn, read(2, 2))
	r.expect(Torn, add(6, 0))
	r.require(r.clearDoubt(2) != nil, "a ledger was cleared while any may be torn")
	r.collect(6, 2, 3)
	r.steps.drain()
	r.powerCut()
	all, torn := r.Torn()
	r.require(!all && slices.Equal(torn, []uint64{2, 3}) && !r.Health().InDoubt, "torn: %v %v", all, torn)
	r.expect(OK, add(6, 0))
	r.collect(7, 6)
	r.steps.drain()
	r.require(r.Stats().TornLedgers == 0, "deleted ledgers are still torn")
}

func TestFormat1ReportsABadLastGroupAndKeepsWhatItCan(t *testing.T) {
	r, _ := crashedAfterAGroup(t, Format1)
	r.corrupt("journal", place{2, 2}, 30)
	report, err := Inspect(r.fs, "/d", "")
	r.require(err == nil && report.Torn != nil && slices.Equal(report.Torn.Ledgers, []uint64{2}),
		"%+v, %v", report, err)
	logs := r.watchLog()
	r.mustOpen()
	r.require(logs.FilterMessageSnippet("torn or damaged").Len() == 1, "logged: %v", logs.All())
	r.expect(Absent, read(2, 2))
	delete(r.acked, place{2, 2})
	r.powerCut()
	r.verify()
	r.requireFormat(Format1)

	for at := range int64(headSize1) {
		r, g := crashedAfterAGroup(t, Format1)
		r.fs.FlipBit(g.path, (g.offset+at)*8+at%8)
		logs := r.watchLog()
		r.mustOpen()
		r.require(logs.Len() == 1, "byte %d of the head: logged %v", at, logs.All())
		r.verify()
	}
}

// A raise must not write to the journal while both of its files wait to be written out.
func TestRaiseWhileTheJournalIsDamaged(t *testing.T) {
	for seed := range 30 / sweepStride {
		r := populated(t, uint64(seed))
		r.corrupt("journal", place{3, 29}, 30)
		r.mustOpen()
		r.Raise(Format2)
		r.steps.step()
		r.powerCut()
		r.require(r.verifyDamaged() == 1, "more than one entry is lost")
	}
}

func TestUnreadableBlockInTheUnusedJournalIsADoubtOnce(t *testing.T) {
	for _, path := range []string{"/d/journal/journal-0", "/d/journal/journal-1"} {
		r := populatedIn(t, 1, Format2)
		r.fs.BreakBlock(path, r.fs.Size(path)-1)
		r.mustOpen()
		all, _, cause := r.Doubts()
		r.require(all && strings.Contains(cause, path+" can't be read"), "doubts: %v %s", all, cause)
		r.require(r.verifyDamaged() == 0, "entries are lost")
		r.mend()
		r.requireMendedForGood()
	}
}

func TestUnreadableManifestCopyIsRestored(t *testing.T) {
	for _, path := range []string{"/d/manifest-0", "/d/manifest-1"} {
		r := populated(t, 1)
		r.fs.BreakBlock(path, 0)
		logs := r.watchLog()
		r.mustOpen()
		r.require(logs.FilterMessageSnippet("restored").Len() == 1, "logged: %v", logs.All())
		r.verify()
		r.requireMendedForGood()
	}
}

func TestSegmentThatWasUnreadableAtOneStartIsReadAtTheNext(t *testing.T) {
	for n := range populated(t, 1).files(".seg") {
		r := populated(t, 1)
		r.fs.BreakBlock(r.files(".seg")[n], 0)
		r.mustOpen()
		r.collect(8, 1, 2, 3, 7)
		r.require(r.verifyDamaged() > 0, "nothing is lost")
		r.expect(OK, repair(1, 0))
		r.fill(0, 60, 8) // The repaired entry reaches a segment.
		r.stop()
		r.fs.HealBlocks()
		r.mustOpen()
		r.require(r.verifyDamaged() == 0, "entries of segment %d are still lost", n)
	}
}

func TestReadErrorsWhileRunningAreDamage(t *testing.T) {
	for _, compacted := range []bool{false, true} {
		for _, at := range []int64{0, 2 * blockSize} {
			r := populated(t, 1)
			r.mustOpen()
			r.fs.BreakBlock(r.files(".seg")[0], at)
			if compacted {
				r.collect(8, 1, 7)
				r.steps.pass(100 * time.Millisecond)
			}
			lost := r.verifyDamaged()
			r.require(r.Health().Failed == nil && lost < len(r.promised())/2,
				"%d entries are lost; %+v", lost, r.Health())
			r.require(compacted || lost > 0, "nothing is lost")
			r.mend()
			r.requireMendedForGood()
		}
	}
}
