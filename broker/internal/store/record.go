package store

import "github.com/weir/weir/broker/internal/entry"

// envelopeSize is what stands before each entry in the journal and in segments: checksum (4 bytes),
// entry length (4), ledger (8), index (8) and confirmed count (8). The checksum covers the envelope and
// the entry's own checksum, so a write never reads the payload, and damage to a payload still tells whose it was.
const envelopeSize = 32

// record is an entry at its place or, with no entry, a fence.
type record struct {
	ledger           uint64
	index, confirmed int64
	entry            entry.Entry
}

func (r record) size() int64 { return envelopeSize + int64(len(r.entry)) }

func (r record) appendEnvelope(b []byte, salt uint32) []byte {
	start := len(b)
	b = le.AppendUint32(le.AppendUint32(b, 0), uint32(len(r.entry)))
	b = le.AppendUint64(le.AppendUint64(le.AppendUint64(b, r.ledger), uint64(r.index)), uint64(r.confirmed))
	le.PutUint32(b[start:], envelopeChecksum(salt, b[start:], r.entry))
	return b
}

func envelopeChecksum(salt uint32, envelope, e []byte) uint32 {
	return checksum(checksum(salt, envelope[4:envelopeSize]), e[:min(4, len(e))])
}

// parseRecord returns the record that starts b, if its envelope is good. Its entry is yet to be verified.
func parseRecord(b []byte, salt uint32) (r record, ok bool) {
	if len(b) < envelopeSize {
		return r, false
	}
	end := envelopeSize + int64(le.Uint32(b[4:]))
	if end > int64(len(b)) || le.Uint32(b) != envelopeChecksum(salt, b, b[envelopeSize:end]) {
		return r, false
	}
	r = record{ledger: le.Uint64(b[8:]), index: int64(le.Uint64(b[16:])), confirmed: int64(le.Uint64(b[24:]))}
	if end > envelopeSize {
		r.entry = b[envelopeSize:end:end]
	}
	return r, true
}
