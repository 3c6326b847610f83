package idtable

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
)

// The record of format 2 is made of varints, which are signed only where noted:
//
//	record:   format, through, runs of gaps, count, names
//	name:     text, signed seen, signed loadedLast, contents, count, producers
//	contents: signed doubtAbove, signed doubtUpTo, signed seen, marks of frames, marks of messages
//	producer: role, signed last, runs, floor, unordered, count, older runs, marks of batches, marks of chunks,
//	          contents
//	runs:     count, and for each: first less the last of the run before, last less first
//	marks:    count, and for each: id less the id before, checksum, published
//	text:     length, bytes
const format = 2

// Encode returns a record of format 2, for a table that holds every frame below through.
func (t *Table) Encode(through int64) []byte {
	b := appendNumbers(appendRuns(appendNumbers(nil, format, through), t.gaps), int64(len(t.names)))
	for _, text := range slices.Sorted(maps.Keys(t.names)) {
		n := t.names[text]
		b = n.loaded.append(appendSigned(appendText(b, text), n.seen, n.loadedLast))
		b = appendNumbers(b, int64(len(n.roles)))
		for _, p := range n.roles {
			b = p.append(b)
		}
	}
	return b
}

func (p *Producer) append(b []byte) []byte {
	var unordered int64
	if p.ids.unordered {
		unordered = 1
	}
	b = appendSigned(appendText(b, p.role), p.last)
	b = appendNumbers(appendRuns(b, p.ids.runs), p.ids.floor, unordered, int64(len(p.ids.older)))
	for _, list := range p.ids.older {
		b = appendRuns(b, list)
	}
	return p.contents.append(appendMarks(appendMarks(b, p.batches), p.chunks))
}

func (c *contents) append(b []byte) []byte {
	return appendMarks(appendMarks(appendSigned(b, c.doubtAbove, c.doubtUpTo, c.seen), c.frames), c.messages)
}

func appendRuns(b []byte, list runs) []byte {
	b = appendNumbers(b, int64(len(list)))
	previous := int64(0)
	for _, r := range list {
		b, previous = appendNumbers(b, r.first-previous, r.last-r.first), r.last
	}
	return b
}

func appendMarks(b []byte, list marks) []byte {
	b = appendNumbers(b, int64(len(list)))
	previous := int64(0)
	for _, m := range list {
		b, previous = appendNumbers(b, m.id-previous, int64(m.checksum), int64(m.published)), m.id
	}
	return b
}

func appendText(b []byte, text string) []byte {
	return append(appendNumbers(b, int64(len(text))), text...)
}

func appendNumbers(b []byte, numbers ...int64) []byte {
	for _, n := range numbers {
		b = binary.AppendUvarint(b, uint64(n))
	}
	return b
}

func appendSigned(b []byte, numbers ...int64) []byte {
	for _, n := range numbers {
		b = binary.AppendVarint(b, n)
	}
	return b
}

// Decode undoes Encode. The caller adds the frames from through on.
func Decode(data []byte, limits Limits) (t *Table, through int64, err error) {
	d, t := decoder{rest: data}, NewTable(limits)
	if got := d.number(math.MaxInt64); !d.broken && got != format {
		return nil, 0, fmt.Errorf(
			"deduplication state has format %d, and this version of Weir reads format %d", got, format)
	}
	through, t.gaps = d.number(math.MaxInt64), d.runs()
	for range d.count() {
		text := d.text()
		d.broken = d.broken || t.names[text] != nil
		if d.broken {
			break
		}
		n := t.name(text)
		n.seen, n.loadedLast, n.loaded = d.signed(), d.signed(), d.contents()
		for range d.count() {
			d.producer(t.Claim(text, d.text()))
		}
		t.items += n.items()
	}
	if d.broken || len(d.rest) > 0 {
		return nil, 0, errors.New("deduplication state is cut short or garbled")
	}
	return t, through, nil
}

// decoder reads a record. After the first error it is broken, and returns only zeros.
type decoder struct {
	rest   []byte
	broken bool
}

func (d *decoder) number(limit int64) int64 {
	value, n := binary.Uvarint(d.rest)
	if d.broken || n <= 0 || value > uint64(limit) {
		d.broken = true
		return 0
	}
	d.rest = d.rest[n:]
	return int64(value)
}

func (d *decoder) signed() int64 {
	value, n := binary.Varint(d.rest)
	if d.broken || n <= 0 {
		d.broken = true
		return 0
	}
	d.rest = d.rest[n:]
	return value
}

// count reads the number of things that follow, each of which takes a byte at least.
func (d *decoder) count() int {
	count := int(d.number(math.MaxInt32))
	if count > len(d.rest) {
		d.broken = true
		return 0
	}
	return count
}

func (d *decoder) text() string {
	length := d.count()
	text := string(d.rest[:length])
	d.rest = d.rest[length:]
	return text
}

// after reads an id that is given by its distance from another.
func (d *decoder) after(id int64) int64 { return id + d.number(math.MaxInt64-id) }

func (d *decoder) marks() marks {
	list, id := make(marks, d.count()), int64(0)
	for i := range list {
		id = d.after(id)
		list[i] = mark{id: id, checksum: uint32(d.number(math.MaxUint32)), published: uint32(d.number(math.MaxUint32))}
	}
	return list
}

func (d *decoder) runs() runs {
	list, previous := make(runs, d.count()), int64(0)
	for i := range list {
		first := d.after(previous)
		d.broken = d.broken || i > 0 && first-previous < 2
		previous = d.after(first)
		list[i] = run{first, previous}
	}
	return list
}

func (d *decoder) producer(p *Producer) {
	p.last = d.signed()
	p.ids = idSet{runs: d.runs(), floor: d.number(math.MaxInt64), unordered: d.number(1) == 1}
	for range d.count() {
		p.ids.older = append(p.ids.older, d.runs())
	}
	p.batches, p.chunks, p.contents = d.marks(), d.marks(), d.contents()
}

func (d *decoder) contents() contents {
	return contents{
		doubtAbove: d.signed(), doubtUpTo: d.signed(), seen: d.signed(),
		frames: d.marks(), messages: d.marks(),
	}
}
