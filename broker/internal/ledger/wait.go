package ledger

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weir/weir/broker/internal/sched"
)

// retry repeats an attempt until it succeeds, its error is final, or ctx ends.
func retry[T any](ctx context.Context, s sched.Scheduler, attempt func() (T, error)) (T, error) {
	var cause error
	for failures := 0; ; failures++ {
		value, err := attempt()
		if err == nil || errors.Is(err, ErrLost) || errors.Is(err, ErrFenced) || errors.Is(err, ErrClosed) {
			return value, err
		}
		if !errors.Is(err, ctx.Err()) && !errors.Is(err, context.Cause(ctx)) {
			cause = err
		}
		switch ended := sched.Sleep(ctx, s, backoff(failures)); {
		case ended == nil:
		case cause == nil:
			return value, ended
		default:
			return value, fmt.Errorf("%w: %w", ended, cause)
		}
	}
}

func backoff(failures int) time.Duration { return 10 * time.Millisecond << min(failures, 5) }
