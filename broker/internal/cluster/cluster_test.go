package cluster

import (
	"context"
	"errors"
	"testing"

	"github.com/weir/weir/broker/internal/naming"
)

func TestAtOwnerRepeatsOnlyWhatIsSafe(t *testing.T) {
	c := &Cluster{Self: "n1", Lookup: func(context.Context, naming.Topic) (string, error) { return "n1", nil }}
	for _, test := range []struct {
		first    Outcome
		once     bool
		attempts int
	}{{Answered, false, 1}, {NotDone, true, 2}, {Unknown, false, 2}, {Unknown, true, 1}} {
		attempts := 0
		err := c.AtOwner(t.Context(), "t", test.once, func(context.Context, string) (Outcome, error) {
			attempts++
			if attempts == 1 {
				return test.first, errors.New("failed")
			}
			return Answered, nil
		})
		if attempts != test.attempts || (err == nil) != (attempts == 2) {
			t.Errorf("%+v: %d attempts gave %v", test, attempts, err)
		}
	}
}
