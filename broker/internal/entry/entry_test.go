package entry

import (
	"slices"
	"testing"
	"time"
)

func TestStampedEntryReadsBack(t *testing.T) {
	at := time.Unix(1_800_000_000, 123)
	e := New(3, []byte("body"))
	e.Stamp(40, at)
	if err := e.Verify(); err != nil {
		t.Fatal(err)
	}
	if e.First() != 40 || e.End() != 43 || !e.Time().Equal(at) || string(e.Body()) != "body" {
		t.Errorf("read back [%d, %d) at %v with %q", e.First(), e.End(), e.Time(), e.Body())
	}
}

func TestVerifyFindsEveryFlippedBitAndTruncation(t *testing.T) {
	e := New(2, []byte("body"))
	e.Stamp(7, time.Unix(1, 0))
	for i := range e {
		if e[:i].Verify() == nil {
			t.Errorf("the first %d bytes pass", i)
		}
		for bit := range 8 {
			damaged := slices.Clone(e)
			damaged[i] ^= 1 << bit
			if damaged.Verify() == nil {
				t.Errorf("flipping bit %d of byte %d passes", bit, i)
			}
		}
	}
}
