package store

import (
	"fmt"
	"slices"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/vfs"
)

// findStrays returns the segments that a crash left unlisted. It refuses a directory that isn't the
// store's, such as a bare mount point: going on would remove the real segments from the manifest.
func (s *Store) findStrays() (strays []string, err error) {
	names, err := s.cfg.FS.List(s.segmentDir)
	if err != nil && len(s.m.listed) > 0 {
		return nil, fmt.Errorf("the segments are out of reach (%w): mount or restore that directory", err)
	}
	missing := map[uint64]bool{}
	for _, l := range s.m.listed {
		missing[l.id] = true
	}
	for _, name := range names {
		switch id, ok := segmentID(name); {
		case !ok:
		case missing[id]:
			delete(missing, id)
		case slices.Contains(s.m.givenUp, id):
			s.cfg.Log.Warn("A segment that an earlier start gave up is back. "+
				"It is kept but not read: move it away to end this warning",
				zap.String("file", segmentPath(s.segmentDir, id)))
		default:
			if _, err := loadSegment(s.cfg.FS, s.segmentDir, s.identity, id); err != nil && !isDamage(err) {
				return nil, err
			}
			strays = append(strays, segmentPath(s.segmentDir, id))
		}
	}
	if len(missing) > 0 && len(missing) == len(s.m.listed) {
		return nil, fmt.Errorf("%s has none of the store's segments: mount or restore it, "+
			"or if they are gone for good create an empty file %s",
			s.segmentDir, segmentPath(s.segmentDir, s.m.listed[0].id))
	}
	return strays, nil
}

// loadSegments reads the frame of each segment, and each ledger's summary from the newest that has it.
// It returns the segments that can't be used.
func (s *Store) loadSegments() (lost []string, err error) {
	for _, l := range s.m.listed {
		seg, err := loadSegment(s.cfg.FS, s.segmentDir, s.identity, l.id)
		path := segmentPath(s.segmentDir, l.id)
		switch {
		case vfs.IsUnreadable(err): // The device may do better at the next start, so the segment stays listed.
			s.doubt(Damage{Cause: err.Error(), AnyLedger: true})
			seg = &segment{listing: l, path: path, ledgers: roaring64.New(), unread: true}
			s.flagSegment(seg)
		case isDamage(err):
			s.doubt(Damage{Cause: err.Error(), AnyLedger: true})
			s.m.givenUp, lost = append(s.m.givenUp, l.id), append(lost, path)
			s.stats.DamageFound++
			continue
		case err != nil:
			return nil, err
		}
		s.segments = append(s.segments, seg)
		if seg.size < l.size {
			d := Damage{Cause: fmt.Sprintf("%s has %d of its %d bytes", seg.path, seg.size, l.size)}
			hidden, err := seg.scan(s.cfg.FS, seg.ledgers, func(r row) {
				if seg.dataStart+r.offset+r.length > seg.size {
					d.Ledgers = append(d.Ledgers, r.ledger)
				}
			})
			if err != nil {
				return nil, err
			}
			d.Ledgers = append(d.Ledgers, hidden...)
			s.markDamaged(seg, d)
		}
	}
	s.m.listed = nil

	summed := roaring64.New()
	for _, seg := range slices.Backward(s.segments) {
		wanted := roaring64.AndNot(seg.ledgers, summed)
		if wanted.IsEmpty() {
			continue
		}
		summed.Or(wanted)
		dead := s.m.deletedAmong(wanted)
		wanted.AndNot(dead)
		s.unswept.Or(dead)
		s.held.Or(wanted)
		hidden, err := seg.scan(s.cfg.FS, wanted, func(r row) {
			s.ledgers[r.ledger] = s.ledgers[r.ledger].merge(r.summary)
		})
		if err != nil {
			return nil, err
		}
		for _, ledger := range hidden { // It may be anywhere, and an older segment may know its confirmed count.
			s.ledgers[ledger] = s.ledgers[ledger].merge(anywhere)
			summed.Remove(ledger)
		}
	}
	return lost, nil
}

// cleanUpSegments sets unusable segments aside, and removes strays.
func (s *Store) cleanUpSegments(lost, strays []string) error {
	if err := s.cfg.FS.MkdirAll(s.segmentDir); err != nil {
		return err
	}
	for _, path := range lost {
		s.setAside(path)
	}
	for _, path := range strays {
		s.remove(path)
	}
	return nil
}
