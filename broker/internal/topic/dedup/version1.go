package dedup

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/strictjson"
)

// recordV1 is the first release's record. Its Producers may include frames from Through on, which
// that release replays to no effect.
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
// with Recall, then all later ones with ReplayV1, and then calls EndReplayV1.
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

// replayed is what a load from format 1 has learned about a name, in the cases where an id alone
// doesn't prove a duplicate. There a message is a duplicate only if its content matches too.
//
//   - Format 1 has no roles. The replayed ids go to the empty role, and any other matches by content.
//   - Frames below the record's through may date from before deduplication was turned on.
//   - The first release tells a new client to go on from the highest id in any frame's metadata,
//     which may be the first of a batch. So a client that reconnects may use the rest of that
//     batch's ids again. Those ids are in doubt, and match only with the same publish time too.
type replayed struct {
	// frames are batches and chunks, and messages are single messages and members of batches.
	frames, messages marks
	// The ids above doubtAbove, up to last, are in doubt.
	doubtAbove, last int64
}

var nothingReplayed = replayed{doubtAbove: -1, last: -1}

func (r *replayed) items() int { return len(r.frames) + len(r.messages) }

func (r *replayed) doubts(id int64) bool { return r.doubtAbove < id && id <= r.last }

func (r *replayed) doubtsAny(f *Frame) bool {
	return r.doubtAbove < r.last &&
		(r.doubts(f.ID) || slices.ContainsFunc(f.Members, func(m message.Member) bool { return r.doubts(m.SequenceID) }))
}

func (r *replayed) hasFrame(f *Frame) bool {
	same, _ := r.frames.of(f.ID)
	return len(same) > 0 && r.matches(same, f.mark().checksum, f.PublishTime)
}

func (r *replayed) hasMessage(m message.Member, published int64) bool {
	same, _ := r.messages.of(m.SequenceID)
	return len(same) > 0 && r.matches(same, checksum(m.Payload), published)
}

func (r *replayed) matches(sameID marks, checksum uint32, published int64) bool {
	return slices.ContainsFunc(sameID, func(m mark) bool {
		return m.checksum == checksum && (m.id <= r.doubtAbove || m.published == uint32(published))
	})
}

// recognize remembers a frame by its content.
func (t *Table) recognize(n *name, f *Frame) {
	r, published := &n.replayed, uint32(f.PublishTime)
	before := r.items()
	if f.Count > 1 || f.Chunks > 0 {
		whole := f.mark()
		whole.published = published
		r.frames.add(whole)
		t.limitMarks(&r.frames)
	}
	for i := range f.Count {
		m, hasPayload := f.member(i)
		if !hasPayload {
			break
		}
		r.messages.add(mark{id: m.SequenceID, checksum: checksum(m.Payload), published: published})
		t.limitMarks(&r.messages)
	}
	t.items += r.items() - before
	t.limitItems()
}

// Recall takes a frame from below the through of a record of format 1.
func (t *Table) Recall(text string, f *Frame) {
	n := t.names[text]
	if n == nil || f.ID < 0 || f.HighestID > n.highest.ID || f.reach() > n.highest.Reach {
		return // The record doesn't cover it, so deduplication was off.
	}
	t.recognize(n, f)
	for _, m := range f.Members {
		n.replayed.last = max(n.replayed.last, m.SequenceID)
	}
	n.replayed.doubtAbove = n.replayed.last // Nothing is in doubt until the replay ends.
}

// ReplayV1 takes a frame from the through of a record of format 1 on.
func (t *Table) ReplayV1(text string, f *Frame, sequence int64) {
	p := t.Current(text)
	t.Add(p, f, sequence)
	if f.ID >= 0 {
		t.recognize(p.name, f)
	}
}

// EndReplayV1 says that the replay has reached the end of the log.
func (t *Table) EndReplayV1(end int64) {
	t.replayedUntil = end
	for text, n := range t.names {
		n.replayed.doubtAbove = n.highest.ID
		n.replayed.last = max(n.replayed.last, n.highest.ID, t.Current(text).last)
	}
}

// ExpireReplayed frees what a load from format 1 remembers by content, once the log has grown so
// far that no resend of it is to be expected.
func (t *Table) ExpireReplayed(end int64) {
	const afterMessages = 10_000_000
	if end-t.replayedUntil < afterMessages {
		return
	}
	for _, n := range t.names {
		t.items -= n.replayed.items()
		n.replayed.frames, n.replayed.messages = nil, nil
	}
}
