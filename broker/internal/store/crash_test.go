package store

import (
	"errors"
	"fmt"
	"reflect"
	"syscall"
	"testing"
	"time"
)

// workload appends, flushes, reuses and grows the journal, fences, collects and compacts.
func (r *rig) workload() {
	_ = r.SetClusterID("c1") // It may be the call that is cut.
	r.fill(0, 20, 1, 2, 3, 4)
	r.send(fence(2))
	r.steps.pass(50 * time.Millisecond)
	if r.raiseMidway {
		r.Raise(Format2)
	}
	r.fill(20, 36, 1, 3, 5)
	r.collect(6, 1, 2, 5)
	r.send(Request{Op: OpRead, Ledger: 5, Fence: true})
	r.send(repair(2, 30))
	r.send(repair(2, 25))
	r.send(repair(1, 3))
	for index := int64(36); index < 50; index++ {
		r.do(add(1, index))
	}
	for ledger := range uint64(14) { // Fences go past the end of a generation before maintenance runs.
		r.send(fence(6 + ledger))
		r.steps.step()
	}
	r.collect(6, 2, 5)
	r.steps.pass(time.Second)
}

// varyFormat makes a case of a sweep run in format 1, in format 2, or through a raise.
func (r *rig) varyFormat() {
	r.format = Format(1 + r.steps.rand.IntN(2))
	r.raiseMidway = r.steps.rand.IntN(2) == 0
	if r.Store != nil {
		r.Raise(r.format)
	}
}

func workloadOps(t *testing.T) int {
	r := startedIn(t, 1, Format2)
	r.workload()
	stats := r.Stats()
	r.require(stats.Flushes > 4 && stats.Compactions > 1 && len(r.promised()) > 30,
		"the workload does too little: %+v", stats)
	return r.fs.Ops() * 11 / 10 // Other seeds order the work differently, and may take more steps.
}

func TestPowerCutAtEveryStep(t *testing.T) {
	for n, ops := 0, workloadOps(t); n < ops; n += sweepStride {
		for seed := range uint64(2) {
			r := newRig(t, uint64(n)*2+seed)
			r.label += fmt.Sprint(", cut at ", n+1)
			r.varyFormat()
			r.fs.CutAt(n + 1)
			if r.open() == nil {
				r.workload()
			}
			if seed == 1 { // The process dies first, and the power fails during its recovery.
				r.fs = r.fs.Kill()
				r.fs.CutAt(1 + n%14)
				if r.open() == nil {
					r.steps.pass(time.Second)
				}
			}
			r.powerCut()
			r.verify()
			r.fill(0, 30, 30)
			r.powerCut()
			r.verify()
		}
	}
}

// An error stops the store. A restart sees bytes that the disk may lack, and must not build on them.
func TestErrorAtEveryStepThenRestartThenPowerCut(t *testing.T) {
	for n, ops := 0, workloadOps(t); n < ops; n += sweepStride {
		r := newRig(t, uint64(n))
		r.varyFormat()
		r.fs.FailAt(n+1, syscall.EIO)
		if r.open() == nil {
			r.workload()
			r.require(len(r.failures) <= 1 && (len(r.failures) == 1) == (r.Health().Failed != nil),
				"failures: %v", r.failures)
		}
		r.fs = r.fs.Kill()
		r.mustOpen()
		for ledger := range uint64(6) { // What it shows now is promised too.
			for _, e := range r.do(Request{Op: OpRead, Ledger: ledger}).Entries {
				r.acked[place{ledger, e.Index}] = true
			}
		}
		r.fill(0, int64(n%3), 30)
		r.powerCut()
		r.verify()
	}
}

func TestNoSpaceAtEveryStepIsNeverFatal(t *testing.T) {
	for n, ops := 0, workloadOps(t); n < ops; n += sweepStride {
		r := started(t, uint64(n))
		r.varyFormat()
		r.fs.FailAt(n+1, syscall.ENOSPC)
		r.workload()
		if n >= r.fs.Ops() {
			continue
		}
		r.steps.pass(time.Second)
		r.require(r.Health() == Health{}, "health: %+v", r.Health())
		r.verify()
		r.powerCut()
		r.require(r.Stats().TornLedgers == 0, "a refused write counts as torn")
		r.verify()
	}
}

func TestFailedSyncIsFinal(t *testing.T) {
	r := started(t, 1)
	r.fill(0, 3, 1)
	r.fs.FailNextSync(syscall.EIO)
	r.expect(Failed, add(1, 3))
	ops := r.fs.Ops()
	for _, req := range []Request{add(1, 3), fence(1), read(1, 3), {Op: OpProbe}} {
		r.require(errors.Is(r.expect(Failed, req).Err, syscall.EIO), "the cause is lost")
	}
	r.collect(2)
	r.steps.pass(time.Minute)
	r.require(r.Close() == nil && r.fs.Ops() == ops, "the disk was used after a failed sync")
	r.require(len(r.failures) == 1 && errors.Is(r.failures[0], syscall.EIO), "OnFailure got %v", r.failures)
	r.require(!r.dropped[1], "Collect succeeded")
}

func TestTornTailIsCutInFormat1(t *testing.T) {
	r := started(t, 1)
	r.fill(0, 3, 1)
	r.expect(OK, add(1, 3))
	delete(r.acked, place{1, 3})
	r.fs = r.fs.Kill()
	r.corrupt("journal", place{1, 3}, 30) // No group follows it yet, so this is what a torn write looks like.
	r.mustOpen()
	r.verify()
	r.expect(Absent, read(1, 3))
	r.expect(OK, add(1, 3))
	r.powerCut()
	r.verify()
}

func TestEntryLargerThanJournalAndCache(t *testing.T) {
	for n := 1; n < 16; n++ {
		r := started(t, uint64(n))
		r.fill(0, 2, 1)
		big, answer := bigEntry(200<<10), Failed
		r.fs.CutAt(n)
		r.Do(Request{Op: OpAdd, Store: r.Identity(), Ledger: 2, Entry: big}, func(got Response) { answer = got.Status })
		r.steps.drain()
		r.powerCut()
		r.verify()
		r.require(n < 15 || answer == OK, "answered %v", answer)
		r.Do(Request{Op: OpRead, Store: r.Identity(), Ledger: 2, MaxBytes: 1}, func(got Response) {
			r.require(answer != OK || got.Status == OK && reflect.DeepEqual(got.Entries[0].Entry, big),
				"read: %v", got.Status)
		})
		r.steps.drain()
	}
}

func TestSameSeedSameFiles(t *testing.T) {
	run := func() map[string][]byte {
		r := started(t, 7)
		r.fs.CutAt(120)
		r.workload()
		r.powerCut()
		r.workload()
		files := map[string][]byte{}
		for _, path := range r.fs.Files() {
			files[path] = r.content(path)
		}
		return files
	}
	if !reflect.DeepEqual(run(), run()) {
		t.Fatal("two runs of one seed left different files")
	}
}
