package pulsar_test

import (
	"testing"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/pulsar/wire"
)

// startDuplicates gives two connections to a relaying node, and a consumer to subscribe on both.
func startDuplicates(
	t *testing.T, sharing wire.CommandSubscribe_SubType,
) (n *brokertest.Node, first, second *raw, s *wire.CommandSubscribe) {
	t.Helper()
	n = brokertest.Start(t, func(n *brokertest.Node) { n.Config.Relay = true })
	s = subscription("t", 1, sharing)
	s.ConsumerName = new("c")
	return n, connect(t, n), connect(t, n), s
}

func TestWhatAConsumerHeldOnItsFirstConnectionComesOnItsSecond(t *testing.T) {
	t.Parallel()
	for _, sharing := range []wire.CommandSubscribe_SubType{
		wire.CommandSubscribe_Shared, wire.CommandSubscribe_Key_Shared, wire.CommandSubscribe_Failover,
	} {
		t.Run(sharing.String(), func(t *testing.T) {
			t.Parallel()
			n, first, second, s := startDuplicates(t, sharing)
			attach := func(r *raw) *wire.MessageIdData {
				r.subscribe(s)
				if sharing == wire.CommandSubscribe_Failover {
					r.next(wire.TypeActiveConsumerChange)
				}
				r.flow(1, 10)
				return r.delivery().id
			}
			fill(t, n, "t", 1, batch(1, 1))
			if held, again := attach(first), attach(second); again.GetEntryId() != held.GetEntryId() {
				t.Fatalf("got %v; want %v", again, held)
			}
			first.sync() // a close would make the client subscribe a third time
		})
	}
}

func TestAnIdleDuplicateAttachmentKeepsNothingThatComesLater(t *testing.T) {
	t.Parallel()
	n, first, second, s := startDuplicates(t, wire.CommandSubscribe_Shared)
	first.subscribe(s)
	first.flow(1, 10)
	first.sync()
	second.subscribe(s)
	fill(t, n, "t", 1, batch(1, 1))
	first.delivery()
	second.flow(1, 10)
	second.delivery()
}

func TestADetachedConsumerOfAnotherClientIsBroughtBack(t *testing.T) {
	t.Parallel()
	for name, sign := range map[string]func(first, second *raw){
		"it speaks":            func(first, _ *raw) { first.flow(1, 1) },
		"the later one leaves": func(_, second *raw) { second.socket.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			_, first, second, s := startDuplicates(t, wire.CommandSubscribe_Shared)
			first.subscribe(s)
			second.subscribe(s)
			sign(first, second)
			first.next(wire.TypeCloseConsumer)
		})
	}
}

func TestTwoClientsThatLookTheSameEndUpBothAttached(t *testing.T) {
	t.Parallel()
	n, first, second, s := startDuplicates(t, wire.CommandSubscribe_Shared)
	first.subscribe(s)
	second.subscribe(s)
	for range 3 {
		first.flow(1, 1)
		first.next(wire.TypeCloseConsumer)
		first.subscribe(s)
		first, second = second, first
	}
	if got := openTopic(t, n, "t").Stats().Subscriptions[0].Consumers; len(got) != 2 {
		t.Fatalf("%d consumers are attached; want 2", len(got))
	}
}

func TestAnExclusiveConsumerGivesWayToItsDuplicateOnlyAfterASilence(t *testing.T) {
	brokertest.Slow(t, "it waits for timers that take seconds")
	t.Parallel()
	n, first, second, s := startDuplicates(t, wire.CommandSubscribe_Exclusive)
	fill(t, n, "t", 1, batch(1, 1))
	first.subscribe(s)
	first.flow(1, 10)
	first.delivery()
	go func() { // its connection lives
		for f, err := first.in.Next(1 << 20); err == nil && f.Type == wire.TypePing; f, err = first.in.Next(1 << 20) {
			_, _ = first.socket.Write(wire.Encode(wire.TypePong, &wire.CommandPong{}))
		}
	}()

	stranger := subscription("t", 1, wire.CommandSubscribe_Exclusive)
	stranger.ConsumerName = new("someone else")
	second.send(wire.TypeSubscribe, stranger)
	second.expectFailure(wire.ServerError_ConsumerBusy, "already has a consumer")
	second.send(wire.TypeSubscribe, s)
	second.expectFailure(wire.ServerError_ServiceNotReady, "on another connection")

	brokertest.Eventually(t, "the second consumer is attached", func() bool {
		second.send(wire.TypeSubscribe, s)
		f, err := second.in.Next(1 << 20)
		must(t, err)
		return f.Type == wire.TypeSuccess
	})
	second.flow(1, 10)
	second.delivery()
}

// reconnecting is a producer's request after that many broken connections.
func reconnecting(id, attempt uint64, namedByUser bool) *wire.CommandProducer {
	r := producerRequest("t", id)
	r.ProducerName, r.UserProvidedProducerName, r.Epoch = new("p"), &namedByUser, &attempt
	return r
}

func TestAProducerThatReconnectsTwiceReplacesItselfQuietly(t *testing.T) {
	t.Parallel()
	for name, namedByUser := range map[string]bool{"its user's name": true, "a name made up": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			_, first, second, _ := startDuplicates(t, wire.CommandSubscribe_Shared)
			publish := func(r *raw, sequenceID uint64, answer wire.Type) {
				t.Helper()
				r.write(sendFrame(1, sequenceID, batch(1, 1)))
				r.next(answer)
			}
			first.openProducer(reconnecting(1, 1, namedByUser))
			second.openProducer(reconnecting(1, 2, namedByUser))
			first.sync() // a close would make the client reconnect again, and so on for ever

			first.openProducer(reconnecting(1, 3, namedByUser))
			publish(first, 0, wire.TypeSendReceipt)
			publish(second, 1, wire.TypeCloseProducer)
		})
	}
}

func TestAProducerKeepsItsNameFromOthers(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		relay         bool
		holder, rival *wire.CommandProducer
	}{
		"without relay":             {false, reconnecting(1, 1, true), reconnecting(1, 2, true)},
		"of another id":             {true, reconnecting(1, 1, true), reconnecting(2, 2, true)},
		"of no later attempt":       {true, reconnecting(1, 1, true), reconnecting(1, 1, true)},
		"while it never reconnects": {true, reconnecting(1, 0, true), reconnecting(1, 2, true)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := brokertest.Start(t, func(n *brokertest.Node) { n.Config.Relay = tc.relay })
			holder, rival := connect(t, n), connect(t, n)
			holder.openProducer(tc.holder)
			rival.send(wire.TypeProducer, tc.rival)
			holder.next(wire.TypePing)
			holder.send(wire.TypePong, &wire.CommandPong{})
			rival.expectFailure(wire.ServerError_ProducerBusy, "is connected")
		})
	}
}
