package idtable

import (
	"hash/crc32"
	"math"
	"slices"

	"github.com/weir/weir/broker/internal/message"
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func checksum(payload []byte) uint32 { return crc32.Checksum(payload, castagnoli) }

// Frame is what deduplication needs to know of a publish.
type Frame struct {
	// ID and HighestID are from the frame's metadata. For a batch ID is that of one member, and
	// only some clients give a HighestID above it.
	ID, HighestID int64
	Count         int
	// Members are those of a batch that could be opened, and otherwise nil.
	Members []message.Member
	// Payload is the frame's payload as it is stored, and Checksum covers the whole frame.
	Payload  []byte
	Checksum uint32
	// PublishTime is by the producer's clock. A client library keeps it when it resends a frame.
	PublishTime int64
	// Chunks is 0 unless the frame is chunk number Chunk of a message.
	Chunk, Chunks int
}

// MayHold reports whether the frame holds an id, or is a batch whose ids are not known.
func (f *Frame) MayHold(id int64) bool {
	return f.ID == id || !f.numbered() ||
		slices.ContainsFunc(f.Members, func(m message.Member) bool { return m.SequenceID == id })
}

// risesFrom reports whether each id that the frame shows is above the one before it, and above last.
func (f *Frame) risesFrom(last int64) bool {
	if f.Members == nil {
		return f.ID > last
	}
	for i := range f.Members {
		if f.Members[i].SequenceID <= last {
			return false
		}
		last = f.Members[i].SequenceID
	}
	return true
}

// numbered reports whether the ids of all the frame's messages are known. Without Members they are known only if
// the metadata leaves no room for a gap. Nothing has checked the count of such a frame, so it is trusted only up
// to the payload's size. Otherwise a frame of a few bytes could cost a million steps at every load.
func (f *Frame) numbered() bool {
	return f.Members != nil || f.HighestID-f.ID == int64(f.Count-1) && f.Count <= max(len(f.Payload), 1)
}

// member returns a message of a numbered frame. Those of a closed batch have no payload.
func (f *Frame) member(i int) (m message.Member, hasPayload bool) {
	if f.Members != nil {
		return f.Members[i], true
	}
	return message.Member{SequenceID: f.ID + int64(i), Payload: f.Payload}, f.Count == 1 && f.Chunks == 0
}

// mark identifies a batch or a chunk as a whole. A chunk's covers its metadata too, since the
// chunks of two sends of one message must not be mixed.
func (f *Frame) mark() mark {
	if f.Chunks > 0 {
		return mark{id: f.ID, checksum: f.Checksum}
	}
	return mark{id: f.ID, checksum: checksum(f.Payload)}
}

// Verdict says how much of a frame is stored already.
type Verdict int

// The verdicts.
const (
	// New frames are to be stored whole.
	New Verdict = iota
	// Duplicate frames are not to be stored.
	Duplicate
	// Overlap is a batch with Members, of which only those in [Producer.NewMembers] are to be stored.
	Overlap
)

// Producer is what one role has stored under one name.
type Producer struct {
	name *name
	role string
	// last is the highest id that is known to be stored, or -1.
	last int64
	ids  idSet
	// batches are the stored batches whose ids are not known.
	batches marks
	// chunks are the stored chunks of messages whose last chunk is still to come.
	chunks marks
	// contents are the messages that were added while their ids were in doubt.
	contents contents
}

// Last returns the id after which a new client of this producer may go on, or -1.
func (p *Producer) Last() int64 { return max(p.last, p.name.loadedLast) }

// Check says whether a frame is stored already. It changes nothing. A negative id is never a
// duplicate: it comes from a client that counted on from the highest id that there is.
func (p *Producer) Check(f *Frame) Verdict {
	switch {
	case f.ID < 0, f.Chunks == 0 && f.risesFrom(p.Last()):
		return New
	case p.name.loaded.hasFrame(f), p.contents.hasFrame(f), f.Chunks > 0 && p.chunks.has(f.mark()):
		return Duplicate
	case !f.numbered() && p.batches.has(f.mark()):
		return Duplicate
	case !f.numbered():
		return New
	}
	stored := 0
	for i := range f.Count {
		if p.has(f, i) {
			stored++
		}
	}
	switch {
	case stored == f.Count:
		return Duplicate
	case f.Members != nil && (stored > 0 || !f.risesFrom(-1) && len(p.NewMembers(f)) < f.Count):
		return Overlap
	}
	return New
}

// NewMembers returns the indexes of the members of a batch that are not stored. Of those that
// share an id it gives the first, unless the id is in doubt.
func (p *Producer) NewMembers(f *Frame) []int {
	var indexes []int
	seen := make(map[int64]struct{}, len(f.Members))
	for i, m := range f.Members {
		_, repeated := seen[m.SequenceID]
		if (!repeated || p.contents.doubts(m.SequenceID)) && !p.has(f, i) {
			seen[m.SequenceID] = struct{}{}
			indexes = append(indexes, i)
		}
	}
	return indexes
}

// has reports whether message i of a numbered frame is stored.
func (p *Producer) has(f *Frame, i int) bool {
	m, hasPayload := f.member(i)
	if hasPayload && (p.name.loaded.hasMessage(m, f.PublishTime) || p.contents.hasMessage(m, f.PublishTime)) {
		return true
	}
	if p.name.loaded.doubts(m.SequenceID) || p.contents.doubts(m.SequenceID) {
		return false
	}
	batches, _ := p.batches.of(m.SequenceID)
	return len(batches) > 0 || p.ids.has(m.SequenceID)
}

// Add notes that a frame is appended at a sequence.
func (t *Table) Add(p *Producer, f *Frame, sequence int64) {
	n := p.name
	n.seen = sequence
	if f.ID < 0 {
		return
	}
	before := p.items()
	switch {
	case f.Chunks > 0 && f.Chunk < f.Chunks-1:
		if f.Chunk == 0 {
			p.chunks.remove(f.ID) // The message starts over.
		}
		p.chunks.add(f.mark())
	case f.numbered():
		p.chunks.remove(f.ID)
		for i := range f.Count {
			id := f.ID + int64(i)
			if f.Members != nil {
				id = f.Members[i].SequenceID
			}
			if !p.ids.extend(id) {
				p.ids.add(id, t.limits.Depth)
				t.limitRuns(p)
			}
			p.last = max(p.last, id)
		}
		n.highest.raise(f)
	default:
		p.batches.add(f.mark())
		p.last = max(p.last, f.HighestID)
		n.highest.raise(f)
	}
	t.forgot(ForgotBatches, n, t.limitMarks(&p.batches)+t.limitMarks(&p.chunks))
	t.items += p.items() - before
	if p.contents.doubtsAny(f) || n.loaded.doubtsAny(f) {
		t.remember(&p.contents, f, sequence)
	}
	t.limitItems()
}

func (p *Producer) items() int {
	return p.ids.len() + len(p.batches) + len(p.chunks) + p.contents.items()
}

// overflows reports whether a list is so far over its limit that it is worth cutting it back.
func overflows(length, limit int) bool { return length > limit+limit/4 }

func (t *Table) limitMarks(list *marks) (dropped int) {
	if !overflows(len(*list), t.limits.Marks) {
		return 0
	}
	return keepLast(list, t.limits.Marks)
}

// limitRuns drops runs if a producer has too many. If its ids rise, the floor goes past those runs.
func (t *Table) limitRuns(p *Producer) {
	s := &p.ids
	if !overflows(s.len(), t.limits.Runs) {
		return
	}
	if s.unordered {
		t.forgot(ForgotIDs, p.name, s.keepLast(t.limits.Runs))
		return
	}
	s.floor = s.runs[len(s.runs)-t.limits.Runs-1].last + 1
	t.forgot(RaisedFloor, p.name, s.keepLast(t.limits.Runs))
}

// highestIDs are the figures that the first release keeps for a name. That release drops a frame unless it
// exceeds one of them, so they must be no higher than that release would have made them.
type highestIDs struct {
	// ID is the highest id in a frame's metadata.
	ID int64 `json:"id"`
	// Reach is the highest id that the batches would hold if their ids had no gaps.
	Reach int64 `json:"reach"`
	// Frame is the checksum of the last frame that raised either.
	Frame uint32 `json:"frame,omitempty"`
}

func (f *Frame) reach() int64 {
	return max(f.HighestID, f.ID+min(int64(f.Count-1), math.MaxInt64-f.ID))
}

func (h *highestIDs) raise(f *Frame) {
	reach := f.reach()
	if f.HighestID > h.ID || reach > h.Reach {
		*h = highestIDs{ID: max(h.ID, f.HighestID), Reach: max(h.Reach, reach), Frame: f.Checksum}
	}
}
