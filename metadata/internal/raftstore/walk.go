package raftstore

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
)

// The parts of bolt's file format, version 2, that walk needs.
const (
	pageHeaderBytes = 16 // id (8), kind (2), count (2), extra pages (4)
	elementBytes    = 16
	metaBytes       = 64
	bucketHeadBytes = 16 // root page (8), sequence (8)

	branchPage   = 0x01
	leafPage     = 0x02
	metaPage     = 0x04
	freelistPage = 0x10
	longFreelist = 0xffff // a count that says that the true one comes first
)

var (
	native = binary.NativeEndian

	errCutShort = errors.New("it is cut short")
)

// walk checks every page that bolt could reach, and visits the records in key order.
func walk(file io.ReaderAt, size int64, visit func(bucket, key string, value []byte) error) error {
	// bolt falls back on the older header if the newer is bad, which would silently undo a synced transaction. A
	// header lies within one sector and can't be torn, so walk treats a bad header of either age as damage.
	header, err := readHeader(file, 0, 0)
	if err != nil {
		return err
	}
	other, err := readHeader(file, 1, header.pageSize)
	if err != nil {
		return err
	}
	if other.transaction > header.transaction {
		header = other
	}
	if header.pageSize < pageHeaderBytes+metaBytes || uint64(size)/header.pageSize < header.pages {
		return errCutShort
	}
	w := walker{file: file, fileHeader: header, used: make([]bool, header.pages)}
	if err := w.freelist(); err != nil {
		return err
	}
	buckets := 0
	_, err = w.tree(header.root, func(flags uint32, name string, head []byte) error {
		buckets++
		if flags != 1 || len(head) < bucketHeadBytes || (name != bucketMain && name != bucketSnapshot) {
			return fmt.Errorf("the bucket %q is malformed", name)
		}
		record := func(flags uint32, key string, value []byte) error {
			if flags != 0 {
				return fmt.Errorf("the record %q is malformed", key)
			}
			return visit(name, key, value)
		}
		var err error
		root, inline := native.Uint64(head), head[bucketHeadBytes:]
		if root != 0 {
			_, err = w.tree(root, record)
		} else if len(inline) < pageHeaderBytes || native.Uint64(inline) != 0 || kindOf(inline) != leafPage {
			err = fmt.Errorf("the bucket %q is malformed", name)
		} else {
			_, err = w.node(inline, record)
		}
		return err
	})
	if err == nil && buckets != 2 {
		return errors.New("a bucket is missing")
	}
	return err
}

type fileHeader struct{ pageSize, root, freelistAt, pages, transaction uint64 }

func readHeader(file io.ReaderAt, id, pageSize uint64) (fileHeader, error) {
	page := make([]byte, pageHeaderBytes+metaBytes)
	if _, err := file.ReadAt(page, int64(id*pageSize)); errors.Is(err, io.EOF) {
		return fileHeader{}, errCutShort
	} else if err != nil {
		return fileHeader{}, err
	}
	meta, sum := page[pageHeaderBytes:], fnv.New64a()
	sum.Write(meta[:metaBytes-8])
	if native.Uint64(page) != id || kindOf(page) != metaPage || sum.Sum64() != native.Uint64(meta[metaBytes-8:]) {
		return fileHeader{}, fmt.Errorf("header %d fails its checksum", id)
	}
	return fileHeader{
		pageSize: uint64(native.Uint32(meta[8:])), root: native.Uint64(meta[16:]),
		freelistAt: native.Uint64(meta[32:]), pages: native.Uint64(meta[40:]), transaction: native.Uint64(meta[48:]),
	}, nil
}

func kindOf(page []byte) uint16  { return native.Uint16(page[8:]) }
func countOf(page []byte) uint64 { return uint64(native.Uint16(page[10:])) }

func errPage(id uint64) error { return fmt.Errorf("page %d is malformed", id) }

type walker struct {
	fileHeader
	file io.ReaderAt
	used []bool
}

type leafVisitor func(flags uint32, key string, value []byte) error

// claim marks a page as used, and fails if it already is. That also stops any cycle.
func (w *walker) claim(id uint64) error {
	if id < 2 || id >= w.pages || w.used[id] {
		return fmt.Errorf("page %d is out of range or used twice", id)
	}
	w.used[id] = true
	return nil
}

func (w *walker) page(id uint64) ([]byte, error) {
	if err := w.claim(id); err != nil {
		return nil, err
	}
	head := make([]byte, pageHeaderBytes)
	if _, err := w.file.ReadAt(head, int64(id*w.pageSize)); err != nil {
		return nil, err
	}
	if native.Uint64(head) != id {
		return nil, errPage(id)
	}
	extra := uint64(native.Uint32(head[12:]))
	for i := range extra {
		if err := w.claim(id + 1 + i); err != nil {
			return nil, err
		}
	}
	page := make([]byte, (1+extra)*w.pageSize)
	_, err := w.file.ReadAt(page, int64(id*w.pageSize))
	return page, err
}

func (w *walker) freelist() error {
	page, err := w.page(w.freelistAt)
	if err != nil {
		return err
	}
	count, ids := countOf(page), page[pageHeaderBytes:]
	if count == longFreelist {
		count, ids = native.Uint64(ids), ids[8:]
	}
	if kindOf(page) != freelistPage || count > uint64(len(ids)/8) {
		return errPage(w.freelistAt)
	}
	for i := range count {
		if err := w.claim(native.Uint64(ids[i*8:])); err != nil {
			return err
		}
	}
	return nil
}

// tree returns the first key under a page.
func (w *walker) tree(id uint64, visit leafVisitor) (string, error) {
	page, err := w.page(id)
	if err != nil {
		return "", err
	}
	return w.node(page, visit)
}

func (w *walker) node(page []byte, visit leafVisitor) (first string, err error) {
	malformed, size := errPage(native.Uint64(page)), uint64(len(page))
	kind, count := kindOf(page), countOf(page)
	if (kind != leafPage && (kind != branchPage || count == 0)) || pageHeaderBytes+count*elementBytes > size {
		return "", malformed
	}
	for i := range count {
		at := pageHeaderBytes + i*elementBytes
		field := func(n uint64) uint64 { return uint64(native.Uint32(page[at+4*n:])) }
		start, keySize, valueSize := at+field(0), field(1), uint64(0)
		if kind == leafPage {
			start, keySize, valueSize = at+field(1), field(2), field(3)
		}
		if start+keySize+valueSize > size {
			return "", malformed
		}
		key := string(page[start:][:keySize])
		if i == 0 {
			first = key
		}
		if kind == leafPage {
			err = visit(uint32(field(0)), key, page[start+keySize:][:valueSize])
		} else {
			var below string
			if below, err = w.tree(native.Uint64(page[at+8:]), visit); err == nil && below != key {
				err = malformed
			}
		}
		if err != nil {
			return "", err
		}
	}
	return first, nil
}
