package store

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/weir/weir/broker/internal/vfs"
)

// Report is what Inspect found in a store's files.
type Report struct {
	Identity, ClusterID string
	Segments            int
	SegmentBytes        int64
	// JournalRecords counts the entries and fences that a start would replay.
	JournalRecords int
	// Ledgers are those not deleted that have entries, a fence or a doubt here, by id.
	Ledgers []LedgerReport
	// Damage is what is wrong now, even where a repair has put good copies beside it and the segment
	// has yet to be mended.
	Damage []Damage
	// Doubt is the cause on record while the store is in doubt.
	Doubt string
	// Torn is the bad records of the journal's last group, or else the ledgers that an earlier start
	// found torn and that have yet to be checked. It is nil if there are none.
	Torn *Damage
	// Format is the one that the store writes.
	Format Format
}

// LedgerReport describes the intact entries of a ledger. Entries and Bytes count every copy.
type LedgerReport struct {
	ID              uint64
	Entries, Bytes  int64
	Indexes         Range
	Confirmed       int64
	Fenced, InDoubt bool
}

// Inspect verifies every checksum that matters in the files of a stopped store, and changes nothing.
// An empty journalDir is the default one. The error is for a store that can't be examined at all.
func Inspect(fsys vfs.FS, dir, journalDir string) (*Report, error) {
	cfg := Config{FS: fsys, Dir: dir, JournalDir: journalDir}.withDefaults()
	locks, err := lock(cfg)
	for _, l := range locks {
		defer l.Close()
	}
	if err != nil {
		return nil, fmt.Errorf("can't inspect the store in %s: %w", dir, err)
	}
	m, _, faults, err := readManifest(cfg.FS, dir)
	if err != nil {
		return nil, err
	} else if m == nil {
		return nil, fmt.Errorf("%s has no good manifest (%w; %w)", dir, faults[0], faults[1])
	}
	in := inspection{fs: cfg.FS, m: m, ledgers: map[uint64]*LedgerReport{}}
	in.Identity, in.ClusterID, in.Segments = m.identity, m.cluster, len(m.listed)
	in.Format = m.format
	if m.tornAll || !m.torn.IsEmpty() {
		in.Torn = &Damage{Cause: m.tornCause, Ledgers: m.torn.ToArray(), AnyLedger: m.tornAll}
	}
	if m.anyDoubt() {
		in.Doubt = m.cause
	}
	for _, fault := range faults {
		if fault != nil {
			in.Damage = append(in.Damage, Damage{Cause: fault.Error()})
		}
	}
	for _, l := range m.listed {
		if err := in.segment(segmentDir(dir), l); isDamage(err) {
			in.Damage = append(in.Damage, Damage{Cause: err.Error(), AnyLedger: true})
		} else if err != nil {
			return nil, err
		}
	}
	if m.journalBytes > 0 {
		if err := in.journal(cfg.JournalDir); err != nil {
			return nil, err
		}
	}
	for _, id := range roaring64.Or(m.fenced, m.doubted).ToArray() {
		in.ledger(id)
	}
	for _, id := range slices.Sorted(maps.Keys(in.ledgers)) {
		if l := *in.ledgers[id]; !m.deleted(id) {
			l.Fenced, l.InDoubt = m.fenced.Contains(id), m.inDoubt(id)
			in.Ledgers = append(in.Ledgers, l)
		}
	}
	return &in.Report, nil
}

type inspection struct {
	Report
	fs      vfs.FS
	m       *manifest
	ledgers map[uint64]*LedgerReport
}

func (in *inspection) ledger(id uint64) *LedgerReport {
	if in.ledgers[id] == nil {
		in.ledgers[id] = &LedgerReport{ID: id}
	}
	return in.ledgers[id]
}

func (l *LedgerReport) add(e Stored, confirmed int64) {
	if l.Entries == 0 {
		l.Indexes.From = e.Index
	}
	l.Indexes = Range{min(l.Indexes.From, e.Index), max(l.Indexes.To, e.Index+1)}
	l.Entries, l.Bytes, l.Confirmed = l.Entries+1, l.Bytes+int64(len(e.Entry)), max(l.Confirmed, confirmed)
}

func (in *inspection) segment(dir string, l listing) error {
	seg, err := loadSegment(in.fs, dir, in.m.identity, l.id)
	if err != nil {
		return err
	}
	in.SegmentBytes += seg.size
	var damaged []uint64
	hidden, err := seg.verify(in.fs, in.m.liveAmong(seg.ledgers), func(r row, entries []Stored, lostRecords, _ bool) {
		for _, e := range entries {
			in.ledger(r.ledger).add(e, r.confirmed)
		}
		if lostRecords {
			damaged = append(damaged, r.ledger)
		}
	})
	if err != nil {
		return err
	}
	if ledgers := setOf(slices.Concat(hidden, damaged)).ToArray(); len(ledgers) > 0 {
		in.Damage = append(in.Damage, Damage{Cause: seg.path + " is damaged or cut short", Ledgers: ledgers})
	}
	return nil
}

func (in *inspection) journal(dir string) error {
	r, err := readJournal(in.fs, dir, in.m)
	if err != nil {
		return err
	}
	in.Damage, in.Torn = slices.Concat(in.Damage, r.damage, r.flaws), cmp.Or(r.torn, in.Torn)
	for _, g := range r.groups {
		in.JournalRecords += len(g.intact)
		for _, rec := range g.intact {
			if rec.entry == nil {
				in.m.fenced.Add(rec.ledger)
			} else {
				in.ledger(rec.ledger).add(Stored{Index: rec.index, Entry: rec.entry}, rec.confirmed)
			}
		}
	}
	return nil
}
