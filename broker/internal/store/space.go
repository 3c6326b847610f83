package store

import (
	"errors"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/vfs"
)

const (
	// measureInterval is the most that a busy store goes without measuring its disks.
	measureInterval = 100 * time.Millisecond
	// idleMeasureInterval is the same for an idle store whose health is asked for.
	idleMeasureInterval = time.Second
	// retryInterval is how often a store that lacks room tries again.
	retryInterval = 250 * time.Millisecond
)

type diskLevel uint8

const (
	diskFree diskLevel = iota
	// diskLow is under the reserve: publishes should stop, but adds still succeed.
	diskLow
	// diskFull is under half of the reserve: only adds that may use it succeed.
	diskFull
)

// disk is the last measure of free space.
type disk struct {
	level   diskLevel
	data    vfs.Space
	reserve int64
	at      time.Time
	written int64
}

// paused holds the errors of the jobs that wait for the next retry.
type paused struct{ journal, flush, save, compact error }

// isTransient reports whether a job that met err can be started afresh later, with nothing lost.
func isTransient(err error) bool {
	return vfs.IsFull(err) || errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

// reserveOf is a hundredth of a disk, from 512 MiB to 8 GiB, but at most a fifth of it.
func (s *Store) reserveOf(space vfs.Space) int64 {
	if s.cfg.ReserveBytes > 0 {
		return s.cfg.ReserveBytes
	}
	return min(max(space.Total/100, 512<<20), 8<<30, space.Total/5)
}

func (s *Store) levelOf(space vfs.Space, promised int64) diskLevel {
	free, reserve := space.Free-promised, s.reserveOf(space)
	switch {
	case space.Total == 0: // Some network file systems report no size.
		return diskFree
	case free < reserve/2:
		return diskFull
	case free < reserve, s.disk.level != diskFree && free < reserve+reserve/16:
		return diskLow
	}
	return diskFree
}

func (s *Store) lowDisk() bool {
	return s.disk.level != diskFree ||
		vfs.IsFull(s.paused.journal) || vfs.IsFull(s.paused.flush) || vfs.IsFull(s.paused.save)
}

func (s *Store) measureIfDue(written int64) {
	s.mu.Lock()
	s.disk.written += written
	due := s.disk.written > s.disk.reserve/32 || s.cfg.Sched.Now().Sub(s.disk.at) >= measureInterval
	s.mu.Unlock()
	if due {
		s.measure()
	}
}

// measure reads the free space of both disks. The write cache counts as used, since it has yet to be flushed.
func (s *Store) measure() {
	data, dataErr := s.cfg.FS.Space(s.segmentDir)
	journal, journalErr := s.cfg.FS.Space(s.cfg.JournalDir)
	s.mu.Lock()
	defer s.mu.Unlock()
	if dataErr == nil && journalErr == nil { // Otherwise the last measure stands, and writes will tell.
		level := max(s.levelOf(data, s.cachedBytes()), s.levelOf(journal, 0))
		if level != diskFree && s.disk.level == diskFree {
			s.cfg.Log.Warn("Free disk space is under the reserve", zap.String("dir", s.cfg.Dir),
				zap.Int64("free", min(data.Free, journal.Free)), zap.Int64("reserve", s.reserveOf(data)))
			s.wakeMaintenance()
		} else if level == diskFree && s.disk.level != diskFree {
			s.cfg.Log.Info("Free disk space is above the reserve again", zap.String("dir", s.cfg.Dir))
		}
		s.disk = disk{level: level, data: data, reserve: s.reserveOf(data), at: s.cfg.Sched.Now()}
	}
	if s.disk.level != diskFree {
		s.retryLater()
	}
}

// pause keeps a job from running until the next retry.
func (s *Store) pause(job *error, err error) {
	*job = err
	if now := s.cfg.Sched.Now(); now.Sub(s.pauseLogged) >= time.Minute {
		s.pauseLogged = now
		s.cfg.Log.Warn("The store can't write for now, and will keep trying", zap.Error(err))
	}
	s.retryLater()
}

func (s *Store) retryLater() {
	if s.retryTimer != nil || s.stopped() != nil {
		return
	}
	s.retryTimer = s.after(retryInterval, func() {
		s.retryTimer, s.paused, s.measureDue = nil, paused{}, true
		s.wakeMaintenance()
		if !s.writing {
			s.scheduleCommitMarker()
		}
	})
}
