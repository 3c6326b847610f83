package topic

import (
	"context"
	"slices"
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
	FindTime(ctx context.Context, at time.Time) (int64, error)
	Trim(ctx context.Context, below int64) error
	Close(ctx context.Context) error
	Abandon()
}

// A View is the only way to read a topic's messages. It shows only what is confirmed, and moves no cursor. The
// methods that take a context may wait, and so need the topic's lock to be free. The others may be called anywhere.
type View struct {
	topic *Topic
	// stored includes the removed messages that are still on disk.
	stored bool
}

// View returns the messages that clients may read: those below the readable end that are not removed.
func (t *Topic) View() View { return View{topic: t} }

// Stored returns all the messages that the log still has, for rebuilding state and for naming positions.
func (t *Topic) Stored() View { return View{topic: t, stored: true} }

// Bounds returns the first sequence, and the one after the last.
func (v View) Bounds() (first, end int64) {
	first, end = v.topic.log.Bounds()
	if !v.stored {
		first = max(first, v.topic.removed.Start())
		end = max(first, min(end, v.topic.readableEnd.Load())) // It is read last, since it is set before an append.
	}
	return first, end
}

// Kept is Bounds with the confirmed messages that lie beyond the readable end.
func (v View) Kept() (first, end int64) {
	first, end = v.topic.log.Bounds()
	return max(first, v.topic.removed.Start()), end
}

// SetReadableEnd hides the messages from a sequence on, which must not have been readable yet. MaxInt64 hides none.
func (l *Locked) SetReadableEnd(end int64) {
	if l.topic.readableEnd.Swap(end) < end {
		l.confirmed()
	}
}

// Count returns how many messages of [from, to) are not removed.
func (v View) Count(from, to int64) int64 { return v.topic.removed.Count(from, to) }

// Gaps returns the sequences that hold no message, since a loss or a recovery skipped them.
func (v View) Gaps() []metadata.Gap { return v.topic.gaps }

// Ledgers returns the ledgers that hold the messages. The open one shows what it has confirmed.
func (v View) Ledgers() ledger.List { return v.topic.log.Ledgers() }

// Read returns entries from the one that holds a sequence, or from the next that there is. It returns at least one
// unless there is none. It leaves out entries that are wholly removed, but an entry may be partly so.
func (v View) Read(ctx context.Context, from int64, maxEntries int) ([]entry.Entry, error) {
	t := v.topic
	if v.stored {
		return t.log.Read(ctx, from, maxEntries, t.env.MaxReadBytes())
	}
	_, end := v.Bounds() // This comes first: whatever raises the readable end has made its removals by then.
	for {
		entries, err := t.log.Read(ctx, t.removed.Next(from), maxEntries, t.env.MaxReadBytes())
		for len(entries) > 0 && entries[len(entries)-1].First() >= end {
			entries = entries[:len(entries)-1]
		}
		if len(entries) == 0 || !t.removed.HasHoles() {
			return entries, err
		}
		from = entries[len(entries)-1].End()
		entries = slices.DeleteFunc(entries, func(e entry.Entry) bool { return t.removed.Next(e.First()) >= e.End() })
		if len(entries) > 0 {
			return entries, nil
		}
	}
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

// Last returns the last message that can be delivered: its entry, or nil if there is none, and its sequence.
func (v View) Last(ctx context.Context) (e entry.Entry, sequence int64, err error) {
	_, end := v.Bounds()
	sequence, found := v.topic.removed.Last(end)
	if found {
		if e, err = v.topic.Stored().Holding(ctx, sequence); e == nil && err == nil && v.topic.removed.Has(sequence) {
			return v.Last(ctx) // It went during the read, and others may be left.
		}
	}
	return e, sequence, err
}

// FindTime returns the first sequence that the broker stored at or after a time, or else the end.
func (v View) FindTime(ctx context.Context, at time.Time) (int64, error) {
	found, err := v.topic.log.FindTime(ctx, at)
	first, _ := v.Bounds()
	return max(found, first), err
}
