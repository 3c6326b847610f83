package store

import (
	"slices"
	"time"
)

const (
	// mergeWidth is the most segments that one compaction reads, and the number of small ones that is worth one.
	mergeWidth = 8

	// A segment is compacted as soon as less than promptPercent of it is live, or lowDiskPercent while the disk is low.
	// While less than settledPercent of the whole store is live, a segment is also compacted once it has been
	// under settledPercent for settleTime.
	promptPercent  = 50
	lowDiskPercent = 90
	settledPercent = 80
	// Flushes go first, but steady writes must not keep every compaction waiting. So up to urgentPerFlush compactions
	// of segments that are less than urgentPercent live go between two flushes.
	urgentPercent  = 25
	urgentPerFlush = 2
	// settleTime is a wait that avoids copying ledgers which are about to be deleted too.
	settleTime = 5 * time.Second
)

// under reports whether less than a part of the segment is live.
func (seg *segment) under(percent int64) bool { return seg.liveBytes*100 < seg.dataBytes*percent }

// fullSegmentBytes is about the size of a segment that a flush writes.
func (s *Store) fullSegmentBytes() int64 { return min(s.cfg.JournalFileBytes, s.cfg.WriteCacheBytes/2) }

// deadSlack is how many dead bytes a store may keep beyond those that settledPercent allows.
func (s *Store) deadSlack() int64 { return s.fullSegmentBytes() / 4 }

// pickCompaction returns neighbouring segments to rewrite as one. Only neighbours are merged, and the
// result takes their place, so a ledger's blocks stay in order.
func (s *Store) pickCompaction() []*segment {
	wasteful := s.wastefulTest()
	if i := s.mostWasteful(wasteful); i >= 0 {
		return s.runFrom(i, wasteful)
	}
	for i := range s.segments {
		if run := s.runFrom(i, wasteful); len(run) == mergeWidth {
			return run
		}
	}
	return nil
}

// pickUrgentCompaction returns segments to rewrite although a flush is waiting, or nil.
func (s *Store) pickUrgentCompaction() []*segment {
	if s.compactionsOwed == 0 || s.paused.compact != nil || s.unsaved {
		return nil
	}
	s.compactionsOwed--
	nearlyEmpty := func(seg *segment) bool { return seg.under(urgentPercent) }
	if i := s.mostWasteful(nearlyEmpty); i >= 0 {
		return s.runFrom(i, nearlyEmpty)
	}
	return nil
}

// wastefulTest returns the test for the segments that are worth compacting now. If others will be once they have
// settled, it arranges to look again.
func (s *Store) wastefulTest() func(*segment) bool {
	if s.lowDisk() {
		return func(seg *segment) bool { return seg.under(lowDiskPercent) }
	}
	var live, data int64
	for _, seg := range s.segments {
		live, data = live+seg.liveBytes, data+seg.dataBytes
	}
	if live*100 >= (data-s.deadSlack())*settledPercent {
		return func(seg *segment) bool { return seg.under(promptPercent) }
	}
	now := s.cfg.Sched.Now()
	settling := func(seg *segment) bool { return seg.under(settledPercent) && now.Sub(seg.wastefulSince) < settleTime }
	if s.settleTimer == nil && slices.ContainsFunc(s.segments, settling) {
		s.settleTimer = s.after(settleTime/5, func() {
			s.settleTimer = nil
			s.wakeMaintenance()
		})
	}
	return func(seg *segment) bool {
		return seg.under(promptPercent) || seg.under(settledPercent) && !settling(seg)
	}
}

// mostWasteful returns the position of the wasteful segment that frees the most for each byte copied, or -1.
// A segment whose live bytes fit in the free space goes first, since compacting it may make room for the others.
func (s *Store) mostWasteful(wasteful func(*segment) bool) int {
	best, bestCost := -1, 0.0
	for i, seg := range s.segments {
		if seg.damaged != nil || !wasteful(seg) {
			continue
		}
		cost := float64(seg.liveBytes) / float64(seg.dataBytes)
		if seg.liveBytes > s.disk.data.Free {
			cost++
		}
		if best < 0 || cost < bestCost {
			best, bestCost = i, cost
		}
	}
	return best
}

// runFrom returns the neighbouring wasteful or small segments from a position on, as many as fit in one full segment.
func (s *Store) runFrom(i int, wasteful func(*segment) bool) []*segment {
	full := s.fullSegmentBytes()
	run, bytes := s.segments[i:i], int64(0)
	for _, seg := range s.segments[i:min(i+mergeWidth, len(s.segments))] {
		bytes += seg.liveBytes
		if seg.damaged != nil || !wasteful(seg) && seg.liveBytes >= full/mergeWidth ||
			len(run) > 0 && bytes > min(full, s.disk.data.Free/2) {
			break
		}
		run = run[:len(run)+1]
	}
	return run
}
