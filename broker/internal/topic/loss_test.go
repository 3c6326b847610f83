package topic_test

import (
	"fmt"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/metadata"
)

// sendID sends one message to topic t under a producer name, and reports whether it was stored.
func (s testNode) sendID(name string, id int64) bool {
	client := brokertest.PulsarClient(s.t, s.PulsarURL())
	defer client.Close()
	p := brokertest.Producer(s.t, client, pulsar.ProducerOptions{Topic: "t", Name: name, DisableBatching: true})
	m := &pulsar.ProducerMessage{Payload: fmt.Appendf(nil, "message %d of %s", id, name), SequenceID: &id}
	return got(p.Send(brokertest.Context(s.t), m)).EntryID() >= 0
}

func TestMessagesOfAnAcceptedLossCanBeSentAgain(t *testing.T) {
	brokertest.Slow(t, "it restarts nodes many times")
	brokertest.AtEachVersion(t, func(t *testing.T, version brokertest.Option) {
		s := startNode(t, version)
		s.open("t")
		s.setPolicies("t", metadata.Policies{Deduplication: new(true)})
		s.sendID("earlier", 0)
		for id := range int64(3) {
			s.sendID("p", id)
		}
		for _, lost := range []int64{2, 1} { // The second loss widens the first one's gap.
			s.seal("t")
			s.damage(fmt.Sprintf("message %d of p", lost))
			if len(got(s.Topics.AcceptLoss(brokertest.Context(t), fullName("t"), metadata.MessageLog))) == 0 {
				t.Fatal("nothing is lost")
			}
			if !s.sendID("p", lost) {
				t.Fatalf("lost message %d got a receipt, and was not stored", lost)
			}
			if s.sendID("earlier", 0) {
				t.Error("a producer that has lost nothing had a message stored twice")
			}
			// A loss makes the topic forget only once.
			for _, reload := range []func(){s.Restart, func() { s.seal("t") }} {
				reload()
				if s.sendID("p", lost) {
					t.Fatalf("message %d was stored twice after the loss", lost)
				}
			}
		}
	})
}
