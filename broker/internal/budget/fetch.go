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
			if err := s.Acquire(ctx, held); err != nil {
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
