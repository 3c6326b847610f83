package topic

import (
	"context"
	"time"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/metadata"
)

// ScanEntries is how many entries a scan of the log reads at a time.
const ScanEntries = 4096

// messageLog is where a topic keeps its entries: a ledger.Log, or memory if the topic is non-persistent.
type messageLog interface {
	Append(e entry.Entry, done func(error))
	Writable() error
	Bounds() (first, end int64)
	Ledgers() []metadata.Ledger
	Read(ctx context.Context, from int64, maxEntries, maxBytes int) ([]entry.Entry, error)
	Last(ctx context.Context) (entry.Entry, error)
	FindTime(ctx context.Context, at time.Time) (int64, error)
	Trim(ctx context.Context, below int64) error
	Close(ctx context.Context) error
	Abandon()
}

// A View is the only way to read a topic's messages. It shows only what is confirmed, and moves no cursor. The
// methods that take a context may wait, and so need the topic's lock to be free. The others may be called anywhere.
type View struct {
	topic *Topic
	// stored includes the messages below the topic's start that have yet to be trimmed.
	stored bool
}

// View returns the messages that clients may read.
func (t *Topic) View() View { return View{topic: t} }

// Stored returns all the messages that the log still has, for rebuilding state and for naming positions.
func (t *Topic) Stored() View { return View{topic: t, stored: true} }

// Bounds returns the first sequence, and the one after the last.
func (v View) Bounds() (first, end int64) {
	first, end = v.topic.log.Bounds()
	if !v.stored {
		first = max(first, v.topic.start.Load())
	}
	return first, end
}

// Count returns how many of the sequences [from, to) are not in a gap.
func (v View) Count(from, to int64) int64 { return v.topic.gaps.Count(from, to) }

// Gaps returns the sequences that hold no message, since a loss or a recovery skipped them.
func (v View) Gaps() []metadata.Gap { return v.topic.gaps.Runs }

// Ledgers returns the ledgers that hold the messages. The open one shows what it has confirmed.
func (v View) Ledgers() ledger.List { return v.topic.log.Ledgers() }

// Read returns entries from the one that holds a sequence, or from the next that there is. It returns at least one
// unless the sequence is at the end.
func (v View) Read(ctx context.Context, from int64, maxEntries int) ([]entry.Entry, error) {
	first, _ := v.Bounds()
	return v.topic.log.Read(ctx, max(from, first), maxEntries, v.topic.env.MaxReadBytes())
}

// Scan visits the entries that hold the sequences [from, to).
func (v View) Scan(ctx context.Context, from, to int64, visit func(entry.Entry)) error {
	for from < to {
		entries, err := v.Read(ctx, from, ScanEntries)
		if err != nil || len(entries) == 0 {
			return err
		}
		for _, e := range entries {
			if e.First() >= to || ctx.Err() != nil {
				return ctx.Err()
			}
			visit(e)
			from = e.End()
		}
	}
	return nil
}

// Holding returns the entry that holds a sequence, or nil if there is none.
func (v View) Holding(ctx context.Context, sequence int64) (entry.Entry, error) {
	if first, end := v.Bounds(); sequence < first || sequence >= end {
		return nil, nil
	}
	entries, err := v.Read(ctx, sequence, 1)
	if err != nil || len(entries) == 0 || entries[0].First() > sequence {
		return nil, err
	}
	return entries[0], nil
}

// Last returns the newest entry, or nil if there is none.
func (v View) Last(ctx context.Context) (entry.Entry, error) {
	if first, end := v.Bounds(); first >= end {
		return nil, nil
	}
	return v.topic.log.Last(ctx)
}

// FindTime returns the first sequence that the broker stored at or after a time, or else the end.
func (v View) FindTime(ctx context.Context, at time.Time) (int64, error) {
	found, err := v.topic.log.FindTime(ctx, at)
	first, _ := v.Bounds()
	return max(found, first), err
}

// MessageTime remembers when one message was stored, so that [View.FirstYounger] needs a read only when the sequence
// that it starts from has changed.
type MessageTime struct {
	sequence int64
	time     time.Time
}

// FirstYounger returns the first sequence, from the one given, that has not reached an age. The topic's lock guards
// oldest.
//
// The result is safe to use even with an error: it then passes only ledgers that are wholly too
// old, so that an unreadable entry delays expiry by no more than its ledger.
func (v View) FirstYounger(ctx context.Context, from int64, age time.Duration, oldest *MessageTime) (int64, error) {
	if _, end := v.Bounds(); from >= end {
		return from, nil
	}
	clock := v.topic.env.Clock
	cutoff := clock.Cutoff(age)
	l := v.topic.Lock()
	known := *oldest
	l.Unlock()
	if known.sequence != from || known.time.IsZero() {
		known = MessageTime{sequence: from}
		// If this read fails, the search below may do without the entry.
		if entries, _ := v.Read(ctx, from, 1); len(entries) > 0 {
			known.time = entries[0].Time()
		}
		l = v.topic.Lock()
		*oldest = known
		l.Unlock()
	}
	if !known.time.Before(cutoff) && !ledger.FromFuture(known.time, clock.Now()) {
		return from, nil
	}
	found, err := v.topic.Stored().FindTime(ctx, cutoff)
	if err != nil {
		found = from
		for _, l := range v.Ledgers() {
			if !time.Unix(0, l.LastTime).Before(cutoff) {
				break
			}
			found = l.EndSequence
		}
	}
	return max(from, found), err
}
