package nats

import (
	"testing"

	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/broker/internal/nats/wire"
)

func FuzzRequests(f *testing.F) {
	f.Add("ACK.s.c.1.2.3.4.5", `-NAK {"delay":5}`)
	f.Add("API.CONSUMER.CREATE.s.c.a.>", `{"batch":2,"expires":5,"backoff":[1],"subjects":["a"]}`)
	f.Fuzz(func(t *testing.T, subject, body string) {
		m := &wire.Message{Subject: []byte("$JS." + subject), Payload: []byte(body)}
		if _, ack, ok := parseAck("s", m); ok && ack.Sequence < -1 {
			t.Fatalf("an ack for sequence %d", ack.Sequence)
		}
		if r, err := parsePull(m.Payload); err == nil && (r.Batch < 1 || r.MaxBytes < 0 || r.Expires < 0) {
			t.Fatalf("a pull of %+v", r)
		}
		if e, call := new(Server).findEndpoint(m); e != nil &&
			len(call.stream)+len(call.consumer)+len(call.filter) > len(subject) {
			t.Fatalf("a call of %+v", call)
		}
		for _, into := range []any{new(wire.StreamConfig), new(wire.ConsumerConfig)} {
			if err := decode(m.Payload, into); err != nil && asAPIError(err).Code != 400 {
				t.Fatalf("bad JSON counts as %+v", asAPIError(err))
			}
		}
	})
}

func TestEveryRuleHasCodes(t *testing.T) {
	for rule := errkind.BadRequest; rule < errkind.PullLimit; rule++ { // which is answered with a status
		if refusalCodes[rule] == [2]int{} {
			t.Errorf("rule %d has no codes", rule)
		}
	}
}
