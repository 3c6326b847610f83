package nats_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/broker/internal/brokertest"
)

type consumerConfig = jetstream.ConsumerConfig

func (r *fixture) progress(c jetstream.Consumer) any {
	i := must(c.Info(r.Context()))
	return fmt.Sprintf("delivered %d/%d, floor %d, out %d, again %d, pending %d",
		i.Delivered.Consumer, i.Delivered.Stream, i.AckFloor.Stream, i.NumAckPending, i.NumRedelivered, i.NumPending)
}

func (r *fixture) waitForPulls(c jetstream.Consumer, want int) {
	r.Helper()
	r.eventually("waiting pulls", func() any { return must(c.Info(r.Context())).NumWaiting }, want)
}

// nextMessage asks again and again. The client skips its next pull if a whole batch is read before
// the goroutine that sent the last one runs on, and looks again only at a new call. A pull that the
// server lost still counts as open, so this hides no fault of the server's.
func nextMessage(messages jetstream.MessagesContext) (m jetstream.Msg, err error) {
	for deadline := time.Now().Add(timeout); ; {
		if m, err = messages.Next(jetstream.NextMaxWait(time.Second)); !errors.Is(err, nats.ErrTimeout) ||
			time.Now().After(deadline) {
			return m, err
		}
	}
}

// expectInOrder takes the messages numbered [from, to) from an iterator.
func (r *fixture) expectInOrder(messages jetstream.MessagesContext, from, to int, each func(jetstream.Msg) error) {
	r.Helper()
	for i := from; i < to; i++ {
		m, err := nextMessage(messages)
		r.ok(err)
		r.equal("payload", string(m.Data()), brokertest.Payload(i))
		r.ok(each(m))
	}
}

func noAck(jetstream.Msg) error { return nil }

var consumerScenarios = []scenario{
	{"consumers", func(r *fixture, name string) {
		s, ctx := r.stream(name, streamConfig{MaxConsumers: 2}), r.Context()
		c := r.consumer(s, consumerConfig{Durable: "a"}).CachedInfo().Config
		r.equal("defaults", []any{c.Name, c.AckWait, c.MaxDeliver, c.MaxAckPending, c.MaxWaiting, c.InactiveThreshold},
			"[a 30s -1 1000 512 0s]")
		r.equal("outcomes", []any{
			code(s.CreateConsumer(ctx, consumerConfig{Durable: "a"})),
			code(s.CreateConsumer(ctx, consumerConfig{Durable: "a", MaxDeliver: 2})),
			code(s.UpdateConsumer(ctx, consumerConfig{Durable: "a", MaxDeliver: 2})),
			code(s.UpdateConsumer(ctx, consumerConfig{Durable: "a", DeliverPolicy: jetstream.DeliverNewPolicy})),
			code(s.UpdateConsumer(ctx, consumerConfig{Durable: "b"})),
			code(s.CreateConsumer(ctx, consumerConfig{
				Durable: "b", FilterSubjects: []string{name + ".a", name + ".*"},
			})),
			code(s.CreateConsumer(ctx, consumerConfig{Durable: "b"})),
			code(s.CreateConsumer(ctx, consumerConfig{Durable: "c"})),
			code(s.DeleteConsumer(ctx, "b")), code(s.DeleteConsumer(ctx, "b")), code(s.Consumer(ctx, "b")),
		}, "[<nil> 10148 <nil> 10012 10149 10138 <nil> 10026 <nil> 10014 10014]")
		var listed []any
		for consumer := range s.ConsumerNames(ctx).Name() {
			listed = append(listed, consumer)
		}
		for info := range s.ListConsumers(ctx).Info() {
			listed = append(listed, info.Config.MaxDeliver)
		}
		r.equal("lists", listed, "[a 2]")
		r.consumer(s, consumerConfig{InactiveThreshold: 300 * time.Millisecond})
		r.eventually("consumers", func() any { return must(s.Info(ctx)).State.Consumers }, 1)
	}},
	{"fetch", func(r *fixture, name string) {
		s := r.stream(name, streamConfig{})
		c := r.consumer(s, consumerConfig{Durable: "c"})
		r.expectNothing(c)
		r.publish(name+".a", 0, 10)
		got := r.fetch(c, 4)
		meta := must(got[2].Metadata())
		r.equal("third", []any{got[2].Subject(), string(got[2].Data()), meta.Stream, meta.Consumer, meta.Sequence,
			meta.NumDelivered, meta.NumPending},
			"[fetch.a message 2 fetch c {3 3} 1 7]")
		r.doubleAck(got[0], got[2])
		r.equal("progress", r.progress(c), "delivered 4/4, floor 1, out 2, again 0, pending 6")
		r.equal("at hand", sequences(r.drain(c.FetchNoWait(100))), span(5, 10))
		r.equal("expired", len(r.drain(c.Fetch(1, jetstream.FetchMaxWait(50*time.Millisecond)))), 0)
		batch, err := c.Fetch(1, jetstream.FetchMaxWait(timeout))
		r.waitForPulls(c, 1)
		r.publish(name+".a", 0, 1)
		r.equal("awaited", sequences(r.drain(batch, err)), "[11]")
		for range 5 {
			must(r.js.Publish(r.Context(), name+".a", make([]byte, 1000)))
		}
		r.equal("by bytes", sequences(r.drain(c.FetchBytes(3800, jetstream.FetchMaxWait(timeout)))), "[12 13 14]")
	}},
	{"consume", func(r *fixture, name string) {
		const count = 5000
		s := r.stream(name, streamConfig{})
		r.publish(name+".a", 0, count)
		for consumer, limit := range map[string]jetstream.PullMessagesOpt{"count": jetstream.PullMaxMessages(77),
			"bytes": jetstream.PullMaxBytes(20_000)} {
			c := r.consumer(s, consumerConfig{Durable: consumer})
			messages := must(c.Messages(limit))
			r.expectInOrder(messages, 0, count, jetstream.Msg.Ack)
			messages.Stop()
			r.eventually("progress", func() any { return r.progress(c) },
				"delivered 5000/5000, floor 5000, out 0, again 0, pending 0")
		}

		c, failed := r.consumer(s,
			consumerConfig{Durable: "doomed", DeliverPolicy: jetstream.DeliverNewPolicy}), make(chan error, 10)
		must(c.Consume(func(jetstream.Msg) {},
			jetstream.ConsumeErrHandler(func(_ jetstream.ConsumeContext, err error) { failed <- err })))
		r.waitForPulls(c, 1)
		r.ok(s.DeleteConsumer(r.Context(), "doomed"))
		r.equal("told of the deletion", errors.Is(<-failed, jetstream.ErrConsumerDeleted), true)
	}},
	{"ordered", func(r *fixture, name string) {
		s := r.stream(name, streamConfig{})
		r.publish(name+".a", 0, 1000)
		messages := must(must(s.OrderedConsumer(r.Context(), jetstream.OrderedConsumerConfig{})).Messages())
		defer messages.Stop()
		r.expectInOrder(messages, 0, 1000, noAck)
		r.publish(name+".a", 1000, 1010)
		r.expectInOrder(messages, 1000, 1010, noAck)
		c := must(s.OrderedConsumer(r.Context(), jetstream.OrderedConsumerConfig{}))
		r.equal("fetches", sequences(append(r.fetch(c, 3), r.fetch(c, 3)...)), span(1, 6))
	}},
	{"older-api", func(r *fixture, name string) {
		js := must(r.nc.JetStream(nats.MaxWait(timeout)))
		must(js.AddStream(&nats.StreamConfig{Name: name, Subjects: []string{name + ".*"}}))
		for _, durable := range []string{"d", ""} {
			s := must(js.PullSubscribe(name+".a", durable, nats.DeliverNew()))
			_, err := s.Fetch(2, nats.MaxWait(50*time.Millisecond))
			r.equal(fmt.Sprint("a timeout: ", err), errors.Is(err, nats.ErrTimeout) ||
				errors.Is(err, context.DeadlineExceeded), true)
			r.eventually("waiting pulls", func() any { return must(s.ConsumerInfo()).NumWaiting }, 0)
			for _, subject := range []string{".a", ".b", ".a"} {
				must(js.Publish(name+subject, []byte(subject)))
			}
			var got []string
			for len(got) < 2 {
				for _, m := range must(s.Fetch(10)) {
					got = append(got, string(m.Data))
					r.ok(m.AckSync())
				}
			}
			r.equal("fetched", got, "[.a .a]")
			r.ok(s.Unsubscribe())
		}
	}},
	{"starts", func(r *fixture, name string) {
		s := r.stream(name, streamConfig{})
		r.publish(name+".a", 0, 3)
		r.publish(name+".b", 3, 6)
		fourth := must(s.GetMsg(r.Context(), 4)).Time
		var consumers []jetstream.Consumer
		for _, config := range []consumerConfig{
			{DeliverPolicy: jetstream.DeliverAllPolicy},
			{DeliverPolicy: jetstream.DeliverLastPolicy},
			{DeliverPolicy: jetstream.DeliverLastPolicy, FilterSubject: name + ".a"},
			{DeliverPolicy: jetstream.DeliverNewPolicy},
			{DeliverPolicy: jetstream.DeliverByStartSequencePolicy, OptStartSeq: 5},
			{DeliverPolicy: jetstream.DeliverByStartTimePolicy, OptStartTime: &fourth},
		} {
			config.InactiveThreshold = time.Hour
			consumers = append(consumers, r.consumer(s, config))
		}
		r.publish(name+".b", 6, 7)
		var firsts []jetstream.Msg
		for _, c := range consumers {
			firsts = append(firsts, r.fetch(c, 1)...)
		}
		r.equal("first sequences", sequences(firsts), "[1 6 3 7 5 4]")
	}},
	{"filters", func(r *fixture, name string) {
		s := r.stream(name, streamConfig{})
		for i := range 12 {
			r.publish(fmt.Sprint(name, ".", i%4), i, i+1)
		}
		r.publish(name+".other", 0, 3000)
		c := r.consumer(s, consumerConfig{Durable: "c", FilterSubjects: []string{name + ".1", name + ".2"}})
		r.equal("pending", c.CachedInfo().NumPending, 6)
		var got []any
		for _, m := range r.fetch(c, 6) {
			got = append(got, must(m.Metadata()).Sequence.Stream, must(m.Metadata()).NumPending)
		}
		r.equal("sequences and pending", got, "[2 5 3 4 6 3 7 2 10 1 11 0]")
		r.expectNothing(c)
		r.equal("another consumer", sequences(r.fetch(r.consumer(s, consumerConfig{Durable: "all"}), 12)), span(1, 12))
	}},
	{"redelivery", func(r *fixture, name string) {
		s := r.stream(name, streamConfig{})
		c := r.consumer(s, consumerConfig{Durable: "c", AckWait: time.Hour, MaxDeliver: 2})
		r.publish(name+".a", 0, 4)
		got := r.fetch(c, 4)
		r.ok(errors.Join(got[0].Term(), got[1].NakWithDelay(time.Hour), got[2].Nak()))
		again := r.fetch(c, 1)
		r.equal("after a nak",
			[]any{must(again[0].Metadata()).Sequence, must(again[0].Metadata()).NumDelivered}, "[{5 3} 2]")
		asked := time.Now()
		r.ok(errors.Join(again[0].Nak(), got[3].NakWithDelay(200*time.Millisecond)))
		r.equal("after a delay",
			[]any{sequences(r.fetch(c, 1)), time.Since(asked) >= 200*time.Millisecond}, "[[4] true]")
		r.expectNothing(c)

		const ackWait = 2 * time.Second
		c = r.consumer(s, consumerConfig{Durable: "timed", AckWait: ackWait, MaxAckPending: 1})
		first := r.fetch(c, 1)[0]
		time.Sleep(ackWait / 20) // so that the wait that starts anew differs from the first
		asked = time.Now()
		r.ok(first.InProgress())
		r.equal("after the ack wait", []any{sequences(r.fetch(c, 1)), time.Since(asked) >= ackWait}, "[[1] true]")
	}},
	{"ack-policies", func(r *fixture, name string) {
		s := r.stream(name, streamConfig{})
		r.publish(name+".a", 0, 10)
		c := r.consumer(s, consumerConfig{Durable: "all", AckPolicy: jetstream.AckAllPolicy, MaxAckPending: 4})
		got := r.fetch(c, 4)
		r.expectNothing(c)
		r.doubleAck(got[2])
		r.equal("progress", r.progress(c), "delivered 4/4, floor 3, out 1, again 0, pending 6")
		r.equal("room for", sequences(r.fetch(c, 3)), "[5 6 7]")
		c = r.consumer(s, consumerConfig{Durable: "none", AckPolicy: jetstream.AckNonePolicy})
		r.fetch(c, 4)
		r.equal("progress", r.progress(c), "delivered 4/4, floor 4, out 0, again 0, pending 6")
	}},
	{"statuses", func(r *fixture, name string) {
		s := r.stream(name, streamConfig{})
		c := r.consumer(s, consumerConfig{Durable: "c", MaxRequestBatch: 10, MaxWaiting: 1, AckWait: time.Hour})
		var inbox *nats.Subscription
		pull := func(consumer, request string) {
			inbox = must(r.nc.SubscribeSync(nats.NewInbox()))
			r.ok(r.nc.PublishRequest("$JS.API.CONSUMER.MSG.NEXT."+name+"."+consumer, inbox.Subject, []byte(request)))
		}
		next := func() string {
			m, err := inbox.NextMsg(timeout)
			if err != nil {
				return err.Error()
			}
			return strings.Join(strings.Fields(fmt.Sprint(string(m.Data), " ", m.Header.Get("Status"), " ",
				m.Header.Get("Description"), " ", m.Header.Get("Nats-Pending-Messages"))), " ")
		}
		for _, c := range [][3]string{
			{"missing", "1", nats.ErrNoResponders.Error()},
			{"c", `{"batch":11}`, "409 Exceeded MaxRequestBatch of 10"},
			{"c", `{"batch":1,"no_wait":true}`, "404 No Messages"},
			{"c", `{"batch":3,"expires":20000000}`, "408 Request Timeout 3"},
			{"c", `{"batch":2,"expires":-1}`, "408 Request Timeout 2"},
			{"c", `{"batch":1,"expires":3600000000000,"idle_heartbeat":20000000}`, "100 Idle Heartbeat"},
		} {
			pull(c[0], c[1])
			r.equal(c[1], next(), c[2])
		}
		abandoned := inbox
		pull("c", "")
		r.equal("a second pull", next(), "409 Exceeded MaxWaiting")
		r.ok(abandoned.Unsubscribe())
		r.publish(name+".a", 0, 2)
		r.waitForPulls(c, 0)
		pull("c", "")
		first := must(inbox.NextMsg(timeout))
		r.equal("not swallowed", string(first.Data), "message 0")
		r.ok(r.nc.PublishRequest(first.Reply, inbox.Subject, []byte("+NXT")))
		r.equal("ack and pull", next(), "message 1")
		r.eventually("progress", func() any { return r.progress(c) },
			"delivered 2/2, floor 1, out 1, again 0, pending 0")
	}},
}
