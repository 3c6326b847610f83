package topic_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/metadata"
)

// stampError returns how far the stamp of a message that was stored just now is from the true time.
func (s testNode) stampError(name string, sequence int64) time.Duration {
	return time.Since(got(s.open(name).View().Read(brokertest.Context(s.t), sequence, 1))[0].Time()).Abs()
}

func TestNodeWithAWrongClockUsesTheTimeOfItsPeers(t *testing.T) {
	brokertest.Slow(t, "it waits for timers that take seconds")
	nodes, cluster := newNodes(t, 3)
	s := nodes[0]
	s.setClock(year)
	cluster.Start()
	s.moveTo("t")
	s.subscribe("t", "s", nil)
	s.setPolicies("t",
		metadata.Policies{TTL: new(time.Hour), Retention: &metadata.Retention{Age: time.Hour, Bytes: -1}})
	for i, skew := range []time.Duration{year, -year, 0, 3 * time.Minute, year} {
		s.setClock(skew)
		s.publish("t", i, i+1)
		if off := s.stampError("t", int64(i)); off > time.Minute {
			t.Fatalf("with a clock that is off by %v, the stamp is off by %v", skew, off)
		}
		for _, witness := range nodes {
			brokertest.Eventually(t, "status shows the one wrong clock", func() bool {
				status := witness.Balancer.Status().Nodes
				return (time.Duration(status[0].ClockSkew)*time.Second-skew).Abs() < 5*time.Second &&
					status[1].ClockSkew == 0 && status[2].ClockSkew == 0
			})
		}
	}
	if !s.logged("clock is far from") || nodes[1].logged("clock is far from") {
		t.Error("the warning is missing, or is on the wrong node")
	}
	s.Restart()
	s.moveTo("t")
	s.maintain("t", false)
	if s.backlog("t", "s") != 5 {
		t.Errorf("a start with a clock a year ahead has left %d of 5 messages", s.backlog("t", "s"))
	}

	client := brokertest.PulsarClient(t, s.PulsarURL())
	consumer := brokertest.Consumer(t, client,
		pulsar.ConsumerOptions{Topic: "t", SubscriptionName: "s", Type: pulsar.Shared})
	producer := brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: "t"})
	got(producer.Send(brokertest.Context(t),
		&pulsar.ProducerMessage{Payload: []byte("tomorrow"), DeliverAfter: 24 * time.Hour}))
	brokertest.Publish(t, producer, 5, 6)
	brokertest.Expect(t, consumer, 0, 6)
}

func TestNoClockIsSentAtVersion1(t *testing.T) {
	brokertest.Slow(t, "it takes seconds")
	nodes, cluster := newNodes(t, 3, brokertest.AtVersion1)
	nodes[0].setClock(year)
	cluster.Start()
	skew := func() int64 { return nodes[1].Balancer.Status().Nodes[0].ClockSkew }
	if skew() != 0 {
		t.Fatal("a peer's clock is known at version 1")
	}
	cluster.Upgrade()
	brokertest.Eventually(t, "the skew is seen", func() bool { return skew() > 0 })
}

func TestTopicRecoversFromAStampThatIsAYearAhead(t *testing.T) {
	brokertest.Slow(t, "it waits for timers that take seconds")
	for _, restart := range []bool{false, true} {
		t.Run(fmt.Sprint("restart ", restart), func(t *testing.T) {
			brokertest.AtEachVersion(t, func(t *testing.T, version brokertest.Option) {
				s := startNode(t, version)
				ctx := brokertest.Context(t)
				s.subscribe("t", "s", nil)
				s.subscribe("idle", "s", nil)
				s.publish("t", 0, 1)
				s.setClock(year)
				s.publish("t", 1, 2)
				s.publish("idle", 0, 1)
				s.setClock(0)
				if restart {
					s.Restart()
				}
				s.publish("t", 2, 4)
				if off := s.stampError("t", 2); off > time.Minute {
					t.Fatalf("the next stamp is off by %v", off)
				}
				s.seal("t")
				client := brokertest.PulsarClient(t, s.PulsarURL())
				producer := brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: "t"})
				at := time.Now().Truncate(time.Millisecond).Add(time.Millisecond)
				time.Sleep(time.Until(at))
				got(producer.Send(ctx, &pulsar.ProducerMessage{Payload: []byte(brokertest.Payload(4)),
					DeliverAfter: 100 * time.Millisecond}))
				s.must(s.open("t").Expire(ctx, "s", at))
				if id := got(s.open("t").View().Find(ctx, at)); id.Entry != 4 || s.backlog("t", "s") != 1 {
					t.Errorf("a search by time finds entry %d, want 4, and leaves a backlog of %d, want 1", id.Entry,
						s.backlog("t", "s"))
				}
				brokertest.Expect(t, brokertest.Consumer(t, client,
					pulsar.ConsumerOptions{Topic: "t", SubscriptionName: "s", Type: pulsar.Shared}), 4, 5)
				client.Close()

				s.setPolicies("idle", metadata.Policies{TTL: new(time.Hour)})
				s.maintain("idle", false)
				if s.backlog("idle", "s") != 1 {
					t.Error("a message from the future has expired early")
				}
				for _, name := range []string{"t", "idle"} {
					s.seal(name)
					s.setPolicies(name, metadata.Policies{TTL: new(time.Second),
						Retention: &metadata.Retention{Age: time.Second, Bytes: -1}})
				}
				for _, name := range []string{"t", "idle"} {
					brokertest.Eventually(t, "all of "+name+" has expired", func() bool {
						return s.open(name).Stats().Messages == 0
					})
				}
			})
		})
	}
}

func TestJumpsOfALoneNodesClockRemoveNothingEarly(t *testing.T) {
	s := startNode(t)
	js := s.jetStream()
	s.open("retention")
	s.subscribe("ttl", "s", nil)
	s.setPolicies("ttl", metadata.Policies{TTL: new(time.Hour)})
	got(js.CreateStream(brokertest.Context(t), jetstream.StreamConfig{Name: "max-age", MaxAge: time.Hour}))
	// The first messages are stamped a year behind, so they look old from then on.
	for i, skew := range []time.Duration{-year, 0, year, 0} {
		s.setClock(skew)
		for _, name := range []string{"retention", "ttl", "max-age"} {
			s.publish(name, i, i+1)
			s.seal(name)
			if left := s.maintain(name, false); left != int64(i+1) || s.hasExpired(name) {
				t.Fatalf("with the clock off by %v, %s keeps %d of %d messages, or has expired some", skew, name, left,
					i+1)
			}
		}
	}
	if !s.logged("clock has jumped") {
		t.Error("no jump is logged")
	}
}

func (s testNode) isDuplicate(js jetstream.JetStream, id string) bool {
	return got(js.Publish(brokertest.Context(s.t), "s", nil, jetstream.WithMsgID(id))).Duplicate
}

func TestResendIsStoredOnceAcrossAFailoverWithAWrongClock(t *testing.T) {
	brokertest.Slow(t, "it starts several clusters")
	const off = 3 * time.Minute
	for name, skews := range map[string][2]time.Duration{
		"old owner behind": {-off, 0}, "old owner ahead": {off, 0},
		"new owner behind": {0, -off}, "new owner ahead": {0, off},
	} {
		t.Run(name, func(t *testing.T) {
			brokertest.AtEachVersion(t, func(t *testing.T, version brokertest.Option) {
				nodes, cluster := newNodes(t, 3, version)
				old, next := nodes[0], nodes[1]
				old.setClock(skews[0])
				next.setClock(skews[1])
				cluster.Start()
				old.moveTo("s")
				js := old.jetStream()
				// The limit removes the first message, so only the duplicate window keeps its ledger.
				got(js.CreateStream(brokertest.Context(t), jetstream.StreamConfig{Name: "s", MaxMsgs: 1}))
				old.isDuplicate(js, "first")
				old.seal("s")
				old.isDuplicate(js, "last")
				old.maintain("s", false)
				brokertest.Eventually(t, "the next owner's store has both entries", func() bool {
					return next.hasMessages("s")
				})
				old.Kill()
				waitForOwner(nodes[1:], "s")
				next.moveTo("s")
				next.maintain("s", false)
				js = next.jetStream()
				duplicates := []bool{next.isDuplicate(js, "first"), next.isDuplicate(js, "last"),
					next.isDuplicate(js, "new")}
				if !slices.Equal(duplicates, []bool{true, true, false}) {
					t.Errorf("of two resends and a new id, the duplicates are %v", duplicates)
				}
			})
		})
	}
}

// hasMessages reports whether the node's store has the first entry of each of a topic's message ledgers.
func (s testNode) hasMessages(name string) bool {
	return !slices.ContainsFunc(s.record(name).Messages.Ledgers, func(l metadata.Ledger) bool {
		answer := make(chan store.Response, 1)
		s.Store.Do(store.Request{Op: store.OpRead, Store: s.Store.Identity(), Ledger: l.ID}, func(r store.Response) {
			answer <- r
		})
		return (<-answer).Status != store.OK
	})
}

func TestIDIsStoredAgainAfterItsWindowAcrossAFailover(t *testing.T) {
	brokertest.Slow(t, "it starts several clusters")
	brokertest.AtEachVersion(t, func(t *testing.T, version brokertest.Option) {
		const window = time.Second
		nodes, cluster := newNodes(t, 3, version)
		cluster.Start()
		old := nodes[0]
		old.moveTo("s")
		js := old.jetStream()
		got(js.CreateStream(brokertest.Context(t), jetstream.StreamConfig{Name: "s", Duplicates: window}))
		old.isDuplicate(js, "id")
		brokertest.Eventually(t, "all stores have the entry", func() bool {
			return nodes[1].hasMessages("s") && nodes[2].hasMessages("s")
		})
		windowEnd := time.Now().Add(window)
		old.Kill()
		next := waitForOwner(nodes[1:], "s")
		time.Sleep(time.Until(windowEnd))
		if next.isDuplicate(next.jetStream(), "id") {
			t.Error("the id was dropped after its window")
		}
	})
}

func TestJumpOfTheClockDoesNotMoveTheDuplicateWindow(t *testing.T) {
	s := startNode(t)
	js := s.jetStream()
	got(js.CreateStream(brokertest.Context(t), jetstream.StreamConfig{Name: "s"}))
	s.isDuplicate(js, "id")
	for _, skew := range []time.Duration{3 * time.Minute, -3 * time.Minute} {
		s.setClock(skew)
		inMemory := s.isDuplicate(js, "id")
		s.seal("s")
		if afterLoad := s.isDuplicate(js, "id"); !inMemory || !afterLoad {
			t.Errorf("after a jump to %v a resend is a duplicate: %v, and after a load: %v", skew, inMemory, afterLoad)
		}
	}
}

func TestAckCountsForAMessageFromTheFuture(t *testing.T) {
	s := startNode(t)
	ctx, js := brokertest.Context(t), s.jetStream()
	got(js.CreateStream(ctx, jetstream.StreamConfig{Name: "s"}))
	worker := got(js.CreateConsumer(ctx, "s", jetstream.ConsumerConfig{Durable: "worker"}))
	s.setClock(time.Hour)
	got(js.Publish(ctx, "s", nil))
	job := got(worker.Next())
	s.setClock(0)
	s.seal("s")
	s.must(job.DoubleAck(ctx))
	if backlog := s.backlog("s", "worker"); backlog != 0 {
		t.Errorf("after a confirmed ack the backlog is %d", backlog)
	}
}
