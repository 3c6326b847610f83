package compact_test

import (
	"context"
	"sync"
	"testing"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/compact"
)

// overtaken does some work when a read first waits for a store.
type overtaken struct {
	context.Context
	work func()
}

func (c overtaken) Done() <-chan struct{} {
	c.work()
	return c.Context.Done()
}

// A table view that is told of no last message takes the topic for empty.
func TestLastIDIsFoundAgainIfARunRemovesItsMessageMeanwhile(t *testing.T) {
	r := start(t)
	r.singly("a=1", "b=1")
	r.compact()
	r.crash() // So no cache has the last message.
	e, sequence, err := compact.ViewOf(r.open()).Last(overtaken{brokertest.Context(t), sync.OnceFunc(func() {
		r.singly("b=2")
		r.compact()
		r.call("POST", topicPath+"/retention", keepNothing)
		brokertest.Eventually(t, "the removal", func() bool {
			r.open().Maintain(false)
			return r.open().Removed().Has(1)
		})
	})})
	if e == nil || sequence != 2 {
		t.Errorf("the last message has the sequence %d, want 2: %v", sequence, err)
	}
}
