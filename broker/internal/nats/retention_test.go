package nats_test

import (
	"fmt"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/broker/internal/brokertest"
)

var retentionScenarios = []scenario{
	{"interest-anywhere", func(r *fixture, name string) {
		s := r.stream(name, streamConfig{Retention: jetstream.InterestPolicy})
		a := r.consumer(s, consumerConfig{Durable: "a", FilterSubject: name + ".a"})
		both := r.consumer(s, consumerConfig{Durable: "both", FilterSubjects: []string{name + ".a", name + ".b"}})
		for i, suffix := range []string{".a", ".c", ".b", ".a", ".c", ".b"} {
			r.publish(name+suffix, i, i+1)
		}
		r.equal("what no filter takes", r.state(s), "4 in 1..6")
		r.doubleAck(r.fetch(both, 4)[1:]...)
		r.waitForState(s, "2 in 1..6")
		r.equal("what nobody wants", code(s.GetMsg(r.Context(), 3)), 10037)

		late := r.consumer(s, consumerConfig{Durable: "late"})
		r.equal("pending", late.CachedInfo().NumPending, 2)
		got := r.fetch(late, 2)
		r.equal("what is left", sequences(got), "[1 4]")
		r.doubleAck(got[1], r.fetch(a, 2)[1])
		r.waitForState(s, "1 in 1..6")
	}},
	{"interest-given-up", func(r *fixture, name string) {
		s := r.stream(name, streamConfig{Retention: jetstream.InterestPolicy})
		c := r.consumer(s, consumerConfig{Durable: "c", MaxDeliver: 1})
		r.publish(name+".a", 0, 3)
		got := r.fetch(c, 3)
		r.ok(got[0].Nak())
		r.doubleAck(got[1:]...)
		r.expectNothing(c)
		r.waitForState(s, "1 in 1..3")
		r.ok(s.DeleteConsumer(r.Context(), "c"))
		r.waitForState(s, "0 in 4..3")
	}},
	{"interest-ack-all", func(r *fixture, name string) {
		s := r.stream(name, streamConfig{Retention: jetstream.InterestPolicy})
		c := r.consumer(s, consumerConfig{Durable: "c", AckPolicy: jetstream.AckAllPolicy, FilterSubject: name + ".a"})
		r.publish(name+".a", 0, 3)
		r.publish(name+".b", 0, 3)
		got := r.fetch(c, 3)
		r.expectNothing(c) // Passing what is removed must not acknowledge what lies before it.
		r.equal("with nothing acknowledged", r.state(s), "3 in 1..6")
		r.doubleAck(got[1])
		r.waitForState(s, "1 in 3..6")
	}},
}

func TestRemovalsSurviveAMoveAFailoverAndAnUpgrade(t *testing.T) {
	brokertest.Slow(t, "fails a cluster over")
	t.Parallel()
	for _, version := range []int{1, 2} {
		t.Run(fmt.Sprint("version ", version), func(t *testing.T) {
			t.Parallel()
			var options []brokertest.Option
			if version == 1 {
				options = append(options, brokertest.AtVersion1)
			}
			cluster := brokertest.StartCluster(t, 3, options...)
			r := connect(t, cluster[0].NATSURL())
			kinds := map[string]jetstream.RetentionPolicy{"q": jetstream.WorkQueuePolicy, "i": jetstream.InterestPolicy}
			for name, retention := range kinds {
				config := consumerConfig{Durable: "c", FilterSubject: name + ".a"}
				if name == "q" || version == 2 {
					config.MaxDeliver = 1
				}
				c := r.consumer(r.stream(name, streamConfig{Retention: retention}), config)
				r.publish(name+".a", 0, 6)
				got := r.fetch(c, 6)
				r.ok(got[1].Nak())
				r.doubleAck(got[0], got[2], got[3], got[5])
			}
			check := func(node *brokertest.Node) {
				t.Helper()
				r := connect(t, node.NATSURL())
				for name := range kinds {
					r.eventually("stream "+name, func() any {
						s, err := r.js.Stream(r.Context(), name)
						if err != nil {
							return err
						}
						state := s.CachedInfo().State
						return fmt.Sprint(state.Msgs, state.FirstSeq, code(s.GetMsg(r.Context(), 3)))
					}, "2 2 10037")
				}
			}
			check(cluster[0])
			for name := range kinds {
				cluster[2].Own(string(topicOf(name)))
			}
			check(cluster[0])
			cluster[2].Kill()
			check(cluster[0])
			cluster[2].Restart()
			if version == 1 {
				cluster.Upgrade()
				check(cluster[0])
			}
			for _, node := range cluster {
				node.Restart()
			}
			check(cluster[0])
		})
	}
}

func TestPulsarSubscriptionHoldsWhatAWorkQueueHasDone(t *testing.T) {
	t.Parallel()
	node := brokertest.Start(t)
	r := connect(t, node.NATSURL())
	s := r.stream("q", streamConfig{Retention: jetstream.WorkQueuePolicy})
	client := brokertest.PulsarClient(t, node.PulsarURL())
	options := pulsar.ConsumerOptions{Topic: "q", SubscriptionName: "audit"}
	brokertest.Consumer(t, client, options).Close()
	r.publish("q.a", 0, 4)
	r.doubleAck(r.fetch(r.consumer(s, consumerConfig{Durable: "c"}), 4)[1:]...)
	r.restart(node)
	r.equal("held for Pulsar", r.state(s), "4 in 1..4")
	r.ok(s.DeleteConsumer(r.Context(), "c"))
	again := r.consumer(s, consumerConfig{Durable: "again"})
	r.equal("what is left to do", sequences(r.drain(again.FetchNoWait(10))), "[1]")

	audit := brokertest.Consumer(t, client, options)
	for range 4 {
		r.ok(audit.Ack(must(audit.Receive(r.Context()))))
	}
	r.waitForState(s, "1 in 1..4")

	// A reader gets only what is left, and then knows that there is no more.
	reader := must(client.CreateReader(pulsar.ReaderOptions{Topic: "q", StartMessageID: pulsar.EarliestMessageID()}))
	defer reader.Close()
	r.equal("the first", string(must(reader.Next(r.Context())).Payload()), brokertest.Payload(0))
	r.equal("whether there is more", reader.HasNext(), false)
}
