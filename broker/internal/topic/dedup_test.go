package topic

import (
	"testing"
	"time"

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
