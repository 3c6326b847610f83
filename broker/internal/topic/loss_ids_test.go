package topic_test

import (
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/jetstream/msgid"
	"github.com/weir/weir/metadata"
)

func TestTheIDOfALostMessageCanBeUsedAgain(t *testing.T) {
	s := startNode(t, func(n *brokertest.Node) {
		n.Hooks.MessageIDs = msgid.Limits{Guaranteed: 10, Most: 10, SaveBytes: 1}
	})
	got(s.jetStream().CreateStream(brokertest.Context(t), jetstream.StreamConfig{Name: "s"}))
	isDuplicate := func(id string) bool {
		payload := []byte("the message called " + id)
		return got(s.jetStream().Publish(brokertest.Context(t), "s", payload, jetstream.WithMsgID(id))).Duplicate
	}
	for _, id := range []string{"before", "lost", "after"} {
		isDuplicate(id)
	}
	s.seal("s")
	s.damage("the message called lost")
	if len(got(s.Topics.AcceptLoss(brokertest.Context(t), fullName("s"), metadata.MessageLog))) == 0 {
		t.Fatal("nothing is lost")
	}
	if isDuplicate("lost") || !s.logged("their ids may be used again") {
		t.Error("the state log has kept the id of the lost message")
	}
	s.Restart()
	for _, id := range []string{"before", "lost", "after"} {
		if !isDuplicate(id) {
			t.Errorf("%q is stored twice", id)
		}
	}
}
