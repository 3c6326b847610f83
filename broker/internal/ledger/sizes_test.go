package ledger

import (
	"testing"

	"github.com/weir/weir/metadata"
)

func TestSizesAllowForWhatARewriteHasDropped(t *testing.T) {
	ledgers := List{metadata.Ledger{EndSequence: 1000, Bytes: 5000, Rewritten: true, Messages: 100}}
	if all, half := ledgers.BytesFrom(900), ledgers.BytesFrom(950); all != 5000 || half != 2500 {
		t.Errorf("the last 100 messages take %d bytes, and the last 50 take %d", all, half)
	}
	if start := ledgers.StartOfLast(2500); start != 950 {
		t.Errorf("the last half of the bytes starts at %d", start)
	}
}
