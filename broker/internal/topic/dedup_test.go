package topic

import (
	"testing"

	"github.com/weir/weir/broker/internal/budget"
)

// An accepted loss may leave a log that ends in skipped sequences. Trimming waits for
// deduplication to pass them, and asks for a snapshot at every sweep until it has.
func TestReplayPassesSequencesThatHaveNoEntry(t *testing.T) {
	log, d := newVolatileLog(budget.Divide(1<<20), nil), newDedup(0)
	err := d.replay(t.Context(), log, 1<<10)
	if _, end := log.Bounds(); err != nil || d.through != end {
		t.Fatalf("replay stopped at %d of %d: %v", d.through, end, err)
	}
}
