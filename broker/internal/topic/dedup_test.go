package topic

import (
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/budget"
	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/topic/dedup"
)

// An accepted loss may leave a log that ends in skipped sequences. Trimming waits for
// deduplication to pass them, and asks for a snapshot at every sweep until it has.
func TestReplayPassesSequencesThatHaveNoEntry(t *testing.T) {
	log, d := newVolatileLog(budget.Divide(1<<20), nil), newDeduplication(dedup.NewTable(dedup.DefaultLimits), 0)
	err := d.replay(t.Context(), log, 1<<10)
	if _, end := log.Bounds(); err != nil || d.end != end {
		t.Fatalf("replay stopped at %d of %d: %v", d.end, end, err)
	}
}

func TestSnapshotsFallDueInProportionToWhatIsPublished(t *testing.T) {
	d, published, written := newDeduplication(dedup.NewTable(dedup.DefaultLimits), 0), 0, 0
	d.record.data = make([]byte, 1<<20)
	for e := entry.Alloc(100); published < 100<<20; published += len(e) {
		e.Stamp(d.end, time.Time{})
		if d.appended(e) {
			written += len(d.record.data)
		}
	}
	if written == 0 || written > published/dedupSnapshotRatio {
		t.Errorf("%d bytes of snapshots for %d published", written, published)
	}
}

func TestVersion1HoldsTheReplayBackByABoundedAmount(t *testing.T) {
	d, e := newDeduplication(dedup.NewTable(dedup.DefaultLimits), 0), entry.Alloc(1)
	for range 20 * dedupSnapshotEntries {
		e.Stamp(d.end, time.Time{})
		d.appended(e)
		if behind := d.end - d.heldBack; behind < min(d.end, 40_000) || behind > 50_000 {
			t.Fatalf("at sequence %d the replay starts at %d", d.end, d.heldBack)
		}
	}
}

// boundedLog is a log with any bounds and no messages.
type boundedLog struct {
	messageLog
	first, end int64
}

func (l boundedLog) Bounds() (first, end int64) { return l.first, l.end }

// Some losses leave no gap. After a restore from copies of different ages the log may end below the
// snapshot, and after a recovery that knows none of the log's ledgers it starts above it.
func TestSnapshotOutsideTheLogKeepsNoIDs(t *testing.T) {
	for log, want := range map[boundedLog]dedup.Verdict{
		{first: 0, end: 5}: dedup.New, {first: 99, end: 99}: dedup.New, {first: 6, end: 6}: dedup.Duplicate,
	} {
		table, f := dedup.NewTable(dedup.DefaultLimits), &dedup.Frame{Count: 1}
		table.Add(table.Current("p"), f, 5)
		d, err := decodeDedup(dedupRecord, table.Encode(6))
		if err != nil {
			t.Fatal(err)
		}
		(&Topic{log: log, service: &Service{config: Config{Log: zap.NewNop()}}}).forgetLostIDs(d)
		if got := d.table.Current("p").Check(f); got != want || d.durable > log.end {
			t.Errorf("log %v: the verdict is %d, want %d; the replay starts at %d", log, got, want, d.durable)
		}
	}
}
