package store

import (
	"errors"
	"fmt"
)

// A request is its fields as varints, then its entry. A response is its fields, the index and length
// of each entry, then the entries. Neither copies an entry. From format 2 on, a request starts with a
// zero, which is no operation, and its format.

var errMalformed = errors.New("malformed store message")

func encodeRequest(r Request) [][]byte {
	e := make(encoder, 0, 48+len(r.Store))
	if r.Format > Format1 {
		e.uint(0)
		e.uint(uint64(r.Format))
	}
	e.uint(uint64(r.Op))
	e.string(r.Store)
	e.uint(r.Ledger)
	e.int(r.Index)
	e.int(r.Confirmed)
	e.bool(r.Repair)
	e.bool(r.Reserve)
	e.bool(r.Fence)
	e.uint(uint64(r.By))
	e.int(r.Key)
	e.int(r.Limit)
	e.int(int64(r.MaxEntries))
	e.int(int64(r.MaxBytes))
	return [][]byte{e, r.Entry}
}

func decodeRequest(b []byte) (Request, error) {
	d := decoder{rest: b}
	op, format := d.uint(), uint64(0)
	if op == 0 {
		format, op = d.uint(), d.uint()
		if format < uint64(Format2) || format > uint64(LatestFormat) {
			return Request{}, fmt.Errorf("%w: unknown format %d", errMalformed, format)
		}
	}
	if op < uint64(OpAdd) || op > uint64(OpList) {
		return Request{}, fmt.Errorf("%w: unknown operation %d", errMalformed, op)
	}
	r := Request{
		Op: Op(op), Format: Format(format), Store: d.string(), Ledger: d.uint(), Index: d.int(), Confirmed: d.int(),
		Repair: d.bool(), Reserve: d.bool(), Fence: d.bool(),
		By: By(min(d.uint(), 255)), Key: d.int(), Limit: d.int(), MaxEntries: int(d.int()), MaxBytes: int(d.int()),
	}
	if r.Op == OpAdd {
		r.Entry, d.rest = d.rest, nil
	}
	if err := d.end(); err != nil {
		return Request{}, fmt.Errorf("%w: %w", errMalformed, err)
	}
	if r.Op == OpAdd {
		if err := r.Entry.Verify(); err != nil {
			return Request{}, fmt.Errorf("damaged on its way to the store: %w", err)
		}
	}
	return r, nil
}

func encodeResponse(r Response) [][]byte {
	e := make(encoder, 0, 16+8*len(r.Entries))
	e.uint(uint64(r.Status))
	if r.Err != nil {
		e.string(r.Err.Error())
	} else {
		e.string("")
	}
	e.int(r.Confirmed)
	e.bool(r.LowDisk)
	e.int(r.HeldEntries)
	e.int(r.HeldBytes)
	e.uint(uint64(len(r.Held)))
	var previous int64
	for _, held := range r.Held {
		e.int(held.From - previous)
		e.int(held.To - held.From)
		previous = held.To
	}
	e.uint(uint64(len(r.Entries)))
	pieces := make([][]byte, 1, 1+len(r.Entries))
	for _, stored := range r.Entries {
		e.int(stored.Index)
		e.uint(uint64(len(stored.Entry)))
		pieces = append(pieces, stored.Entry)
	}
	pieces[0] = e
	return pieces
}

func decodeResponse(b []byte) (Response, error) {
	d := decoder{rest: b}
	status := d.uint()
	if status > uint64(lastStatus) {
		return Response{}, fmt.Errorf("%w: unknown status %d", errMalformed, status)
	}
	r := Response{Status: Status(status)}
	if cause := d.string(); cause != "" {
		r.Err = errors.New(cause)
	}
	r.Confirmed, r.LowDisk, r.HeldEntries, r.HeldBytes = d.int(), d.bool(), d.int(), d.int()
	var previous int64
	for range d.count() {
		from := previous + d.int()
		previous = from + d.int()
		r.Held = append(r.Held, Range{from, previous})
	}
	lengths := make([]uint64, min(d.count(), MaxReadEntries))
	for i := range lengths {
		r.Entries, lengths[i] = append(r.Entries, Stored{Index: d.int()}), d.uint()
	}
	for i, length := range lengths {
		r.Entries[i].Entry = d.bytes(length)
		if err := r.Entries[i].Entry.Verify(); err != nil {
			return Response{}, fmt.Errorf("damaged on its way from the store: %w", err)
		}
	}
	if err := d.end(); err != nil {
		return Response{}, fmt.Errorf("%w: %w", errMalformed, err)
	}
	return r, nil
}
