package topic

import (
	"context"
	"math"
	"time"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/message"
)

// ID names an entry as Pulsar clients do.
type ID struct {
	// Ledger is the topic's incarnation; it says nothing of where the entry is stored.
	Ledger int64
	// Entry is the entry's first sequence, or -1 for none.
	Entry int64
}

// The ids that stand for the ends of any topic. Earliest also means "no entry".
var (
	Earliest = ID{Ledger: -1, Entry: -1}
	Latest   = ID{Ledger: math.MaxInt64, Entry: math.MaxInt64}
)

// Position is a place in a topic, to start from or seek to.
type Position struct {
	// ID stands for the first entry whose id is at or above it. It counts if Time is zero.
	ID ID
	// Unacked, if not nil, marks the messages of that very entry that are to be delivered.
	Unacked []uint64
	// Time stands for the first entry that was published at or after it.
	Time time.Time
}

// A seek by time looks this far back, and this many entries on, for the producer's clock to agree.
const (
	maxClockLead        = time.Hour
	maxClockSkewEntries = 10_000
)

// ID returns the id of the entry that starts at a sequence.
func (t *Topic) ID(first int64) ID { return ID{Ledger: int64(t.incarnation), Entry: first} }

// resolve turns a position into the sequence of the next message to deliver.
func (t *Topic) resolve(ctx context.Context, p Position) (int64, error) {
	if !p.Time.IsZero() {
		return t.sequenceAt(ctx, p.Time)
	}
	first, end := t.Bounds()
	switch ledger := int64(t.incarnation); {
	case p.ID.Ledger < ledger, p.ID.Ledger == ledger && p.ID.Entry < first:
		return first, nil
	case p.ID.Ledger > ledger, p.ID.Entry >= end:
		return end, nil
	}
	e, err := t.entryHolding(ctx, p.ID.Entry)
	switch {
	case err != nil:
		return 0, err
	case e == nil:
		return p.ID.Entry, nil
	case e.First() < p.ID.Entry:
		return e.End(), nil
	}
	sequence := e.First()
	for p.Unacked != nil && sequence < e.End() && !maskHas(p.Unacked, sequence-e.First()) {
		sequence++
	}
	return sequence, nil
}

// sequenceAt finds the first entry published at or after a time. The log's index goes by the
// broker's clock, which is never quite that of the producer, and clients seek to
// times that they read from messages; so the producer's stamp decides among the neighbours.
func (t *Topic) sequenceAt(ctx context.Context, at time.Time) (int64, error) {
	found, err := t.findTimeWithLead(ctx, at)
	if err != nil {
		return 0, err
	}
	first, end := t.Bounds()
	found = max(found, first)
	sequence := found
	for seen := 0; seen < maxClockSkewEntries; {
		if sequence >= end {
			return end, nil
		}
		entries, err := t.log.Read(ctx, sequence, maxClockSkewEntries-seen, t.service.maxReadBytes)
		if err != nil || len(entries) == 0 {
			return sequence, err
		}
		for _, e := range entries {
			if info, err := message.Peek(e.Body()); err != nil || info.PublishTime >= at.UnixMilli() {
				return max(e.First(), first), nil
			}
			sequence = e.End()
		}
		seen += len(entries)
	}
	return found, nil
}

// findTimeWithLead goes back from a time, in steps that double, for as long as a producer whose
// clock is ahead has stamped the entry before with that time or a later one.
func (t *Topic) findTimeWithLead(ctx context.Context, at time.Time) (int64, error) {
	for lead := time.Duration(0); ; lead = min(2*lead+time.Millisecond, maxClockLead) {
		found, err := t.log.FindTime(ctx, at.Add(-lead))
		if err != nil || lead == maxClockLead {
			return found, err
		}
		e, err := t.entryHolding(ctx, found-1)
		if e == nil {
			return found, err
		}
		if info, _ := message.Peek(e.Body()); info.PublishTime < at.UnixMilli() {
			return found, nil
		}
	}
}

// entryHolding returns the entry that holds a sequence, or nil if none that is kept does.
func (t *Topic) entryHolding(ctx context.Context, sequence int64) (entry.Entry, error) {
	if first, end := t.log.Bounds(); sequence < first || sequence >= end {
		return nil, nil
	}
	entries, err := t.log.Read(ctx, sequence, 1, 0)
	if err != nil || len(entries) == 0 || entries[0].First() > sequence {
		return nil, err
	}
	return entries[0], nil
}

// IDBefore returns the id of the last entry that lies wholly below a sequence.
func (t *Topic) IDBefore(ctx context.Context, sequence int64) (ID, error) {
	e, err := t.entryHolding(ctx, sequence-1)
	if e != nil && e.End() > sequence {
		e, err = t.entryHolding(ctx, e.First()-1)
	}
	if e == nil {
		return t.ID(-1), err
	}
	return t.ID(e.First()), nil
}

// LastEntry returns the newest entry, or nil if the topic is empty or wholly trimmed.
func (t *Topic) LastEntry(ctx context.Context) (entry.Entry, error) {
	if first, end := t.Bounds(); first >= end {
		return nil, nil
	}
	return t.log.Last(ctx)
}

// Entry returns the entry with that id.
func (t *Topic) Entry(ctx context.Context, id ID) (entry.Entry, error) {
	if id.Ledger == int64(t.incarnation) {
		e, err := t.entryHolding(ctx, id.Entry)
		if first, _ := t.Bounds(); err != nil || e != nil && e.First() == id.Entry && e.End() > first {
			return e, err
		}
	}
	return nil, errorf(NotFound, "topic %s has no entry %d:%d", t.name, id.Ledger, id.Entry)
}

// Read returns entries from the one that holds a sequence, or from the first that is kept,
// without moving any cursor. It returns at least one unless the sequence is at the end.
func (t *Topic) Read(ctx context.Context, from int64, maxEntries int) ([]entry.Entry, error) {
	first, _ := t.Bounds()
	return t.log.Read(ctx, max(from, first), maxEntries, t.service.maxReadBytes)
}

// maskHas reads an acknowledgement mask: bit i%64 of word i/64 stands for message i of an entry.
func maskHas(mask []uint64, i int64) bool {
	return i/64 < int64(len(mask)) && mask[i/64]&(1<<(i%64)) != 0
}
