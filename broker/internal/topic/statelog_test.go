package topic

import (
	"errors"
	"testing"
	"testing/synctest"

	"github.com/weir/weir/broker/internal/ledger"
)

func TestFailureEndsACloseThatWaitsBehindAWrite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		topic := &Topic{}
		topic.state = stateLog{topic: topic, log: new(ledger.Log), writing: true}
		closed := make(chan error)
		go func() { closed <- topic.state.close(t.Context()) }()
		synctest.Wait()

		fenced := errors.New("fenced")
		topic.mu.Lock()
		topic.state.fail(fenced)
		topic.mu.Unlock()
		if err := <-closed; !errors.Is(err, fenced) {
			t.Errorf("close gave %v", err)
		}
	})
}
