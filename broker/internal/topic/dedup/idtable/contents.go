package idtable

import (
	"math"
	"slices"

	"github.com/weir/weir/broker/internal/message"
)

// maxUsesOfID bounds the messages that are remembered under one id, since a check reads them all.
const maxUsesOfID = 16

// contents remembers messages by their checksums, for the cases in which an id alone doesn't prove that a message
// is a duplicate:
//
//   - Format 1 has no roles. Replayed ids are given to the empty role, so other roles can match only by content.
//   - A frame that precedes a record of format 1 may date from before deduplication was on.
//   - A client may have been led to use some ids twice. Those ids are in doubt. They match only by
//     content, and only with the same publish time, as a client library's own resend has.
type contents struct {
	// frames are batches and chunks, and messages are single messages and members of batches.
	frames, messages marks
	// The ids in doubt are those above doubtAbove, up to doubtUpTo.
	doubtAbove, doubtUpTo int64
	// seen is the sequence of the latest frame that has a mark, or the end of a later gap.
	seen int64
}

func (c *contents) items() int { return len(c.frames) + len(c.messages) }

func (c *contents) doubts(id int64) bool { return c.doubtAbove < id && id <= c.doubtUpTo }

func (c *contents) doubtsAny(f *Frame) bool {
	inDoubt := func(m message.Member) bool { return c.doubts(m.SequenceID) }
	return c.doubtAbove < c.doubtUpTo && (c.doubts(f.ID) || slices.ContainsFunc(f.Members, inDoubt))
}

func (c *contents) hasFrame(f *Frame) bool {
	same, _ := c.frames.of(f.ID)
	return len(same) > 0 && c.matches(same, f.mark().checksum, f.PublishTime)
}

func (c *contents) hasMessage(m message.Member, published int64) bool {
	same, _ := c.messages.of(m.SequenceID)
	return len(same) > 0 && c.matches(same, checksum(m.Payload), published)
}

func (c *contents) matches(sameID marks, checksum uint32, published int64) bool {
	return slices.ContainsFunc(sameID, func(m mark) bool {
		return m.checksum == checksum && (!c.doubts(m.id) || m.published == uint32(published))
	})
}

// remember adds the checksums of a frame and of its messages to c.
func (t *Table) remember(c *contents, f *Frame, sequence int64) {
	before, published := c.items(), uint32(f.PublishTime)
	c.seen = sequence
	if f.Count > 1 || f.Chunks > 0 {
		whole := f.mark()
		whole.published = published
		c.frames.add(whole)
		t.limitMarks(&c.frames)
	}
	for i := max(f.Count-t.limits.Marks, 0); i < f.Count; i++ { // The list has room for no more.
		m, hasPayload := f.member(i)
		if !hasPayload {
			break
		}
		if len(c.messages) >= t.limits.Marks && m.SequenceID < c.messages[0].id {
			continue // This mark would be dropped first, and inserting it would move the whole list.
		}
		if same, _ := c.messages.of(m.SequenceID); len(same) >= maxUsesOfID {
			continue
		}
		c.messages.add(mark{id: m.SequenceID, checksum: checksum(m.Payload), published: published})
		t.limitMarks(&c.messages)
	}
	t.items += c.items() - before
	t.limitItems()
}

// DoubtIDsAbove notes that a client may use each of the ids just above this one for two messages. Those ids stay
// in doubt until a new client attaches.
func (p *Producer) DoubtIDsAbove(id int64) {
	const window = 100_000 // far more than a client has waiting for receipts
	c := &p.contents
	if c.doubtAbove >= c.doubtUpTo || id < c.doubtAbove {
		c.doubtAbove = id
	}
	c.doubtUpTo = max(c.doubtUpTo, id+min(window, math.MaxInt64-max(id, 0)))
}

// ExpireContents frees the checksums of messages that lie so far behind the end of the log that
// no resend of them is to be expected. The count starts again after a gap, whose sequences are no messages.
func (t *Table) ExpireContents(end int64) {
	const afterMessages = 10_000_000
	expire := func(c *contents) {
		if n := len(t.gaps); n > 0 && c.items() > 0 {
			c.seen = max(c.seen, t.gaps[n-1].last)
		}
		if end-c.seen >= afterMessages {
			t.items -= c.items()
			c.frames, c.messages = nil, nil
		}
	}
	for _, n := range t.names {
		expire(&n.loaded)
		for _, p := range n.roles {
			expire(&p.contents)
		}
	}
}

func (c *contents) endDoubt() { c.doubtAbove, c.doubtUpTo = 0, 0 }

func (c *contents) keepLast(n int) (dropped int) {
	return keepLast(&c.frames, n) + keepLast(&c.messages, n)
}
