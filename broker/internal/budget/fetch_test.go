package budget

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
)

func TestFetchNeverKeepsMoreThanTheShare(t *testing.T) {
	s := NewShare(100)
	var readers sync.WaitGroup
	for i := range int64(50) {
		readers.Go(func() {
			size := 10 + i*3 // Some are larger than the share.
			_, held, err := Fetch(t.Context(), s, i%2*5, func() (int, int64, error) { return 0, size, nil })
			if used := s.Used(); err != nil || held != size || used > max(100, size) {
				t.Errorf("fetching %d bytes holds %d of %d in use: %v", size, held, used, err)
			}
			s.Release(held)
		})
	}
	readers.Wait()
	if s.Used() != 0 {
		t.Errorf("%d bytes are left", s.Used())
	}
}

func TestFetchHoldsNothingWithoutRoom(t *testing.T) {
	s := NewShare(100)
	s.Force(60)
	ctx, cancel := context.WithCancel(t.Context())
	_, held, err := Fetch(ctx, s, 10, func() (int, int64, error) {
		cancel()
		return 0, 50, nil
	})
	if !errors.Is(err, context.Canceled) || held != 0 || s.Used() != 60 {
		t.Errorf("holds %d of %d in use: %v", held, s.Used(), err)
	}
}

func TestSmallFetchWaitsBehindOneLargeOneAtMost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := NewShare(160)
		s.Force(160)
		served := make(chan int64, 4)
		for _, size := range []int64{150, 150, 150, 10} {
			go Fetch(t.Context(), s, size, func() (int, int64, error) { //nolint:errcheck // Only the order matters.
				served <- size
				return 0, size, nil
			})
			synctest.Wait()
		}
		s.Release(160)
		synctest.Wait()
		if len(served) != 2 || <-served+<-served != 160 {
			t.Error("the small one is not served with the first large one")
		}
	})
}
