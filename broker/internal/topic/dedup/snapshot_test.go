package dedup

import (
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/statelog"
	"github.com/weir/weir/broker/internal/topic/dedup/idtable"
)

// An accepted loss may leave a log that ends in skipped sequences. Trimming waits for
// deduplication to pass them, and asks for a snapshot at every tick until it has.
func TestReplayPassesSequencesThatHaveNoEntry(t *testing.T) {
	s := newState(idtable.NewTable(idtable.DefaultLimits), 0)
	if err := s.replay(func(func(entry.Entry)) error { return nil }, 9); err != nil || s.end != 9 {
		t.Fatalf("replay stopped at %d of 9: %v", s.end, err)
	}
}

func TestSnapshotsFallDueInProportionToWhatIsPublished(t *testing.T) {
	s, published, written := newState(idtable.NewTable(idtable.DefaultLimits), 0), 0, 0
	s.record.data = make([]byte, 1<<20)
	for e := entry.Alloc(100); published < 100<<20; published += len(e) {
		e.Stamp(s.end, time.Time{})
		if s.appended(e) {
			written += len(s.record.data)
		}
	}
	if written == 0 || written > published/snapshotRatio {
		t.Errorf("%d bytes of snapshots for %d published", written, published)
	}
}

func TestVersion1HoldsTheReplayBackByABoundedAmount(t *testing.T) {
	s, e := newState(idtable.NewTable(idtable.DefaultLimits), 0), entry.Alloc(1)
	for range 20 * snapshotEntries {
		e.Stamp(s.end, time.Time{})
		s.appended(e)
		if behind := s.end - s.heldBack; behind < min(s.end, 40_000) || behind > 50_000 {
			t.Fatalf("at sequence %d the replay starts at %d", s.end, s.heldBack)
		}
	}
}

// Some losses leave no gap. After a restore from copies of different ages the log may end below the
// snapshot, and after a recovery that knows none of the log's ledgers it starts above it.
func TestSnapshotOutsideTheLogKeepsNoIDs(t *testing.T) {
	for log, want := range map[struct{ first, end int64 }]idtable.Verdict{
		{first: 0, end: 5}: idtable.New, {first: 99, end: 99}: idtable.New, {first: 6, end: 6}: idtable.Duplicate,
	} {
		table, f := idtable.NewTable(idtable.DefaultLimits), &idtable.Frame{Count: 1}
		table.Add(table.Current("p"), f, 5)
		s, err := decode(snapshotRecord, table.Encode(6))
		if err != nil {
			t.Fatal(err)
		}
		s.forgetLostIDs(log.first, log.end, nil, zap.NewNop())
		if got := s.table.Current("p").Check(f); got != want || s.durable > log.end {
			t.Errorf("log %v: the verdict is %d, want %d; the replay starts at %d", log, got, want, s.durable)
		}
	}
}

func TestUnknownFieldsAreRefusedByName(t *testing.T) {
	for want, err := range map[string]error{
		`"ranges"`: new(extension).Apply(snapshotRecordV1, "", []byte(`{"through":1,"ranges":[]}`)),
		`"until"`:  new(extension).Apply(claimRecord, "p", []byte(`{"from":1,"until":2}`)),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v", want, err)
		}
	}
}

func FuzzRecord(f *testing.F) {
	f.Add(byte(snapshotRecordV1), []byte(`{"through":3,"producers":{"p":{"stored":{"id":9,"reach":9}}}}`))
	f.Fuzz(func(t *testing.T, kind byte, data []byte) {
		var x extension
		if x.Apply(statelog.Kind(kind), "p", data) == nil && x.state != nil && x.state.durable != x.state.end {
			t.Errorf("the replay starts at %d, and the snapshot ends at %d", x.state.durable, x.state.end)
		}
	})
}
