package statelog

import (
	"context"
	"errors"
	"fmt"

	"github.com/weir/weir/broker/internal/entry"
)

// Restore gives the log its storage, and replays that into the sections. It is called once, without the lock,
// before anything is changed. A log that is never restored stores nothing.
//
// Where entries are lost, the sections are told so. A gap without entries is different. It marks where the log
// ended after a restore from a backup, or where its end was unknown. What comes before such a gap is a state that
// really existed, and what follows was written on top of that state, so the replay just passes it.
func (l *Log) Restore(ctx context.Context, storage Storage) error {
	l.storage = storage
	r := replay{sections: l.sections}
	defer func() { l.layout = r.layout }()
	from, end := storage.Bounds()
	gaps := storage.Gaps()
	l.held = len(gaps) > 0
	if l.held {
		found, err := r.readFromSnapshot(ctx, storage, gaps[len(gaps)-1].ToSequence)
		if found || err != nil {
			return err
		}
	}
	for _, gap := range gaps {
		if gap.FromIndex == gap.ToIndex {
			continue
		}
		if err := r.read(ctx, storage, from, gap.FromSequence); err != nil {
			return err
		}
		for _, s := range l.sections {
			s.Lost()
		}
		from = max(from, gap.ToSequence)
	}
	return r.read(ctx, storage, from, end)
}

// replay puts commits together from their pieces, and applies them.
type replay struct {
	sections []Section
	layout   layout
	// pieces are those of the commit that began at start. Its next piece must have the sequence next.
	pieces      [][]byte
	start, next int64
}

// readFromSnapshot replays only the end of a log, if that has a snapshot at or after a sequence.
// A held log is never trimmed, and all of it would in time be too much for a load.
func (r *replay) readFromSnapshot(ctx context.Context, storage Storage, after int64) (found bool, err error) {
	ledgers := storage.Ledgers()
	_, end := storage.Bounds()
	for count := maxDeltaLedgers + 1; count < len(ledgers); count *= 2 {
		from := max(after, ledgers[len(ledgers)-count].FirstSequence)
		if err := r.read(ctx, storage, from, end); err != nil || r.layout.snapshotEnd > 0 {
			return true, err
		}
		*r = replay{sections: r.sections}
		r.resetSections()
		if from == after {
			break
		}
	}
	return false, nil
}

// read replays the sequences [from, to).
func (r *replay) read(ctx context.Context, storage Storage, from, to int64) error {
	const entriesPerRead = 4096
	for from < to {
		entries, err := storage.Read(ctx, from, entriesPerRead, 4*pieceBytes)
		if err != nil || len(entries) == 0 {
			return err
		}
		for _, e := range entries {
			if e.First() >= to {
				return nil
			}
			if err := r.addPiece(e); err != nil {
				return fmt.Errorf("entry %d: %w", e.First(), err)
			}
			from = e.End()
		}
	}
	return nil
}

func (r *replay) addPiece(e entry.Entry) error {
	body := e.Body()
	if len(body) < headerSize {
		return errors.New("it has no header")
	}
	if body[0] != format {
		return fmt.Errorf("its format is %d, and this version of Weir reads format %d", body[0], format)
	}
	flags := body[1]
	if unknown := flags &^ (firstPiece | lastPiece | snapshotPiece); unknown != 0 {
		return fmt.Errorf("its flags %#x are from a newer version of Weir", unknown)
	}
	if flags&firstPiece != 0 {
		r.pieces, r.start = nil, e.First() // This drops a commit that a crash cut short.
	} else if len(r.pieces) == 0 || e.First() != r.next {
		return nil // The commit's start was trimmed or lost.
	}
	r.pieces, r.next = append(r.pieces, body[headerSize:]), e.End()
	if flags&lastPiece == 0 {
		return nil
	}
	pieces := r.pieces
	r.pieces = nil
	r.layout.add(r.start, e.End(), totalSize(pieces), flags&snapshotPiece != 0)
	if flags&snapshotPiece != 0 {
		r.resetSections()
	}
	return r.applyCommit(pieces...)
}

func (r *replay) resetSections() {
	for _, s := range r.sections {
		s.Reset()
	}
}

// applyCommit lets go of each piece as it goes, so that a large snapshot and its state aren't both in memory.
func (r *replay) applyCommit(pieces ...[]byte) (err error) {
	var rest []byte
	for i := range pieces {
		rest, pieces[i] = append(rest, pieces[i]...), nil
		if rest, err = r.applyRecords(rest); err != nil {
			return err
		}
	}
	if len(rest) > 0 {
		return errors.New("a record is cut short")
	}
	return nil
}

// applyRecords applies the whole records that b starts with, and returns what follows them.
func (r *replay) applyRecords(b []byte) ([]byte, error) {
	for len(b) > 0 {
		name, rest, nameOK := cutField(b[1:])
		data, rest, dataOK := cutField(rest)
		if !nameOK || !dataOK {
			break
		}
		if err := r.applyRecord(Kind(b[0]), string(name), data); err != nil {
			return nil, fmt.Errorf("record %q: %w", b[0], err)
		}
		b = rest
	}
	return b, nil
}

func (r *replay) applyRecord(kind Kind, name string, data []byte) error {
	for _, s := range r.sections {
		if err := s.Apply(kind, name, data); !errors.Is(err, ErrUnknownKind) {
			return err
		}
	}
	return ErrUnknownKind
}
