package statelog

import (
	"errors"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/broker/internal/sched"
)

func TestFailureEndsACloseThatWaitsBehindAWrite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var lock sync.Mutex
		l := New(Config{Lock: &lock, Sched: sched.Real{}})
		l.storage, l.writing = new(ledger.Log), true
		closed := make(chan error)
		go func() { closed <- l.Close(t.Context(), errors.New("closed")) }()
		synctest.Wait()

		fenced := errors.New("fenced")
		lock.Lock()
		l.Fail(fenced)
		lock.Unlock()
		if err := <-closed; !errors.Is(err, fenced) {
			t.Errorf("Close gave %v", err)
		}
	})
}
