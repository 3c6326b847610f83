package store

import (
	"fmt"
	"slices"
	"testing"
	"time"
)

// requireMendedForGood lets the scrub and repair finish, and checks that no damage is left to report.
func (r *rig) requireMendedForGood() {
	r.Helper()
	for range 4 {
		r.steps.pass(time.Minute)
		r.repairAll()
	}
	r.fill(0, 60, 9) // Both journal files are used again.
	r.stop()
	report, err := Inspect(r.fs, "/d", "")
	r.require(err == nil && len(report.Damage) == 0 && report.Doubt == "" && report.Torn == nil, "%+v, %v", report, err)
	r.mustOpen()
	r.steps.pass(3 * time.Minute)
	r.require(r.Stats().DamageFound == 0 && r.Stats().ScrubPasses > 0, "the damage is found again: %+v", r.Stats())
	r.verify()
}

func TestScrubFindsAFlippedBitAnywhereInASegment(t *testing.T) {
	model := populated(t, 1)
	path := model.files(".seg")[1]
	for at := int64(0); at < model.fs.Size(path); at += int64(sweepStride) * (13 + at/8) {
		r := populatedIn(t, 1, Format1)
		r.label = fmt.Sprint("byte ", at)
		r.mustOpen()
		r.fs.FlipBit(path, 8*at+at%8)
		r.steps.pass(2 * time.Second)
		r.require(r.Stats().DamageFound == 1 && r.Stats().Reads == 0, "%+v", r.Stats())
		r.requireMendedForGood()
		r.require(!slices.Contains(r.fs.Files(), path), "the damaged segment is still there")
	}
}

func TestScrubFindsASegmentThatIsGone(t *testing.T) {
	r := populated(t, 1)
	r.mustOpen()
	r.remove(r.files(".seg")[0])
	r.steps.pass(2 * time.Second)
	r.require(r.Health().InDoubt, "no doubt")
	r.requireMendedForGood()
}

func TestDamagedSegmentIsKeptUntilItIsRepaired(t *testing.T) {
	r := populatedIn(t, 1, Format2)
	r.corrupt(".seg", place{1, 5}, 30)
	files := r.files(".seg")
	r.mustOpen()
	r.steps.pass(time.Hour)
	_, doubted, _ := r.Doubts()
	r.require(slices.Equal(doubted, []uint64{1}) && slices.Equal(r.files(".seg"), files),
		"doubts %v, files %v", doubted, r.files(".seg"))
	r.require(r.Stats().DamageFound == 1 && r.Stats().DamagedSegments == 1, "%+v", r.Stats())
}

// Repair may check a ledger just before more of it goes bad. Mending must not turn that into absence.
func TestMendingNeverHidesALoss(t *testing.T) {
	for n := 0; n < 25; n += sweepStride {
		r := populated(t, uint64(n))
		r.corrupt(".seg", place{1, 1}, 30)
		r.mustOpen()
		r.steps.pass(2 * time.Second)
		r.expect(OK, repair(1, 1))
		r.corrupt(".seg", place{uint64(1 + n%2), 2}, 30)
		if n > 1 {
			r.fs.CutAt(n)
		}
		_ = r.clearDoubt(1) // The power may fail first.
		r.powerCut()
		r.require(r.verifyDamaged() == 1, "not just one entry is lost")
	}
}

// A device may fail, work while repair checks it, and fail again. Repair has then fetched nothing,
// so the segment may still be the only copy.
func TestMendingKeepsWhatRepairFoundIntact(t *testing.T) {
	faults := map[string]func(r *rig, path string) (heal func()){
		"a block can't be read": func(r *rig, path string) func() {
			r.fs.BreakBlock(path, 2*blockSize)
			return r.fs.HealBlocks
		},
		"the index can't be read": func(r *rig, path string) func() {
			r.fs.BreakBlock(path, 0)
			return r.fs.HealBlocks
		},
		"the file is out of reach": func(r *rig, path string) func() {
			r.require(r.fs.Rename(path, "/d/away") == nil, "can't move %s", path)
			return func() { r.require(r.fs.Rename("/d/away", path) == nil, "can't put %s back", path) }
		},
	}
	for name, fail := range faults {
		r := populatedIn(t, 1, Format2)
		r.label = name
		r.mustOpen()
		path := r.files(".seg")[0]
		heal := fail(r, path)
		r.steps.pass(2 * time.Second)
		heal()
		for range 3 {
			_, doubted, _ := r.Doubts()
			r.require(len(doubted) > 0, "nothing is in doubt")
			for _, ledger := range doubted {
				r.expect(OK, Request{Op: OpList, Ledger: ledger})
			}
			heal = fail(r, path)
			for _, ledger := range doubted {
				r.require(r.clearDoubt(ledger) == nil, "can't clear ledger %d", ledger)
			}
			heal()
			r.require(r.verifyDamaged() == 0, "entries are lost")
		}

		// Once repair has seen the fault too, and has copied the entries, the segment is mended.
		fail(r, path)
		r.requireMendedForGood()
	}
}

func TestScrubKeepsToItsRate(t *testing.T) {
	r := newRig(t, 1)
	r.config.WriteCacheBytes, r.config.JournalFileBytes, r.config.ScrubRate = 256<<10, 256<<10, 50<<10
	r.mustOpen()
	r.fill(0, 1000, 1, 2)
	size := r.Stats().SegmentBytes
	r.steps.pass(6 * time.Second)
	s := r.Stats()
	r.require(150<<10 < s.ScrubbedBytes && s.ScrubbedBytes < 330<<10, "%d bytes were verified in 5 s", s.ScrubbedBytes)
	r.require(0 < s.ScrubRemainingBytes && s.ScrubRemainingBytes < size && s.ScrubFinished == 0, "%+v", s)
	r.steps.pass(50 * time.Second)
	s = r.Stats()
	r.require(s.ScrubPasses == 1 && s.ScrubRemainingBytes == 0 && s.ScrubFinished > 0, "%+v", s)
	r.require(s.ScrubbedBytes > uint64(size*99/100) && s.ScrubbedBytes <= uint64(size),
		"%d of %d bytes were verified", s.ScrubbedBytes, size)
}

func TestScrubGetsEverywhereThoughTheStoreRestartsOften(t *testing.T) {
	for _, format := range []Format{Format1, Format2} {
		r := newRig(t, 1)
		r.format, r.config.ScrubRate = format, minScrubCharge // One segment takes a second.
		r.mustOpen()
		r.fill(0, 400, 1)
		r.fs = r.fs.Kill()
		r.require(len(r.files(".seg")) > 9, "too few segments: %v", r.files(".seg"))
		r.corrupt(".seg", place{1, 340}, 30)
		starts := 0
		for r.mustOpen(); !r.Health().InDoubt; r.powerCut() {
			starts++
			r.require(format == Format1 && starts < 40 || starts < 7,
				"format %d: not found after %d starts", format, starts)
			r.steps.pass(3500 * time.Millisecond)
		}
	}
}
