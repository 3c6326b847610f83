package history

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"testing"
	"time"
)

const (
	ms       = time.Millisecond
	patience = time.Second
)

var exclusive, keyed, readBack = Group{"t", "exclusive"}, Group{"t", "keyed"}, Group{"t", "read-back"}

func message(number int) Message { return Message{"p", number} }

func delivery(group Group, consumer string, number int, at time.Duration) Delivery {
	return Delivery{group, consumer, message(number), ID{Entry: int64(number)}, at}
}

// sound has messages 0 to 2, of one key, each sent, delivered and acknowledged within its own 100 ms.
// Message 3 was refused and message 4 failed.
func sound() *History {
	h := &History{End: 10 * time.Second, Subscriptions: []Subscription{
		{Group: exclusive, Order: TotalOrder}, {Group: keyed, Order: KeyOrder}, {Group: readBack, Order: TotalOrder, Reader: true},
	}}
	for n := range 3 {
		at := time.Duration(n+1) * 100 * ms
		h.Publishes = append(h.Publishes, Publish{Topic: "t", Message: message(n), Key: "k", Sent: at, Answered: at + ms, Outcome: Acknowledged, ID: &ID{Entry: int64(n)}})
		for _, group := range []Group{exclusive, keyed} {
			h.Deliveries = append(h.Deliveries, delivery(group, "a", n, at+2*ms))
			h.Acks = append(h.Acks, Ack{group, []Message{message(n)}, at + 3*ms, at + 4*ms})
		}
		h.Deliveries = append(h.Deliveries, delivery(readBack, "r", n, at+5*time.Second))
	}
	h.Publishes = append(h.Publishes,
		Publish{Topic: "t", Message: message(3), Sent: 400 * ms, Answered: 401 * ms, Outcome: Refused},
		Publish{Topic: "t", Message: message(4), Sent: 500 * ms, Answered: 501 * ms, Outcome: Unknown})
	return h
}

func (h *History) delivery(group Group, number int) *Delivery {
	return &h.Deliveries[slices.IndexFunc(h.Deliveries, func(d Delivery) bool { return d.Group == group && d.Number == number })]
}

func (h *History) ack(group Group, number int) *Ack {
	return &h.Acks[slices.IndexFunc(h.Acks, func(a Ack) bool { return a.Group == group && a.Messages[0].Number == number })]
}

func (h *History) deliver(d Delivery) { h.Deliveries = append(h.Deliveries, d) }

func (h *History) undeliver(group Group, number int) {
	h.Deliveries = slices.DeleteFunc(h.Deliveries, func(d Delivery) bool { return d.Group == group && d.Number == number })
}

// rename gives a message another id everywhere.
func (h *History) rename(number int, entry int64) {
	h.Publishes[number].ID.Entry = entry
	for _, group := range []Group{exclusive, keyed, readBack} {
		h.delivery(group, number).ID.Entry = entry
	}
}

func lateReceipt(h *History) { h.Publishes[2].Answered = 3 * time.Second }

func lateDelivery(h *History) {
	h.delivery(exclusive, 2).At, h.ack(exclusive, 2).Receipt = 3*time.Second, 4*time.Second
}

func TestEachAnomalyFailsItsCheckAndNoOther(t *testing.T) {
	cases := []struct {
		name, fails string
		change      func(*History)
	}{
		{"nothing wrong", "", func(*History) {}},
		{"a failed publish is stored after all", "", func(h *History) { h.deliver(delivery(readBack, "r", 4, 6*time.Second)) }},
		{"a resend's receipt has no id", "", func(h *History) { h.Publishes[1].ID = nil }},
		{"a redelivery before the receipt", "", func(h *History) { h.deliver(delivery(exclusive, "a", 1, 203*ms)) }},
		{"a redelivery after a plain ack", "", func(h *History) { h.ack(exclusive, 0).Receipt = 0; h.deliver(delivery(exclusive, "a", 0, 900*ms)) }},
		{"a key moves once it is acknowledged", "", func(h *History) { h.delivery(keyed, 2).Consumer = "b" }},
		{"a key moves with its unacknowledged message", "", func(h *History) {
			*h.ack(keyed, 1) = Ack{keyed, []Message{message(1)}, 400 * ms, 401 * ms}
			h.undeliver(keyed, 2)
			h.deliver(delivery(keyed, "b", 1, 301*ms))
			h.deliver(delivery(keyed, "b", 2, 302*ms))
		}},
		{"a fault explains a wait", "", func(h *History) { lateReceipt(h); h.Faults = []Fault{{From: 300 * ms, To: 2500 * ms}} }},
		{"a slow consumer lags", "", func(h *History) { lateDelivery(h); h.Subscriptions[0].Unhurried = true }},

		{"one subscription misses a message", "loss", func(h *History) { h.undeliver(exclusive, 1) }},
		{"a consumed message is gone from the log", "loss", func(h *History) { h.undeliver(readBack, 2) }},
		{"a message that the client dropped never comes again", "loss", func(h *History) { h.ack(exclusive, 1).Messages = nil }},
		{"an id is used again", "ids", func(h *History) { h.rename(2, 1) }},
		{"a receipt names another message", "ids", func(h *History) {
			h.deliver(Delivery{readBack, "r", message(4), ID{Entry: 2}, 6 * time.Second})
		}},
		{"a receipt's id is not the message's", "duplicates", func(h *History) { h.Publishes[2].ID.Entry = 9 }},
		{"a resend is stored again", "duplicates", func(h *History) { h.deliver(Delivery{readBack, "r", message(1), ID{Entry: 7}, 6 * time.Second}) }},
		{"messages are stored out of order", "order", func(h *History) { h.rename(1, 5) }},
		{"messages are delivered out of order", "order", func(h *History) { h.undeliver(readBack, 0); h.deliver(delivery(readBack, "r", 0, 6*time.Second)) }},
		{"a confirmed ack comes back", "acks", func(h *History) { h.deliver(delivery(exclusive, "a", 0, 900*ms)) }},
		{"a delivery is on its way over another connection", "", func(h *History) {
			h.Subscriptions[0].Skew = 900 * ms
			h.deliver(delivery(exclusive, "a", 0, 900*ms))
		}},
		{"a confirmed ack comes back later than that explains", "acks", func(h *History) {
			h.Subscriptions[0].Skew = 100 * ms
			h.deliver(delivery(exclusive, "a", 0, 900*ms))
		}},
		{"a message was never sent", "phantoms", func(h *History) { h.deliver(delivery(readBack, "r", 9, 6*time.Second)) }},
		{"a refused message appears", "phantoms", func(h *History) { h.deliver(delivery(readBack, "r", 3, 6*time.Second)) }},
		{"a message appears in another topic", "phantoms", func(h *History) { h.Publishes[4].Topic = "u"; h.deliver(delivery(readBack, "r", 4, 6*time.Second)) }},
		{"a key is at two consumers", "keys", func(h *History) {
			*h.ack(keyed, 1) = Ack{keyed, []Message{message(1)}, 400 * ms, 401 * ms}
			h.delivery(keyed, 2).Consumer = "b"
		}},
		{"a key's messages are swapped", "keys", func(h *History) {
			*h.ack(keyed, 1) = Ack{keyed, []Message{message(1)}, 400 * ms, 401 * ms}
			h.undeliver(keyed, 1)
			h.deliver(delivery(keyed, "a", 1, 350*ms))
		}},
		{"a delayed message is early", "delays", func(h *History) { h.Publishes[1].Due = 203 * ms }},
		{"a receipt is late", "progress", lateReceipt},
		{"a delivery is late", "progress", lateDelivery},
		{"a move explains no wait", "progress", func(h *History) { lateReceipt(h); h.Faults = []Fault{{From: 300 * ms, To: 2500 * ms, Operation: true}} }},
		{"a publish is never answered", "progress", func(h *History) { h.Publishes[4].Outcome, h.Publishes[4].Answered = Unanswered, 0 }},
		{"a fault had no effect", "faults", func(h *History) { h.Faults = []Fault{{Kind: "bridge", Error: "no byte was held back"}} }},
		{"a node panics", "crashes", func(h *History) { h.Crashes = []Crash{{"n1", "panic: boom"}} }},
	}
	tried := map[string]bool{}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			h := sound()
			c.change(h)
			verdict := Check(h, patience)
			for _, r := range verdict.Results {
				if failed := r.Violations > 0; failed != (r.Name == c.fails) || failed != (len(r.Examples) > 0) {
					t.Errorf("check %s has %d violations: %q", r.Name, r.Violations, r.Examples)
				}
			}
			if verdict.Passed() != (c.fails == "") {
				t.Errorf("passed: %v", verdict.Passed())
			}
		})
		tried[c.fails] = true
	}
	for _, r := range Check(sound(), patience).Results {
		if !tried[r.Name] {
			t.Errorf("no case makes check %s fail", r.Name)
		}
	}
}

func TestAnEmptyHistoryDoesNotPass(t *testing.T) {
	if Check(&History{}, patience).Passed() {
		t.Error("it passed")
	}
}

func TestRecorderKnowsWhatIsOwed(t *testing.T) {
	r := NewRecorder()
	expect := func(when string, served, caughtUp, drained bool) {
		t.Helper()
		got := []bool{r.ServedSince(0) == nil, r.CaughtUp(time.Hour, false) == nil, r.CaughtUp(time.Hour, true) == nil}
		if want := []bool{served, caughtUp, drained}; !slices.Equal(got, want) {
			t.Errorf("%s: served, caught up and drained are %v, want %v", when, got, want)
		}
	}
	r.Subscribe(Subscription{Group: exclusive})
	r.Subscribe(Subscription{Group: keyed, Unhurried: true})
	r.Publish(Publish{Topic: "t", Message: message(0)})(Refused, nil, errors.New("no"))
	expect("after a refusal", false, true, true)
	answer := r.Publish(Publish{Topic: "t", Message: message(1)})
	r.Ack(exclusive, []Message{message(1)})
	expect("before the receipt", false, false, false)
	early := r.History()
	answer(Acknowledged, nil, nil)
	expect("after the receipt", true, true, false)
	r.Ack(keyed, []Message{message(1)})
	expect("after the slow ack", true, true, true)
	if early.Publishes[1].Outcome != Unanswered {
		t.Error("a later answer changed a history that was already taken")
	}
}

func TestTheFileHasEveryRecord(t *testing.T) {
	var file bytes.Buffer
	if err := sound().Write(&file); err != nil {
		t.Fatal(err)
	}
	unzipped, err := gzip.NewReader(&file)
	if err != nil {
		t.Fatal(err)
	}
	counts := map[string]int{}
	for lines := bufio.NewScanner(unzipped); lines.Scan(); {
		var record map[string]struct{ Topic string }
		if err := json.Unmarshal(lines.Bytes(), &record); err != nil {
			t.Fatal(err)
		}
		for kind, fields := range record {
			counts[kind+" of "+fields.Topic]++
		}
	}
	if want := map[string]int{"subscription of t": 3, "publish of t": 5, "delivery of t": 9, "ack of t": 6}; !maps.Equal(counts, want) {
		t.Errorf("got %v, want %v", counts, want)
	}
}
