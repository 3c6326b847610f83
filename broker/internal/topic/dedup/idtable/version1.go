package idtable

import (
	"encoding/json"
	"fmt"

	"github.com/weir/weir/broker/internal/strictjson"
)

// recordV1 is the first release's record. Its Producers may already reflect frames from Through on; replaying
// those again changes nothing in that release.
type recordV1 struct {
	Through   int64                 `json:"through"`
	Producers map[string]producerV1 `json:"producers"`
}

type producerV1 struct {
	Stored highestIDs `json:"stored"`
	Seen   int64      `json:"seen"`
}

// EncodeV1 returns a record of format 1. A load will know the ids of the frames from through on.
func (t *Table) EncodeV1(through int64) []byte {
	record := recordV1{Through: through, Producers: map[string]producerV1{}}
	for text, n := range t.names {
		if n.seen >= 0 {
			record.Producers[text] = producerV1{Stored: n.highest, Seen: n.seen}
		}
	}
	data, err := json.Marshal(record)
	if err != nil {
		panic(err) // It has no field that could fail.
	}
	return data
}

// DecodeV1 reads a record of format 1. The caller gives the table the frames just below through
// with RebuildV1, then all later ones with ReplayV1, and then calls EndReplayV1.
func DecodeV1(data []byte, limits Limits) (t *Table, through int64, err error) {
	var record recordV1
	if err := strictjson.Unmarshal(data, &record); err != nil {
		return nil, 0, fmt.Errorf("deduplication state: %w", err)
	}
	t = NewTable(limits)
	for text, p := range record.Producers {
		n := t.Current(text).name
		n.highest, n.seen = p.Stored, max(p.Seen, 0)
	}
	return t, record.Through, nil
}

// RebuildV1 remembers the content of a frame whose sequence is below the Through of a record of format 1.
func (t *Table) RebuildV1(text string, f *Frame) {
	n := t.names[text]
	if n == nil || f.ID < 0 || f.HighestID > n.highest.ID || f.reach() > n.highest.Reach {
		return // The record doesn't cover it, so deduplication was off.
	}
	t.remember(&n.loaded, f, n.seen)
	for _, m := range f.Members {
		n.loadedLast = max(n.loadedLast, m.SequenceID)
	}
}

// ReplayV1 adds a frame whose sequence is at or above the Through of a record of format 1.
func (t *Table) ReplayV1(text string, f *Frame, sequence int64) {
	p := t.Current(text)
	t.Add(p, f, sequence)
	if f.ID >= 0 {
		t.remember(&p.name.loaded, f, sequence)
	}
}

// EndReplayV1 says that the replay has reached the end of the log.
func (t *Table) EndReplayV1() {
	for text, n := range t.names {
		n.loadedLast = max(n.loadedLast, n.highest.ID, t.Current(text).last)
		// The first release tells a new client to go on from the highest id in any frame's metadata,
		// which may be the first of a batch. That client may use the rest of the batch's ids again.
		n.loaded.doubtAbove, n.loaded.doubtUpTo = n.highest.ID, n.loadedLast
	}
}

// LastV1 replaces [Producer.Last] while the cluster can still go back to the first release. That release knows no
// roles, and would drop all ids up to the highest of any role.
func (p *Producer) LastV1() int64 { return max(p.Last(), p.name.highest.ID) }
