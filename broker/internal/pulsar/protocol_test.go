package pulsar_test

import (
	"slices"
	"testing"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/pulsar/wire"
)

// These tests cover what the Java and C++ clients rely on, and the Go client doesn't show.

func TestAnswersCarryTheOptionalFieldsThatClientsNeed(t *testing.T) {
	t.Parallel()
	n := brokertest.Start(t)
	r := dial(t, n)
	r.send(wire.TypeConnect, &wire.Connect{ClientVersion: new("future"), Protocol: new(int32(99))})
	var connected wire.Connected
	r.expect(wire.TypeConnected, &connected)
	if connected.GetProtocol() != 21 || connected.GetMaxMessageSize() != 5<<20 || !connected.Features.GetPartitionsWithoutCreation() {
		t.Errorf("got %v", &connected)
	}

	for _, mayCreate := range []bool{true, false} {
		var answer wire.PartitionsAnswer
		r.send(wire.TypePartitions, &wire.Partitions{Topic: new("t"), Request: request, MayCreate: &mayCreate})
		r.expect(wire.TypePartitionsAnswer, &answer)
		if answer.Count == nil || answer.Failed == nil || *answer.Failed == mayCreate || !mayCreate && answer.GetCode() != wire.Code_NoSuchTopic {
			t.Errorf("may create: %v; got %v", mayCreate, &answer)
		}
	}

	opened := r.openProducer(producerRequest("t", 0))
	if opened.SchemaVersion == nil || len(opened.SchemaVersion) != 0 || opened.GetLastSequenceId() != -1 || opened.GetName() == "" {
		t.Errorf("got %v", opened)
	}
	if again := r.openProducer(producerRequest("t", 0)); again.GetName() != opened.GetName() {
		t.Errorf("a repeated id made a new producer: %v", again)
	}
	r.send(wire.TypeOpenProducer, producerRequest("other", 0))
	r.expectFailure(wire.Code_NotAllowed, "in use")

	r.subscribe(subscription("t", 0, wire.Subscribe_Exclusive))
	r.subscribe(subscription("t", 0, wire.Subscribe_Exclusive))
	lastID := func() *wire.LastIDAnswer {
		answer := new(wire.LastIDAnswer)
		r.send(wire.TypeLastID, &wire.AboutConsumer{Consumer: new(uint64(0)), Request: request})
		r.expect(wire.TypeLastIDAnswer, answer)
		return answer
	}
	if empty := lastID(); empty.Last.GetLedger() != -1 || empty.Last.GetEntry() != -1 ||
		empty.AckedThrough.GetLedger() <= 0 || empty.AckedThrough.GetEntry() != -1 {
		t.Errorf("empty topic: %v", empty)
	}
	fill(t, n, "t", 2, batch(3, 1))
	if last := lastID().Last; last.GetEntry() != 3 || last.GetBatchIndex() != 2 {
		t.Errorf("last id %v", last)
	}

	r.flow(0, 2)
	r.delivery()
	var stats wire.ConsumerStatsAnswer
	r.send(wire.TypeConsumerStats, &wire.ConsumerStats{Consumer: new(uint64(0)), Request: request})
	r.expect(wire.TypeConsumerStatsAnswer, &stats)
	if stats.GetBacklog() != 6 || stats.GetUnacked() != 3 || stats.GetPermits() != 0 || stats.GetSharing() != "Exclusive" {
		t.Errorf("stats %v", &stats)
	}
}

func TestRedeliveryCarriesTheMaskAndTheEpoch(t *testing.T) {
	t.Parallel()
	n := brokertest.Start(t)
	fill(t, n, "t-partition-3", 1, batch(4, 1))
	r := connect(t, n)
	r.subscribe(subscription("t-partition-3", 0, wire.Subscribe_Exclusive))
	r.flow(0, 100)
	first := r.delivery()
	if first.epoch != nil || first.unacked != nil || first.id.GetPartition() != 3 || first.id.BatchIndex != nil {
		t.Fatalf("first delivery %+v", first)
	}
	for _, mask := range []uint64{0b1110, 0b1011} {
		first.id.Unacked = []uint64{mask}
		if answer := r.ack(0, first.id); answer.Code != nil {
			t.Fatal(answer)
		}
	}
	r.send(wire.TypeRedeliver, &wire.Redeliver{Consumer: new(uint64(0)), Epoch: new(uint64(1))})
	if again := r.delivery(); again.epoch == nil || *again.epoch != 1 || !slices.Equal(again.unacked, []uint64{0b1010}) {
		t.Fatalf("second delivery %+v", again)
	}
}

// The Go client empties its queue before every SUBSCRIBE, and may send one while it is attached.
func TestARepeatedSubscribeDeliversAgain(t *testing.T) {
	t.Parallel()
	n := brokertest.Start(t)
	fill(t, n, "t", 1, batch(4, 1))
	r := connect(t, n)
	for range 2 {
		r.subscribe(subscription("t", 0, wire.Subscribe_Exclusive))
		r.sync()
		r.flow(0, 100)
		if got := r.delivery(); got.id.GetEntry() != 0 {
			t.Fatalf("delivery %+v", got)
		}
	}
}

func TestSeekClosesTheConsumerAndThenSucceeds(t *testing.T) {
	t.Parallel()
	n := brokertest.Start(t)
	fill(t, n, "t", 2, batch(4, 1))
	r := connect(t, n)
	r.subscribe(subscription("t", 0, wire.Subscribe_Exclusive))
	r.flow(0, 8)
	r.delivery()
	target := r.delivery().id
	target.Unacked = []uint64{0b1100} // how Java names the third message
	r.send(wire.TypeSeek, &wire.Seek{Consumer: new(uint64(0)), Request: request, Position: target})
	r.next(wire.TypeCloseConsumer)
	r.next(wire.TypeSuccess)
	r.subscribe(subscription("t", 0, wire.Subscribe_Exclusive))
	r.flow(0, 8)
	if d := r.delivery(); d.id.GetEntry() != 4 || !slices.Equal(d.unacked, target.Unacked) {
		t.Fatalf("delivery %+v", d)
	}
}

func TestFailoverConsumersHearWhoIsActiveAfterTheirSuccess(t *testing.T) {
	t.Parallel()
	n := brokertest.Start(t)
	join := func(name string) *raw {
		r, s := connect(t, n), subscription("t", 0, wire.Subscribe_Failover)
		s.Name = &name
		r.subscribe(s)
		return r
	}
	expectActive := func(r *raw, want bool) {
		t.Helper()
		var notice wire.Notice
		if r.expect(wire.TypeActiveChange, &notice); notice.GetActive() != want {
			t.Fatalf("active: %v, want %v", notice.GetActive(), want)
		}
	}
	a := join("a")
	expectActive(a, true)
	b := join("b")
	expectActive(b, false)
	a.socket.Close()
	expectActive(b, true)
}

func TestOnlyJavaHearsOfTheEndOfATopic(t *testing.T) {
	t.Parallel()
	n := brokertest.Start(t)
	java, other := connectAs(t, n, "Pulsar-Java-v4.0.0"), connectAs(t, n, "Pulsar-CPP-v3.7.0")
	java.subscribe(subscription("t", 0, wire.Subscribe_Shared))
	other.subscribe(subscription("t", 0, wire.Subscribe_Shared))
	other.openProducer(producerRequest("t", 0))
	_, err := openTopic(t, n, "t").Terminate(brokertest.Context(t))
	must(t, err)
	java.next(wire.TypeEndOfTopic)

	other.next(wire.TypeCloseProducer)
	other.write(sendFrame(0, 0, batch(1, 1))) // as if it had been on its way
	other.send(wire.TypeOpenProducer, producerRequest("t", 0))
	other.expectFailure(wire.Code_Terminated, "terminated")
}

func TestCloseOfAProducerFollowsItsReceipts(t *testing.T) {
	t.Parallel()
	r := connect(t, brokertest.Start(t))
	r.openProducer(producerRequest("t", 0))
	r.write(slices.Concat(slices.Repeat(sendFrame(0, 0, batch(1, 1)), 50),
		wire.Encode(wire.TypeCloseProducer, &wire.Close{Id: new(uint64(0)), Request: request})))
	for range 50 {
		r.next(wire.TypeReceipt)
	}
	r.next(wire.TypeSuccess)
}

func TestAccessModes(t *testing.T) {
	t.Parallel()
	n := brokertest.Start(t)
	with := func(id uint64, access wire.OpenProducer_Access) *wire.OpenProducer {
		open := producerRequest("t", id)
		open.Access = &access
		return open
	}
	closeProducer := func(r *raw, id uint64) { r.send(wire.TypeCloseProducer, &wire.Close{Id: &id, Request: request}) }
	a, b := connect(t, n), connect(t, n)
	first := a.openProducer(with(0, wire.OpenProducer_Exclusive))

	if b.openProducer(with(0, wire.OpenProducer_WaitForExclusive)).GetReady() {
		t.Fatal("ready beside an exclusive producer")
	}
	b.sync() // The wait doesn't hold the connection up, and a close ends it.
	closeProducer(b, 0)
	b.next(wire.TypeFailure)
	b.next(wire.TypeSuccess)

	b.openProducer(with(1, wire.OpenProducer_WaitForExclusive))
	closeProducer(a, 0)
	a.next(wire.TypeSuccess)
	var second wire.ProducerOpened
	if b.expect(wire.TypeProducerOpened, &second); !second.GetReady() || second.GetRequest() != *request || second.GetTopicEpoch() <= first.GetTopicEpoch() {
		t.Fatalf("first %v, second %v", first, &second)
	}

	a.openProducer(with(1, wire.OpenProducer_Fencing))
	b.next(wire.TypeCloseProducer)
	back := with(1, wire.OpenProducer_WaitForExclusive)
	back.TopicEpoch = second.TopicEpoch
	b.send(wire.TypeOpenProducer, back)
	b.expectFailure(wire.Code_ProducerFenced, "")
}

func TestExclusiveConsumerKeepsItsPlaceOnlyWhileItAnswers(t *testing.T) {
	t.Parallel()
	n := brokertest.Start(t)
	holder, rival := connect(t, n), connect(t, n)
	holder.subscribe(subscription("t", 0, wire.Subscribe_Exclusive))

	rival.send(wire.TypeSubscribe, subscription("t", 0, wire.Subscribe_Exclusive))
	holder.next(wire.TypePing)
	holder.send(wire.TypePong, &wire.Empty{})
	rival.expectFailure(wire.Code_ConsumerBusy, "")

	rival.subscribe(subscription("t", 0, wire.Subscribe_Exclusive))
	holder.next(wire.TypeCloseConsumer)
}
