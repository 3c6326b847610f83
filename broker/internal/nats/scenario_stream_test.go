package nats_test

import (
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

type streamConfig = jetstream.StreamConfig

var streamScenarios = []scenario{
	{"manage", func(r *fixture, name string) {
		ctx := r.Context()
		r.equal("missing", code(r.js.Stream(ctx, name)), 10059)
		r.equal("update of a missing one", code(r.js.UpdateStream(ctx, streamConfig{Name: name})), 10059)
		s := r.stream(name, streamConfig{Description: "d"})
		c := s.CachedInfo().Config
		r.equal("defaults", []any{c.Description, c.Retention, c.Discard, c.MaxMsgs, c.MaxBytes, c.MaxMsgSize,
			c.MaxConsumers, c.Duplicates, c.Replicas, c.Storage},
			"[d Limits DiscardOld -1 -1 -1 -1 2m0s 1 File]")
		r.equal("state", r.state(s), "0 in 0..0")
		r.stream(name, streamConfig{Description: "d"})
		r.equal("another config", code(r.js.CreateStream(ctx, streamConfig{Name: name})), 10058)
		r.equal("overlap",
			code(r.js.CreateStream(ctx, streamConfig{Name: name + "2", Subjects: []string{name + ".*.x"}})), 10065)
		r.equal("bad window", code(r.js.CreateStream(ctx,
			streamConfig{Name: name + "2", MaxAge: time.Second, Duplicates: time.Hour})), 10052)
		r.equal("too many replicas", code(r.js.CreateStream(ctx, streamConfig{Name: name + "2", Replicas: 5})), 10074)

		c.Subjects = []string{name + "-new"}
		must(r.js.UpdateStream(ctx, c))
		r.publish(name+"-new", 0, 1)
		r.equal("old subject", code(r.js.Publish(ctx, name+".a", nil, jetstream.WithRetryAttempts(0))),
			jetstream.ErrNoStreamResponse)
		c.Storage = jetstream.MemoryStorage
		r.equal("new storage", code(r.js.UpdateStream(ctx, c)), 10052)

		r.equal("by subject", must(r.js.StreamNameBySubject(ctx, name+"-new")), name)
		var listed []any
		for info := range r.js.ListStreams(ctx, jetstream.WithStreamListSubject(name+"-new")).Info() {
			listed = append(listed, info.Config.Name, info.State.Msgs)
		}
		r.equal("list", listed, []any{name, 1})
		r.equal("account has streams", must(r.js.AccountInfo(ctx)).Streams > 0, true)

		r.ok(r.js.DeleteStream(ctx, name))
		r.equal("second delete", code(r.js.DeleteStream(ctx, name)), 10059)
		s = r.stream(name, streamConfig{})
		r.publish(name+".a", 0, 1)
		r.equal("anew", r.state(s), "1 in 1..1")
	}},
	{"publish", func(r *fixture, name string) {
		s, watcher := r.stream(name, streamConfig{}), must(r.nc.SubscribeSync(name+".core"))
		var answers []jetstream.PubAckFuture
		for range 5000 {
			answers = append(answers, must(r.js.PublishAsync(name+".a", make([]byte, 100))))
		}
		for i, answer := range answers {
			ack := must(r.ackOf(answer))
			r.equal("ack", []any{ack.Stream, ack.Sequence, ack.Duplicate}, []any{name, i + 1, false})
		}
		r.ok(r.nc.Publish(name+".core", nil))
		r.waitForState(s, "5001 in 1..5001")
		r.equal("copy for a subscriber", len(r.received(watcher)), 1)
	}},
	{"duplicates", func(r *fixture, name string) {
		s := r.stream(name, streamConfig{})
		var answers []jetstream.PubAckFuture
		for _, id := range []string{"a", "b", "a", "", "", "b"} {
			answers = append(answers, must(r.js.PublishAsync(name+".x", nil, jetstream.WithMsgID(id))))
		}
		var got []any
		for _, answer := range answers {
			ack := must(r.ackOf(answer))
			got = append(got, ack.Sequence, ack.Duplicate)
		}
		r.equal("acks", got, "[1 false 2 false 1 true 3 false 4 false 2 true]")
		config := s.CachedInfo().Config
		config.Duplicates = 100 * time.Millisecond
		must(r.js.UpdateStream(r.Context(), config))
		storedAgain := func() any {
			return must(r.js.Publish(r.Context(), name+".x", nil, jetstream.WithMsgID("a"))).Sequence > 1
		}
		r.eventually("the id is forgotten", storedAgain, true)
	}},
	{"conditions", func(r *fixture, name string) {
		s := r.stream(name, streamConfig{MaxMsgSize: 200})
		publish := func(size int, options ...jetstream.PublishOpt) any {
			return code(r.js.Publish(r.Context(), name+".x", make([]byte, size), options...))
		}
		r.equal("outcomes", []any{
			publish(1, jetstream.WithExpectLastSequence(1)), publish(1, jetstream.WithExpectLastSequence(0)),
			publish(1, jetstream.WithExpectLastSequence(0)),
			publish(1, jetstream.WithExpectLastSequence(1), jetstream.WithExpectStream(name)),
			publish(1, jetstream.WithExpectStream("other")), publish(201), publish(200),
		}, "[10071 <nil> 10071 <nil> 10060 10054 <nil>]")
		r.equal("state", r.state(s), "3 in 1..3")
	}},
	{"get", func(r *fixture, name string) {
		s, ctx, header := r.stream(name, streamConfig{}), r.Context(), nats.Header{"k": {"1", "2"}}
		r.publish(name+".a", 0, 3)
		must(r.js.PublishMsg(ctx, &nats.Msg{Subject: name + ".b", Header: header, Data: []byte("b")}))
		r.publish(name+".c", 0, 300)
		m := must(s.GetMsg(ctx, 4))
		r.equal("by sequence", []any{m.Subject, m.Sequence, m.Header, string(m.Data), m.Time.IsZero()},
			[]any{name + ".b", 4, header, "b", false})
		r.equal("last", must(s.GetLastMsgForSubject(ctx, name+".a")).Sequence, 3)
		r.equal("next", must(s.GetMsg(ctx, 2, jetstream.WithGetMsgSubject(name+".c"))).Sequence, 5)
		r.equal("misses", []any{code(s.GetMsg(ctx, 305)), code(s.GetLastMsgForSubject(ctx, name+".z"))},
			"[10037 10037]")
	}},
	{"purge", func(r *fixture, name string) {
		s, ctx := r.stream(name, streamConfig{}), r.Context()
		c := r.consumer(s, consumerConfig{Durable: "c"})
		r.publish(name+".a", 0, 20)
		r.ok(s.Purge(ctx, jetstream.WithPurgeSequence(5)))
		r.equal("below a sequence", r.state(s), "16 in 5..20")
		r.equal("get", code(s.GetMsg(ctx, 4)), 10037)
		r.ok(s.Purge(ctx, jetstream.WithPurgeKeep(3)))
		r.equal("but for some", r.state(s), "3 in 18..20")
		r.equal("consumed", sequences(r.fetch(c, 1)), "[18]")
		r.ok(s.Purge(ctx))
		r.equal("all", r.state(s), "0 in 21..20")
		r.publish(name+".a", 0, 1)
		r.equal("consumed", sequences(r.fetch(c, 1)), "[21]")
		r.equal("denied", code(r.stream(name+"2", streamConfig{DenyPurge: true}).Purge(ctx)), 10110)
	}},
	{"discard-old", func(r *fixture, name string) {
		s := r.stream(name, streamConfig{MaxMsgs: 10})
		c := r.consumer(s, consumerConfig{Durable: "c"})
		r.publish(name+".a", 0, 25)
		r.equal("by count", r.state(s), "10 in 16..25")
		r.equal("consumed", sequences(r.fetch(c, 10)), span(16, 25))

		s = r.stream(name+"2", streamConfig{MaxBytes: 35_000})
		for _, size := range []int{10, 10_000, 10_000, 10, 10_000, 10_000} {
			must(r.js.Publish(r.Context(), name+"2.a", make([]byte, size)))
		}
		r.equal("by size", r.state(s), "4 in 3..6")

		s = r.stream(name+"3", streamConfig{MaxAge: 200 * time.Millisecond})
		r.publish(name+"3.a", 0, 5)
		r.waitForState(s, "0 in 6..5")
	}},
	{"discard-new", func(r *fixture, name string) {
		for suffix, config := range map[string]streamConfig{"": {MaxMsgs: 3}, "2": {MaxBytes: 35_000}} {
			config.Discard = jetstream.DiscardNew
			s := r.stream(name+suffix, config)
			var answers []jetstream.PubAckFuture
			for range 5 {
				answers = append(answers, must(r.js.PublishAsync(name+suffix+".a", make([]byte, 10_000))))
			}
			var got []any
			for _, answer := range answers {
				got = append(got, code(r.ackOf(answer)))
			}
			r.equal("outcomes", got, "[<nil> <nil> <nil> 10077 10077]")
			r.ok(s.Purge(r.Context(), jetstream.WithPurgeKeep(1)))
			r.publish(name+suffix+".a", 0, 1)
			r.equal("state", r.state(s), "2 in 3..4")
		}
	}},
	{"interest", func(r *fixture, name string) {
		s := r.stream(name, streamConfig{Retention: jetstream.InterestPolicy})
		r.publish(name+".a", 0, 2)
		r.equal("with no consumer", r.state(s), "0 in 3..2")
		a, b := r.consumer(s, consumerConfig{Durable: "a"}), r.consumer(s, consumerConfig{Durable: "b"})
		r.publish(name+".a", 0, 4)
		r.doubleAck(r.fetch(a, 4)...)
		r.equal("one has acknowledged", r.state(s), "4 in 3..6")
		r.doubleAck(r.fetch(b, 3)...)
		r.waitForState(s, "1 in 6..6")
		r.ok(s.DeleteConsumer(r.Context(), "b"))
		r.waitForState(s, "0 in 7..6")
	}},
	{"work-queue-limit", func(r *fixture, name string) {
		s := r.stream(name, streamConfig{Retention: jetstream.WorkQueuePolicy, MaxMsgs: 4})
		r.publish(name+".a", 0, 4)
		r.doubleAck(r.fetch(r.consumer(s, consumerConfig{Durable: "c"}), 4)[2:]...)
		r.waitForState(s, "2 in 1..4")
		r.publish(name+".a", 0, 2)
		r.equal("what is done takes no room", r.state(s), "4 in 1..6")
		r.publish(name+".a", 0, 1)
		r.equal("over the limit", r.state(s), "4 in 2..7")
	}},
	{"work-queue", func(r *fixture, name string) {
		s, ctx := r.stream(name, streamConfig{Retention: jetstream.WorkQueuePolicy}), r.Context()
		for i, suffix := range []string{".a", ".b", ".a", ".c", ".a", ".b"} {
			r.publish(name+suffix, i, i+1)
		}
		a := r.consumer(s, consumerConfig{Durable: "a", FilterSubject: name + ".a", MaxDeliver: 1})
		r.equal("refusals", []any{
			code(s.CreateConsumer(ctx, consumerConfig{Durable: "x"})),
			code(s.CreateConsumer(ctx, consumerConfig{Durable: "x", FilterSubject: name + ".*"})),
			code(s.CreateConsumer(ctx, consumerConfig{
				Durable: "x", FilterSubject: name + ".b", DeliverPolicy: jetstream.DeliverNewPolicy,
			})),
		}, "[10099 10100 10101]")
		got := r.fetch(a, 3)
		r.doubleAck(got[0], got[2])
		r.ok(got[1].Nak())
		r.expectNothing(a)
		r.waitForState(s, "4 in 2..6")
		r.equal("what is done", code(s.GetMsg(ctx, 5)), 10037)

		// What was filtered out or given up is still there for another consumer.
		r.ok(s.DeleteConsumer(ctx, "a"))
		all := r.consumer(s, consumerConfig{Durable: "all"})
		r.equal("pending", all.CachedInfo().NumPending, 4)
		got = r.fetch(all, 4)
		r.equal("the rest", sequences(got), "[2 3 4 6]")
		r.doubleAck(got...)
		r.waitForState(s, "0 in 7..6")
	}},
}
