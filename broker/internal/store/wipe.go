package store

import (
	"bytes"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/sched"
	"github.com/weir/weir/broker/internal/vfs"
)

// A deleted ledger's bytes stay in the journal until they are overwritten, and in a segment until that is worth
// compacting. A wipe takes them off the disk. It ends two generations, so that each journal file is zeroed between its
// uses, and then compacts each segment that has dead bytes, at the scrub's rate.

// wiper is the state of wiping. Store.mu guards it.
type wiper struct {
	// wanted is the number of the last wipe that was asked for, and round that of the one under way, or 0.
	wanted, round uint64
	// files is how many journal files the round has yet to zero.
	files int
	// lastSegment is the highest id that the round covers, once the files are done.
	lastSegment uint64
	// timer is set during a pause.
	timer sched.Timer
}

// Wipe starts to take the bytes of all deleted ledgers off the disk, and doesn't wait for that. Wipes are numbered, and
// it does nothing if one with this number or a higher one has finished. A wipe that a restart cuts short starts
// over when it is asked for again.
func (s *Store) Wipe(number uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.wiper.wanted = max(s.wiper.wanted, number)
	s.startWipe()
}

func (s *Store) startWipe() {
	w := &s.wiper
	if w.round == 0 && w.timer == nil && w.wanted > s.m.wiped && s.m.format >= Format2 && s.stopped() == nil {
		w.round, w.files = w.wanted, len(s.journal.files)
		s.wakeWriter()
	}
}

// wipeWaitsForWriter reports whether the writer should end its generation.
func (s *Store) wipeWaitsForWriter() bool {
	return s.wiper.files > 0 && s.journal.generation == s.released+1 && s.paused.journal == nil && s.stopped() == nil
}

// endGenerationForWipe ends the generation between two batches, if a wipe waits for that. A generation that is empty
// is given a group first.
func (s *Store) endGenerationForWipe(b *batch) {
	switch {
	case !s.wipeWaitsForWriter():
	case s.journal.offset == firstGroup:
		b.sync = true
	default:
		s.freeze()
	}
}

// wipeJournal zeroes the file of a generation that the manifest has stopped needing, before the writer may have it.
func (s *Store) wipeJournal() error {
	s.mu.Lock()
	generation := s.m.flushed
	due := s.wiper.files > 0 && generation == s.released+1 && s.journal.generation == generation+1 && s.stopped() == nil
	s.mu.Unlock()
	if !due {
		return nil
	}
	if err := zeroGroups(s.cfg.FS, journalPath(s.cfg.JournalDir, int(generation%2))); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.wiper.files--
	s.wiper.lastSegment = s.m.lastSegment
	return nil
}

// postponeWipe gives up the round, which starts over after a rest.
func (s *Store) postponeWipe(cause error) {
	s.cfg.Log.Warn("Can't wipe a journal file; will try again", zap.Error(cause))
	s.mu.Lock()
	defer s.mu.Unlock()
	s.wiper.round, s.wiper.files = 0, 0
	s.pauseWipe(s.cfg.ScrubRest)
}

func (s *Store) pauseWipe(pause time.Duration) {
	s.wiper.timer = s.after(pause, func() {
		s.wiper.timer = nil
		s.startWipe()
		s.wakeMaintenance()
	})
}

// zeroGroups overwrites all but the label of a journal file. It leaves holes as they are.
func zeroGroups(fsys vfs.FS, path string) error {
	f, err := fsys.Edit(path)
	if err != nil {
		return err
	}
	defer f.Close()
	size, err := f.Size()
	empty := make([]byte, fillBytes)
	for offset := int64(firstGroup); offset < size && err == nil; offset += fillBytes {
		zero := empty[:min(fillBytes, size-offset)]
		if data, unreadable := readAt(f, offset, int64(len(zero))); unreadable != nil || !bytes.Equal(data, zero) {
			err = f.Write(offset, zero)
		}
	}
	if err != nil {
		return err
	}
	return f.Sync()
}

// nextWipeJob returns the next step for the segments, or nil. A damaged one is left to its mending.
func (s *Store) nextWipeJob() func() error {
	w := &s.wiper
	if w.round == 0 || w.files > 0 || w.timer != nil {
		return nil
	}
	i := slices.IndexFunc(s.segments, func(seg *segment) bool {
		return seg.id <= w.lastSegment && seg.liveBytes < seg.dataBytes && seg.damaged == nil
	})
	pause, job := s.cfg.ScrubRest, s.save
	if i >= 0 {
		run := s.segments[i : i+1]
		pause, job = s.scrubTime(run[0].liveBytes), func() error { return s.compact(run) }
	} else {
		s.m.wiped, w.round, s.unsaved = w.round, 0, true
	}
	s.pauseWipe(pause)
	return job
}
