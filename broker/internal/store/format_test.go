package store

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
)

// formatOf returns the format in the frame of a file.
func (r *rig) formatOf(path string) Format { return Format(le.Uint32(r.content(path)[8:])) }

func (r *rig) requireFormat(want Format) {
	r.Helper()
	r.require(r.Stats().Format == want, "the store writes format %d, want %d", r.Stats().Format, want)
	for _, path := range slices.Concat(r.files("manifest"), r.files("journal-")) {
		r.require(r.formatOf(path) == want, "%s is in format %d, want %d", path, r.formatOf(path), want)
	}
}

func TestFormatRisesOnlyWhenAskedAndNeverFalls(t *testing.T) {
	r := started(t, 1)
	r.Raise(Format1)
	r.workload()
	r.powerCut()
	r.requireFormat(Format1)
	r.Raise(Format2)
	r.steps.drain()
	r.requireFormat(Format2)
	r.powerCut()
	r.Raise(Format1)
	r.verify()
	r.requireFormat(Format2)
}

func TestRequestRaisesTheFormatBeforeItIsWritten(t *testing.T) {
	r := started(t, 1)
	req := add(1, 0)
	req.Format, req.Store = Format2, "another store"
	r.expect(WrongStore, req)
	r.requireFormat(Format1)

	req.Store = r.Identity()
	answered := false
	r.Do(req, func(got Response) {
		answered = got.Status == OK
		r.requireFormat(Format2)
	})
	r.steps.drain()
	r.require(answered, "the add failed")
}

func TestPowerCutDuringARaiseIsHarmless(t *testing.T) {
	reached := map[Format]int{}
	for n := range 60 {
		r := started(t, uint64(n))
		r.label += fmt.Sprint(", cut at ", 1+n%12)
		r.fill(0, 10, 1, 2)
		r.fs.CutAt(1 + n%12)
		r.Raise(Format2)
		r.fill(10, 11, 1)
		r.powerCut()
		reached[r.Stats().Format]++
		r.requireFormat(r.Stats().Format)
		r.verify()
		r.Raise(Format2)
		r.fill(0, 3, 3)
		r.powerCut()
		r.requireFormat(Format2)
		r.verify()
	}
	if reached[Format1] == 0 || reached[Format2] == 0 {
		t.Fatalf("formats after the cuts: %v", reached)
	}
}

func TestOpenRefusesFieldsThatItDoesNotKnow(t *testing.T) {
	magics := map[string]string{"manifest": manifestMagic, "journal-": journalMagic, ".seg": segmentMagic}
	for part, magic := range magics {
		r := populated(t, 1)
		path := r.files(part)[0]
		old := r.content(path)
		body := old[frameHead : frameHead+le.Uint32(old[12:])]
		longer := frame(magic, r.formatOf(path), slices.Concat(body, []byte{7}))
		r.overwrite(path, slices.Concat(longer, old[frameOverhead+len(body):]))
		err := r.open()
		r.require(errors.Is(err, errUnknownFields) && strings.Contains(err.Error(), path), "%s: got %v", path, err)
	}
}

func TestMessagesDecodeStrictly(t *testing.T) {
	request := bytes.Join(encodeRequest(fence(1)), nil)
	for want, b := range map[string][]byte{
		"unknown operation 9":  slices.Concat([]byte{9}, request[1:]),
		"unknown format 3":     slices.Concat([]byte{0, 3}, request),
		"the last known field": slices.Concat(request, []byte{1}),
	} {
		if _, err := decodeRequest(b); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	_, err := decodeResponse(bytes.Join(encodeResponse(Response{Status: 40}), nil))
	if err == nil || !strings.Contains(err.Error(), "unknown status 40") {
		t.Errorf("got %v for an unknown status", err)
	}
}

func TestRequestInFormat1HasTheBytesOfTheFirstRelease(t *testing.T) {
	req := Request{Op: OpFence, Format: Format1, Store: "s", Ledger: 5}
	want := []byte{3, 1, 's', 5, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}
	if got := bytes.Join(encodeRequest(req), nil); !bytes.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	req.Format = Format2
	if got, err := decodeRequest(bytes.Join(encodeRequest(req), nil)); err != nil || got.Format != Format2 {
		t.Errorf("got %+v, %v", got, err)
	}
}
