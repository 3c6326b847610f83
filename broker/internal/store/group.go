package store

import (
	"encoding/binary"
	"fmt"
	"slices"
)

// A group is the records of one write and one sync of the journal. Its layout is:
//
//	format 1: head, records, zeros
//	format 2: head, contents, records, zeros, contents, head
//
// The contents give each record's ledger and length. With either copy of the head and of the contents,
// a reader finds every intact record and knows whose the others were.
const (
	// headSize1 is a checksum (4 bytes) and the fields of groupHead up to length.
	headSize1 = 40
	// headSize2 adds the length and the checksum of the contents.
	headSize2 = 48
	// maxContentsLine is the most that a record takes in one copy of the contents.
	maxContentsLine = binary.MaxVarintLen64 + binary.MaxVarintLen32
)

// groupHead describes a group. A group is written only once all before it is synced, so a good head
// proves that every earlier offset and generation was written in full.
type groupHead struct {
	// format shows in how the head's checksum is salted.
	format Format
	// salt is the group's own, so no record left by an earlier write can pass for one of it.
	salt       uint32
	generation uint64
	offset     int64
	// before counts the records of all earlier groups, so a reader can tell whether it missed any.
	before          uint64
	records, length uint32

	contentsLength, contentsChecksum uint32
}

func headSize(format Format) int64 {
	if format == Format1 {
		return headSize1
	}
	return headSize2
}

func headSalt(format Format, secret uint32) uint32 {
	if format == Format1 {
		return secret
	}
	return ^secret
}

// maxGroupOverhead is the most that a group takes beside the journalCharge of its records, padding aside.
func maxGroupOverhead(format Format) int64 {
	if format == Format1 {
		return headSize1
	}
	return 2 * headSize2
}

// journalCharge is the most that a record adds to a group.
func journalCharge(format Format, r record) int64 {
	if format == Format1 {
		return r.size()
	}
	return r.size() + 2*maxContentsLine
}

// front is the size of what comes before the records, and back of what follows the zeros.
func (h groupHead) front() int64 { return headSize(h.format) + int64(h.contentsLength) }

func (h groupHead) back() int64 {
	if h.format == Format1 {
		return 0
	}
	return h.front()
}

func (h groupHead) end() int64 {
	return (h.offset + h.front() + int64(h.length) + h.back() + blockSize - 1) / blockSize * blockSize
}

func (h groupHead) append(b []byte, secret uint32) []byte {
	start := len(b)
	b = le.AppendUint32(le.AppendUint32(b, 0), h.salt)
	b = le.AppendUint64(le.AppendUint64(le.AppendUint64(b, h.generation), uint64(h.offset)), h.before)
	b = le.AppendUint32(le.AppendUint32(b, h.records), h.length)
	if h.format != Format1 {
		b = le.AppendUint32(le.AppendUint32(b, h.contentsLength), h.contentsChecksum)
	}
	le.PutUint32(b[start:], checksum(headSalt(h.format, secret), b[start+4:]))
	return b
}

// parseGroupHead returns the head that starts b, in whichever format it is.
func parseGroupHead(b []byte, secret uint32) (groupHead, bool) {
	for _, format := range [...]Format{Format2, Format1} {
		size := headSize(format)
		if int64(len(b)) < size || le.Uint32(b) != checksum(headSalt(format, secret), b[4:size]) {
			continue
		}
		h := groupHead{
			format: format, salt: le.Uint32(b[4:]), generation: le.Uint64(b[8:]), offset: int64(le.Uint64(b[16:])),
			before: le.Uint64(b[24:]), records: le.Uint32(b[32:]), length: le.Uint32(b[36:]),
		}
		if format != Format1 {
			h.contentsLength, h.contentsChecksum = le.Uint32(b[40:]), le.Uint32(b[44:])
		}
		return h, true
	}
	return groupHead{}, false
}

// correctGroupHead returns the head in format 1 that differs from the start of b by one bit. That
// format has no second copy, so such a fault would otherwise hide a last group altogether.
func correctGroupHead(b []byte, secret uint32) (groupHead, bool) {
	b = slices.Clone(b[:min(len(b), headSize1)])
	for bit := range 8 * len(b) {
		b[bit/8] ^= 1 << (bit % 8)
		if h, ok := parseGroupHead(b, secret); ok {
			return h, true
		}
		b[bit/8] ^= 1 << (bit % 8)
	}
	return groupHead{}, false
}

func appendContents(b []byte, records []record) []byte {
	for _, r := range records {
		b = binary.AppendUvarint(binary.AppendUvarint(b, r.ledger), uint64(len(r.entry)))
	}
	return b
}

// group is a group as it was read back.
type group struct {
	groupHead
	path string
	// contents is nil in format 1, and if both copies are bad.
	contents []byte
	// body is the records up to the end of the last intact one.
	body   []byte
	intact []record
	// bad has the ledgers of the other records. It is nil if all are intact.
	bad *Damage
	// flawed is set if a copy of the head or of the contents is bad.
	flawed bool
}

// parseGroup takes a group apart. The data runs from its offset to its end, or to the end of the file.
func parseGroup(h groupHead, path string, data []byte, secret uint32) group {
	g := group{groupHead: h, path: path}
	part := func(from, length int64) []byte {
		return data[min(from, int64(len(data))):min(from+length, int64(len(data)))]
	}
	size, head, contentsLength := h.end()-h.offset, h.append(nil, secret), int64(h.contentsLength)
	g.flawed = !slices.Equal(part(0, headSize(h.format)), head)
	if h.format != Format1 {
		g.flawed = g.flawed || !slices.Equal(part(size-headSize2, headSize2), head)
		for _, contents := range [...][]byte{part(headSize2, contentsLength), part(size-h.back(), contentsLength)} {
			if checksum(h.salt, contents) == h.contentsChecksum {
				g.contents = contents
			} else {
				g.flawed = true
			}
		}
	}

	lines, at := decoder{rest: g.contents}, int64(0)
	for range h.records {
		r, ok := parseRecord(part(h.front()+at, max(int64(h.length)-at, 0)), h.salt)
		ledger, entryLength := lines.uint(), lines.size()
		switch {
		case ok && (r.entry == nil || r.entry.Verify() == nil):
			at += r.size()
			g.intact, g.body = append(g.intact, r), part(h.front(), at)
		case ok:
			at += r.size()
			g.addDamage(r.ledger)
		case !lines.bad:
			at += envelopeSize + entryLength
			g.addDamage(ledger)
		default: // Nothing tells whose this record was, or where the next one starts.
			g.addDamage()
			g.bad.AnyLedger = true
			return g
		}
	}
	return g
}

func (g *group) addDamage(ledgers ...uint64) {
	if g.bad == nil {
		g.bad = &Damage{Cause: fmt.Sprintf("%s is damaged in the group at offset %d", g.path, g.offset)}
	}
	g.bad.Ledgers = append(g.bad.Ledgers, ledgers...)
}
