package retention

import (
	"testing"

	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/metadata"
)

// A merge joins large messages that are acknowledged with small ones that aren't.
func TestAMergeAloneEvictsNoBacklog(t *testing.T) {
	merged := ledger.List{{Sealed: true, Rewritten: true, EndSequence: 25_021, Messages: 25_021, Bytes: 24 << 20}}
	quota := &metadata.BacklogQuota{Limit: 4 << 20, Action: metadata.EvictBacklog}
	if overSize(merged, 21, quota) {
		t.Error("the backlog is evicted on a guess")
	}
	if !overSize(merged, 0, quota) {
		t.Error("a ledger that is all backlog doesn't count")
	}
}
