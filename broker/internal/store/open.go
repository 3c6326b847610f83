package store

import (
	"cmp"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/vfs"
)

const (
	// maxJournalFileBytes bounds a generation, and so a segment and the work of a restart.
	maxJournalFileBytes = 32 << 20
	// journalSlack is room past a generation's end for fences and empty groups.
	journalSlack = 4 * blockSize
)

// Open makes a store in an empty directory, or recovers the one that is there. Damage to entries
// leaves the store in doubt; a missing part, another store's part or a newer format is an error.
func Open(cfg Config) (*Store, error) {
	if cfg.Dir == "" {
		return nil, errors.New("the store needs a data directory")
	}
	s := &Store{
		cfg: cfg.withDefaults(), segmentDir: segmentDir(cfg.Dir), active: newTable(), ledgers: map[uint64]summary{},
		held: roaring64.New(), unswept: roaring64.New(), reported: map[damagedRange]bool{},
		maintaining: true, // This keeps the maintenance worker from starting during recovery.
	}
	s.pages = newPageCache(s.cfg.WriteCacheBytes)
	if err := s.recover(); err != nil {
		s.release()
		return nil, err
	}
	s.measure()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.opened, s.maintaining = true, false
	if s.frozen != nil || len(s.segments) > 0 {
		s.wakeMaintenance()
	}
	s.scheduleCommitMarker()
	s.startScrub(s.journal.salt)
	return s, nil
}

func segmentDir(dir string) string { return filepath.Join(dir, "segments") }

func (s *Store) recover() (err error) {
	fsys := s.cfg.FS
	for _, dir := range []string{s.cfg.Dir, s.cfg.JournalDir} {
		if err := fsys.MkdirAll(dir); err != nil {
			return err
		}
	}
	if s.locks, err = lock(s.cfg); err != nil {
		return err
	}
	m, good, faults, err := readManifest(fsys, s.cfg.Dir)
	if err != nil {
		return err
	} else if m == nil {
		if m, err = s.blankManifest(faults); err != nil {
			return err
		}
	} else if fault := cmp.Or(faults[0], faults[1]); fault != nil {
		s.cfg.Log.Warn("One copy of the manifest is restored from the other", zap.Error(fault))
	}
	s.m, s.identity, s.released = m, m.identity, m.flushed
	s.wantedFormat, s.stats.Format, s.journal.format = m.format, m.format, m.format

	// Everything is read, and may be refused, before anything is written.
	r := &replay{next: position{generation: 1, offset: firstGroup}, relabel: true}
	if m.journalBytes > 0 {
		r, err = readJournal(fsys, s.cfg.JournalDir, m)
	} else {
		err = refuseOthersJournal(s.cfg, m.identity)
	}
	if err != nil {
		return err
	}
	strays, err := s.findStrays()
	if err != nil {
		return err
	}
	lost, err := s.loadSegments()
	if err != nil {
		return err
	}
	s.replay(r)

	// Doubts and torn ledgers are saved before the files are mended, since mending hides the damage.
	if err := s.manifests.open(fsys, s.cfg.Dir, good); err != nil {
		return err
	}
	if err := s.saveManifest(); err != nil {
		return err
	}
	s.unsaved = false
	if err := s.cleanUpSegments(lost, strays); err != nil {
		return err
	}
	return s.openJournal(r)
}

func lock(cfg Config) (locks []io.Closer, err error) {
	for _, dir := range slices.Compact([]string{filepath.Clean(cfg.Dir), filepath.Clean(cfg.JournalDir)}) {
		l, err := cfg.FS.Lock(dir)
		if errors.Is(err, vfs.ErrLocked) {
			err = fmt.Errorf("%s is %w: stop that one, or use another directory", dir, vfs.ErrLocked)
		}
		if err != nil {
			return locks, err
		}
		locks = append(locks, l)
	}
	return locks, nil
}

// blankManifest starts a new store, unless there are signs of an old one.
func (s *Store) blankManifest(faults [2]error) (*manifest, error) {
	for _, dir := range []string{s.cfg.JournalDir, s.segmentDir} {
		names, err := s.cfg.FS.List(dir)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		if slices.ContainsFunc(names, func(name string) bool {
			return strings.HasSuffix(name, segmentSuffix) || name == journalPath("", 0) || name == journalPath("", 1)
		}) {
			return nil, fmt.Errorf("%s holds a store's files, but its manifest is lost (%w; %w): "+
				"restore the data directory, or empty both it and the journal directory to start as a new store",
				dir, faults[0], faults[1])
		}
	}
	var random [12]byte
	if _, err := io.ReadFull(s.cfg.Rand, random[:]); err != nil {
		return nil, err
	}
	return &manifest{
		format: Format1, identity: hex.EncodeToString(random[:8]), secret: le.Uint32(random[8:]),
		live: roaring64.New(), fenced: roaring64.New(), doubted: roaring64.New(), torn: roaring64.New(),
	}, nil
}

// refuseOthersJournal keeps a store that has yet to make its journal from making it over another's.
func refuseOthersJournal(cfg Config, identity string) error {
	for n := range 2 {
		if f, err := cfg.FS.Open(journalPath(cfg.JournalDir, n)); err == nil {
			l, err := readLabel(f)
			f.Close()
			if err == nil && l.identity != identity {
				return fmt.Errorf("%s belongs to store %s: name this node's own journal directory",
					cfg.JournalDir, l.identity)
			}
		}
	}
	return nil
}

// replay fills the write cache from the journal.
func (s *Store) replay(r *replay) {
	j := &s.journal
	j.position = position{generation: s.m.flushed + 1}
	for _, d := range r.damage {
		s.doubt(d)
	}
	for _, flaw := range r.flaws {
		s.cfg.Log.Warn("The journal has a fault that lost nothing", zap.String("cause", flaw.Cause))
	}
	if r.torn != nil {
		s.noteTornTail(*r.torn)
	}
	if len(r.damage) > 0 {
		s.stats.DamageFound++
	}
	damaged := r.mustFlush()
	for _, g := range r.groups {
		j.records = g.before
		if g.generation > j.generation && !damaged {
			s.freeze()
		}
		for _, rec := range g.intact {
			s.apply(rec)
		}
		s.needsMarker = g.records > 0
	}
	j.records = r.next.records
	if r.next.generation > j.generation && !damaged {
		s.freeze()
	}
	j.position = r.next
	if damaged { // Both generations end here, so that neither is written to, nor found damaged again.
		j.generation, s.needsMarker = s.m.flushed+2, false
		s.freeze()
	}
}

// openJournal makes or mends the files, and syncs what was replayed.
func (s *Store) openJournal(r *replay) (err error) {
	j, fsys := &s.journal, s.cfg.FS
	var salt [4]byte
	if _, err := io.ReadFull(s.cfg.Rand, salt[:]); err != nil {
		return err
	}
	j.secret, j.salt, j.size = s.m.secret, le.Uint32(salt[:]), s.m.journalBytes
	if s.cfg.JournalFileBytes == 0 {
		s.cfg.JournalFileBytes = min(maxJournalFileBytes, s.cfg.WriteCacheBytes)
		for _, dir := range []string{s.segmentDir, s.cfg.JournalDir} {
			if space, err := fsys.Space(dir); err == nil && space.Total > 0 {
				s.cfg.JournalFileBytes = min(s.cfg.JournalFileBytes, space.Total/32)
			}
		}
	}
	for n := range j.files {
		if j.files[n], err = editOrCreate(fsys, journalPath(s.cfg.JournalDir, n)); err != nil {
			return err
		}
	}
	for n, offsets := range r.unreadable {
		for _, offset := range offsets { // Overwriting a bad block makes the device replace it.
			if err := writeSynced(j.files[n], offset, zeroBlock[:]); err != nil {
				return err
			}
		}
	}
	if r.relabel {
		if err := s.labelJournal(j); err != nil {
			return err
		}
	}
	if err := fsys.SyncDir(s.cfg.JournalDir); err != nil {
		return err
	}
	switch {
	case j.size == 0:
		return s.growJournal(s.cfg.JournalFileBytes + journalSlack)
	case len(r.damage) > 0:
		if err := j.extend(j.size); err != nil {
			return err
		}
	}
	if len(r.groups) == 0 {
		return nil
	}
	// Only the last group can be unsynced. If its sync failed, syncing again would do nothing.
	return j.rewrite(r.groups[len(r.groups)-1])
}
