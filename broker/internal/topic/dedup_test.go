package topic

import (
	"testing"

	"github.com/weir/weir/broker/internal/budget"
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
