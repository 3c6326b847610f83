package topic_test

import (
	"testing"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/topic"
)

// publishSparsely stores the messages numbered [from, to), each in a ledger of its own.
func (s testNode) publishSparsely(name string, from, to int) {
	for i := from; i < to; i++ {
		s.publish(name, i, i+1)
		s.seal(name)
	}
}

func TestHeldTopicIsMergedOnlyOnceItIsReleased(t *testing.T) {
	brokertest.Slow(t, "it takes seconds")
	s := startNode(t)
	s.subscribe("t", "lost", marked)
	s.damage(marked["mark"])
	s.acceptStateLoss("t")
	s.publishSparsely("t", 0, 5)
	brokertest.Eventually(t, "the topic has nothing to do", func() bool {
		return s.open("t").Tick(topic.TickInterval, false) > topic.TickInterval
	})
	if ledgers := s.record("t").Messages.Ledgers; len(ledgers) != 5 {
		t.Fatalf("the held topic has %d ledgers of 5", len(ledgers))
	}
	s.release("t")
	brokertest.Eventually(t, "they are merged", func() bool { return len(s.record("t").Messages.Ledgers) == 1 })
}

func TestUnreadableLedgerHoldsUpNoLaterMerge(t *testing.T) {
	brokertest.Slow(t, "it takes seconds")
	s := startNode(t)
	s.publishSparsely("t", 1000, 1001)
	s.damage(brokertest.Payload(1000))
	s.publishSparsely("t", 0, 15)
	s.open("t")
	brokertest.Eventually(t, "the others are merged", func() bool { return len(s.record("t").Messages.Ledgers) <= 4 })
	if _, err := s.open("t").View().Read(brokertest.Context(t), 0, 1); err == nil || !s.logged("can't rewrite") {
		t.Errorf("the loss is hidden: a read gives %v", err)
	}
}
