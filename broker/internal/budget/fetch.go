package budget

import "context"

// Fetch counts something whose size is known only once it is there, such as an entry of a log. It waits for guess
// bytes and calls fetch, which returns the size. If the share has no room for that, Fetch lets go of the value, waits
// for room and fetches again. So nobody waits while holding memory that isn't counted.
//
// The caller releases held bytes. After an error it holds nothing.
func Fetch[T any](ctx context.Context, s *Share, guess int64, fetch func() (T, int64, error)) (
	value T, held int64, err error,
) {
	var none T
	for held = guess; ; {
		if held > 0 {
			if err := s.acquireInTurn(ctx, held); err != nil {
				return none, 0, err
			}
		}
		value, size, err := fetch()
		if err == nil && (size <= held || s.grow(held, size)) {
			return value, max(held, size), nil
		}
		s.Release(held)
		if err != nil {
			return none, 0, err
		}
		held = size
	}
}

// acquireInTurn lets only one large request at a time stand in line, so that a small one doesn't wait behind them all.
func (s *Share) acquireInTurn(ctx context.Context, size int64) error {
	if size <= s.limit/16 {
		return s.Acquire(ctx, size)
	}
	s.mu.Lock()
	if s.largeTurn == nil {
		s.largeTurn = &Share{limit: 1, sched: s.sched}
	}
	turn := s.largeTurn
	s.mu.Unlock()
	if err := turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer turn.Release(1)
	return s.Acquire(ctx, size)
}

// grow raises what one user holds to size, if that needs no wait.
func (s *Share) grow(held, size int64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	others := s.used - held
	if len(s.waiters) > 0 || others > 0 && others+size > s.limit {
		return false
	}
	s.used = others + size
	return true
}
