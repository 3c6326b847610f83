package nats_test

import (
	"bytes"
	"strings"

	"github.com/nats-io/nats.go"
)

// received returns the subjects of what a subscription has been sent.
func (r *fixture) received(s *nats.Subscription) (subjects []string) {
	r.flush()
	for count, _, _ := s.Pending(); count > 0; count-- {
		subjects = append(subjects, must(s.NextMsg(timeout)).Subject)
	}
	return subjects
}

var coreScenarios = []scenario{
	{"wildcards", func(r *fixture, _ string) {
		want := map[string]string{
			"w.a": "[w.a]", "w.*": "[w.a w.b]", "w.>": "[w.a w.b w.a.c]", "w.*.c": "[w.a.c]", "w": "[w]",
		}
		subscriptions := map[string]*nats.Subscription{}
		for filter := range want {
			subscriptions[filter] = must(r.nc.SubscribeSync(filter))
		}
		for _, subject := range []string{"w", "w.a", "w.b", "w.a.c", "ww.a"} {
			r.ok(r.nc.Publish(subject, nil))
		}
		for filter, s := range subscriptions {
			r.equal(filter, r.received(s), want[filter])
		}
	}},
	{"queue-groups", func(r *fixture, name string) {
		a, b := must(r.nc.QueueSubscribeSync(name+".x", "q")), must(r.nc.QueueSubscribeSync(name+".*", "q"))
		other := must(r.nc.QueueSubscribeSync(name+".x", "other"))
		for range 200 {
			r.ok(r.nc.Publish(name+".x", nil))
		}
		gotA, gotB := len(r.received(a)), len(r.received(b))
		r.equal("shares", []any{gotA + gotB, gotA > 0, gotB > 0, len(r.received(other))}, "[200 true true 200]")
	}},
	{"requests", func(r *fixture, name string) {
		_, err := r.nc.Request(name, nil, timeout)
		r.equal("with no responder", err, nats.ErrNoResponders)
		responder := connect(r.T, r.url)
		must(responder.nc.Subscribe(name, func(m *nats.Msg) {
			_ = m.RespondMsg(&nats.Msg{Header: m.Header, Data: m.Data})
		}))
		responder.flush()
		header, data := nats.Header{"a": {"1", "2"}, "B-c": {"x: y"}}, bytes.Repeat([]byte("\r\nPING\r\n"), 100_000)
		reply := must(r.nc.RequestMsg(&nats.Msg{Subject: name, Header: header, Data: data}, timeout))
		r.equal("header", reply.Header, header)
		r.equal("same data", bytes.Equal(reply.Data, data), true)
	}},
	{"no-echo", func(r *fixture, name string) {
		quiet := connect(r.T, r.url, nats.NoEcho())
		own, others := must(quiet.nc.SubscribeSync(name)), must(r.nc.SubscribeSync(name))
		r.flush()
		r.ok(quiet.nc.Publish(name, nil))
		r.equal("own", len(quiet.received(own)), 0)
		r.equal("others'", must(others.NextMsg(timeout)).Subject, name)
	}},
	{"unsubscribe", func(r *fixture, name string) {
		c := dialRaw(r.T, r.url)
		publish := "PUB " + name + " 1\r\nx"
		c.send("sub  "+name+"\t7", publish, "UNSUB 7 2", publish, publish, "SUB "+name+" 8", "UNSUB 8", publish, "PING")
		r.equal("lines", strings.Join(c.linesUntil("PONG"), "|"), "MSG unsubscribe 7 1|x|MSG unsubscribe 7 1|x")
	}},
}
