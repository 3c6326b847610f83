package ledger

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// await turns a step that takes a callback into a call that waits for it.
func await[T any](ctx context.Context, step func(done func(T, error))) (T, error) {
	type result struct {
		value T
		err   error
	}
	finished := make(chan result, 1)
	step(func(value T, err error) { finished <- result{value, err} })
	select {
	case r := <-finished:
		return r.value, r.err
	case <-ctx.Done():
		var zero T
		return zero, ctx.Err()
	}
}

func waitFor(ctx context.Context, step func(done func(error))) error {
	_, err := await(ctx, func(done func(struct{}, error)) { step(func(err error) { done(struct{}{}, err) }) })
	return err
}

// retry repeats an attempt until it succeeds, its error is final, or ctx ends.
func retry[T any](ctx context.Context, attempt func() (T, error)) (T, error) {
	var cause error
	for failures := 0; ; failures++ {
		value, err := attempt()
		if err == nil || errors.Is(err, ErrLost) || errors.Is(err, ErrFenced) || errors.Is(err, ErrClosed) {
			return value, err
		}
		if !errors.Is(err, ctx.Err()) {
			cause = err
		}
		select {
		case <-time.After(backoff(failures)):
		case <-ctx.Done():
			if cause == nil {
				return value, ctx.Err()
			}
			return value, fmt.Errorf("%w: %w", ctx.Err(), cause)
		}
	}
}

func backoff(failures int) time.Duration { return 10 * time.Millisecond << min(failures, 5) }
