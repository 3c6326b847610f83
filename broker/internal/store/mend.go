package store

import (
	"errors"
	"io/fs"
	"slices"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/vfs"
)

// A damaged segment stays as it is while any ledger that the damage touches is in doubt, since it may
// be the only copy there is. After that it is mended: what is intact is written to a new segment.

// markDamaged records damage to a segment. It puts in doubt the ledgers that were not yet known to be affected.
func (s *Store) markDamaged(seg *segment, d Damage) {
	fresh := s.m.liveAmong(roaring64.BitmapOf(d.Ledgers...))
	if seg.damaged == nil && fresh.IsEmpty() {
		s.cfg.Log.Warn("A segment is damaged, and will be rewritten", zap.String("cause", d.Cause))
	}
	s.flagSegment(seg)
	fresh.AndNot(seg.damaged)
	seg.damaged.Or(fresh)
	s.doubt(Damage{Cause: d.Cause, Ledgers: fresh.ToArray()})
	s.wakeMaintenance()
}

func (s *Store) flagSegment(seg *segment) {
	if seg.damaged == nil {
		seg.damaged, seg.listedIntact = roaring64.New(), map[row]int{}
		s.stats.DamageFound++
	}
}

// noteListed records how many entries a list found in each block of a damaged segment.
func noteListed(intact map[block]int) {
	for b, n := range intact {
		if seg := b.segment; seg.damaged != nil {
			seg.listedIntact[b.row] = max(seg.listedIntact[b.row], n)
		}
	}
}

// forgetFailedChecks finds the ledgers that now have fewer intact entries than repair saw, so that markDamaged puts
// them in doubt again. The device may fail only now and then, and these entries may have no other copy.
func (seg *segment) forgetFailedChecks(intact map[row]int) {
	for r, listed := range seg.listedIntact {
		if intact[r] < listed {
			seg.damaged.Remove(r.ledger)
			delete(seg.listedIntact, r)
		}
	}
}

// pickMend returns a damaged segment that no repair is waiting on, if there is room to rewrite it.
func (s *Store) pickMend() *segment {
	for _, seg := range s.segments {
		switch {
		case seg.damaged == nil || s.m.doubtAll:
		case seg.unread && !s.m.anyDoubt():
			return seg
		case !seg.unread && !seg.damaged.Intersects(s.m.doubted) && !s.lowDisk():
			return seg
		}
	}
	return nil
}

// salvage is what is intact in a damaged segment.
type salvage struct {
	rows []row
	// rebuilt has the new bytes of the blocks that lost records, by their index in rows.
	rebuilt map[int][]byte
	// harmed are the ledgers that lost records.
	harmed *roaring64.Bitmap
	// intact counts the good records of each old block.
	intact map[row]int
}

func (s *Store) salvage(seg *segment, live *roaring64.Bitmap) (*salvage, error) {
	kept := &salvage{rebuilt: map[int][]byte{}, harmed: roaring64.New(), intact: map[row]int{}}
	hidden, err := seg.verify(s.cfg.FS, live, func(r row, entries []Stored, lostRecords, unreadable bool) {
		kept.intact[r] = len(entries)
		if !lostRecords && !unreadable {
			kept.rows = append(kept.rows, r)
			return
		}
		kept.harmed.Add(r.ledger)
		if len(entries) == 0 {
			return
		}
		var block []byte
		for _, e := range entries {
			rec := record{ledger: r.ledger, index: e.Index, entry: e.Entry}
			block = append(rec.appendEnvelope(block, 0), e.Entry...)
		}
		kept.rebuilt[len(kept.rows)] = block
		kept.rows = append(kept.rows, appendRows(nil, r.ledger, entries, r.summary, maxBlockBytes)...)
	})
	kept.harmed.AddMany(hidden)
	return kept, err
}

// postponeMending lets some time pass after a segment couldn't be read. It stays in use meanwhile.
func (s *Store) postponeMending(seg *segment, readErr error) {
	s.cfg.Log.Warn("A damaged segment can't be rewritten for now", zap.String("file", seg.path), zap.Error(readErr))
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopped() != nil {
		return
	}
	s.mendTimer = s.after(s.cfg.ScrubRest, func() {
		s.mendTimer = nil
		s.wakeMaintenance()
	})
}

// mend replaces a damaged segment with one that has only its intact records.
func (s *Store) mend(seg *segment) error {
	if seg.unread {
		return s.giveUp(seg)
	}
	s.mu.Lock()
	live := s.m.liveAmong(seg.ledgers)
	s.mu.Unlock()
	kept, err := s.salvage(seg, live)
	if err != nil {
		s.postponeMending(seg, err)
		return nil
	}
	s.mu.Lock()
	seg.forgetFailedChecks(kept.intact)
	s.markDamaged(seg, Damage{Cause: seg.path + " is damaged", Ledgers: kept.harmed.ToArray()})
	waiting := seg.damaged.Intersects(s.m.doubted)
	s.mu.Unlock()
	if waiting { // The damage is wider than was known.
		return nil
	}

	var readErr error
	written, err := s.writeSegment(kept.rows, func(w *pieceWriter) error {
		var f vfs.File
		if f, readErr = s.cfg.FS.Open(seg.path); readErr != nil {
			return readErr
		}
		defer f.Close()
		for i, r := range kept.rows {
			data := kept.rebuilt[i]
			if data == nil {
				if data, readErr = readAt(f, seg.dataStart+r.offset, r.length); readErr != nil {
					return readErr
				}
			}
			if err := w.write(data); err != nil {
				return err
			}
		}
		return nil
	})
	if readErr != nil {
		s.postponeMending(seg, readErr)
		return nil
	} else if err != nil {
		return err
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	s.replaceSegments([]*segment{seg}, written)
	s.stats.Mends++
	s.cfg.Log.Info("A damaged segment was rewritten without its bad records", zap.String("file", seg.path))
	// While the bad bytes were there, the store could not deny their entries, and now it could. Some may have gone
	// bad after repair had checked them, so these ledgers are in doubt until repair has checked them once more.
	if harmed := s.m.liveAmong(kept.harmed); !harmed.IsEmpty() {
		s.m.doubted.Or(harmed)
		s.m.cause = seg.path + " was rewritten without its damaged records"
	}
	return nil
}

// giveUp sets aside a segment whose header couldn't be read, now that nothing depends on it.
func (s *Store) giveUp(seg *segment) error {
	s.mu.Lock()
	s.segments = slices.DeleteFunc(slices.Clone(s.segments), func(other *segment) bool { return other == seg })
	s.m.givenUp, s.unsaved = append(s.m.givenUp, seg.id), true
	s.mu.Unlock()
	if err := s.saveManifest(); err != nil {
		return err
	}
	s.setAside(seg.path)
	return nil
}

// setAside renames a segment that was given up. If that fails, each start names the file in a warning.
func (s *Store) setAside(path string) {
	if err := s.cfg.FS.Rename(path, path+".damaged"); err != nil && !errors.Is(err, fs.ErrNotExist) {
		s.cfg.Log.Warn("Can't rename a segment that was given up", zap.Error(err))
	}
}
