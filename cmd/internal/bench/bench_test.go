package bench

import (
	"errors"
	"testing"
	"time"
)

func TestPercentile(t *testing.T) {
	sorted := make([]time.Duration, 200)
	for i := range sorted {
		sorted[i] = time.Duration(i + 1)
	}
	for permille, want := range map[int]time.Duration{500: 100, 990: 198, 999: 200, 1000: 200} {
		if got := percentile(sorted, permille); got != want {
			t.Errorf("percentile %d = %d, want %d", permille, got, want)
		}
	}
}

func TestOneFailedMessageFailsThePhase(t *testing.T) {
	refused, receipts := errors.New("refused"), newTally()
	go func() {
		receipts.finish(nil)
		receipts.finish(refused)
		receipts.finish(nil)
	}()
	if err := receipts.wait(t.Context(), 3); !errors.Is(err, refused) {
		t.Fatalf("got %v", err)
	}
}
