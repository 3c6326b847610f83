package store

import (
	"bytes"
	"errors"
	"reflect"
	"testing"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/weir/weir/broker/internal/vfs/memfs"
)

func FuzzRequest(f *testing.F) {
	f.Add(bytes.Join(encodeRequest(repair(1, 2)), nil))
	req := Request{Op: OpRead, Store: "s", By: ByTime, Key: -1, Fence: true, MaxBytes: 9}
	f.Add(bytes.Join(encodeRequest(req), nil))
	f.Fuzz(func(t *testing.T, b []byte) {
		if r, err := decodeRequest(b); err == nil {
			again, err := decodeRequest(bytes.Join(encodeRequest(r), nil))
			if err != nil || !reflect.DeepEqual(r, again) {
				t.Fatalf("%+v came back as %+v, %v", r, again, err)
			}
		}
	})
}

func FuzzResponse(f *testing.F) {
	found := Response{Confirmed: 3, Entries: []Stored{{2, testEntry(1, 2)}}, Held: []Range{{1, 4}, {6, 7}}}
	f.Add(bytes.Join(encodeResponse(found), nil))
	f.Add(bytes.Join(encodeResponse(Response{Status: Full, Err: errors.New("full"), LowDisk: true, HeldBytes: 5}), nil))
	f.Fuzz(func(t *testing.T, b []byte) {
		if r, err := decodeResponse(b); err == nil {
			again, err := decodeResponse(bytes.Join(encodeResponse(r), nil))
			if err != nil || !reflect.DeepEqual(r, again) {
				t.Fatalf("%+v came back as %+v, %v", r, again, err)
			}
		}
	})
}

func FuzzManifest(f *testing.F) {
	set := roaring64.BitmapOf(1, 5, 1<<40)
	seed := manifest{format: LatestFormat, identity: "s", listed: []listing{{1, 99}}, counter: 9,
		live: set, fenced: set, doubted: set, torn: set, cause: "c"}
	f.Add(seed.encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		if m, err := decodeManifest(b, LatestFormat); err == nil {
			again, err := decodeManifest(m.encode(), LatestFormat)
			if err != nil || !bytes.Equal(again.encode(), m.encode()) {
				t.Fatalf("%+v came back as %+v, %v", m, again, err)
			}
		}
	})
}

func diskWith(t *testing.T, files map[string][]byte) *memfs.FS {
	r := newRig(t, 1)
	r.require(r.fs.MkdirAll("/d") == nil, "no directory")
	for path, data := range files {
		r.overwrite(path, data)
	}
	return r.fs
}

// The checksums of the frame and of the first page are made good, so that the fuzzer gets past them.
func FuzzSegment(f *testing.F) {
	e := testEntry(1, 0)
	seg := &segment{listing: listing{id: 1}}
	index := seg.index(appendRows(nil, 1, []Stored{{0, e}}, summary{end: 1}, 1000))
	f.Add(seg.encodeHead("s"), index[:len(index)-4], append(record{ledger: 1, entry: e}.appendEnvelope(nil, 0), e...))
	f.Fuzz(func(t *testing.T, head, page, data []byte) {
		sum := le.AppendUint32(nil, checksum(seg.pageSalt(0), page))
		file := bytes.Join([][]byte{frame(segmentMagic, segmentFormat, head), page, sum, data}, nil)
		disk := diskWith(t, map[string][]byte{segmentPath("/d", 1): file})
		loaded, err := loadSegment(disk, "/d", "s", 1)
		if err != nil {
			return
		}
		for by := range ByTime + 1 {
			held := summary{end: 100, scattered: len(data)%2 == 0}
			v := view{fs: disk, ledger: 1, summary: held, segments: []*segment{loaded}}
			got, _ := v.read(Request{By: by, Key: 2000}, false)
			for _, stored := range got.Entries {
				if stored.Entry.Verify() != nil {
					t.Fatal("returned a damaged entry")
				}
			}
		}
	})
}

func FuzzJournal(f *testing.F) {
	e := testEntry(1, 0)
	body := append(record{ledger: 1, entry: e}.appendEnvelope(nil, 0), e...)
	f.Add(frame(journalMagic, Format1, []byte("\x01s\x00")), body, uint32(1), uint32(len(body)), uint8(0))
	contents := appendContents(nil, []record{{ledger: 1, entry: e}})
	f.Add([]byte{}, append(contents, body...), uint32(1), uint32(len(body)), uint8(len(contents)))
	f.Fuzz(func(t *testing.T, label, body []byte, records, length uint32, listed uint8) {
		file := make([]byte, firstGroup)
		copy(file, label)
		head := groupHead{format: Format1, generation: 1, offset: firstGroup, records: records, length: length}
		if contents := body[:min(int(listed), len(body))]; listed > 0 {
			head.format, head.contentsLength, head.contentsChecksum = Format2, uint32(listed), checksum(0, contents)
		}
		file = append(head.append(file, 0), body...)
		disk := diskWith(t, map[string][]byte{"/d/journal-0": label, "/d/journal-1": file})
		r, err := readJournal(disk, "/d", &manifest{format: LatestFormat, identity: "s"})
		if err != nil {
			return
		}
		for _, g := range r.groups {
			for _, rec := range g.intact {
				if rec.entry != nil && rec.entry.Verify() != nil {
					t.Fatal("replayed a damaged entry")
				}
			}
		}
	})
}
