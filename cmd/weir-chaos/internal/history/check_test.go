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

const ms = time.Millisecond

var limits = Limits{Timeout: time.Second, Stall: 5 * time.Second}

var exclusive, keyed, readBack = Group{"t", "exclusive"}, Group{"t", "keyed"}, Group{"t", "read-back"}

func message(number int) Message { return Message{"p", number} }

func copies(number int) []Copy { return []Copy{{message(number), ID{Entry: int64(number)}}} }

func delivery(group Group, consumer string, number int, at time.Duration) Delivery {
	return Delivery{group, consumer, message(number), ID{Entry: int64(number)}, at, 0, 0}
}

// validHistory has messages 0 to 2, of one key, each sent, delivered and acknowledged within its own 100 ms.
// Message 3 was refused and message 4 failed.
func validHistory() *History {
	h := &History{End: 10 * time.Second, Subscriptions: []Subscription{
		{Group: exclusive, Order: TotalOrder}, {Group: keyed, Order: KeyOrder},
		{Group: readBack, Order: TotalOrder, Reader: true},
	}}
	for n := range 3 {
		at := time.Duration(n+1) * 100 * ms
		h.Publishes = append(h.Publishes, Publish{
			Topic: "t", Message: message(n), Key: "k",
			Sent: at, Answered: at + ms, Outcome: Acknowledged, ID: &ID{Entry: int64(n)},
		})
		for _, group := range []Group{exclusive, keyed} {
			h.Deliveries = append(h.Deliveries, delivery(group, "a", n, at+2*ms))
			h.Acks = append(h.Acks, Ack{group, copies(n), at + 3*ms, at + 4*ms})
		}
		h.Deliveries = append(h.Deliveries, delivery(readBack, "r", n, at+5*time.Second))
	}
	h.Publishes = append(h.Publishes,
		Publish{Topic: "t", Message: message(3), Sent: 400 * ms, Answered: 401 * ms, Outcome: Refused},
		Publish{Topic: "t", Message: message(4), Sent: 500 * ms, Answered: 501 * ms, Outcome: Unknown})
	return h
}

func (h *History) delivery(group Group, number int) *Delivery {
	i := slices.IndexFunc(h.Deliveries, func(d Delivery) bool { return d.Group == group && d.Number == number })
	return &h.Deliveries[i]
}

func (h *History) ack(group Group, number int) *Ack {
	i := slices.IndexFunc(h.Acks, func(a Ack) bool { return a.Group == group && a.Messages[0].Number == number })
	return &h.Acks[i]
}

func (h *History) deliver(d Delivery) { h.Deliveries = append(h.Deliveries, d) }

func (h *History) undeliver(group Group, number int) {
	h.Deliveries = slices.DeleteFunc(h.Deliveries, func(d Delivery) bool {
		return d.Group == group && d.Number == number
	})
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

// storedTwice gives message 1, which is sent at 200 ms and answered at 201 ms, a second copy.
func storedTwice(h *History) {
	h.deliver(Delivery{exclusive, "a", message(1), ID{Entry: 7}, 6 * time.Second, 0, 0})
}

func storedTwiceWhileOff(off Period) func(*History) {
	return func(h *History) { storedTwice(h); h.Undeduplicated = []Period{off} }
}

// resend has the application send message 1 again at 3 s.
func (h *History) resend(id *ID) {
	h.Publishes = append(h.Publishes, Publish{
		Topic: "t", Message: message(1), Key: "k", Resend: true,
		Sent: 3000 * ms, Answered: 3001 * ms, Outcome: Acknowledged, ID: id,
	})
}

// sendLate adds message 5, which is sent at 3 s and stored in an incarnation of the topic.
func (h *History) sendLate(incarnation int64) {
	id := ID{Ledger: incarnation, Entry: 5}
	h.Publishes = append(h.Publishes, Publish{
		Topic: "t", Message: message(5), Sent: 3000 * ms, Answered: 3002 * ms, Outcome: Acknowledged, ID: &id,
	})
	for _, group := range []Group{exclusive, keyed, readBack} {
		h.deliver(Delivery{group, "a", message(5), id, 6 * time.Second, 0, 0})
		h.Acks = append(h.Acks, Ack{Group: group, Messages: []Copy{{message(5), id}}, Sent: 7 * time.Second})
	}
	for i := range h.Subscriptions {
		h.Subscriptions[i].Unhurried = true
	}
}

// queue makes the topic a work queue in which message 1 is poison to one subscription. It alone is read back.
func queue(change func(*History)) func(*History) {
	return func(h *History) {
		h.Subscriptions[2].Leftovers, h.Publishes[1].Poisons = true, exclusive.Name
		h.ack(exclusive, 1).Messages = copies(0)
		h.undeliver(readBack, 0)
		h.undeliver(readBack, 2)
		change(h)
	}
}

func lostTo(deletion Period) func(*History) {
	return func(h *History) { h.undeliver(exclusive, 2); h.Deletions = []Period{deletion} }
}

// earlyUnder has message 1 arrive early, at 202 ms, in a run with a wrong clock.
func earlyUnder(early time.Duration, clock Fault) func(*History) {
	return func(h *History) { h.Publishes[1].Due, h.Faults = 202*ms+early, []Fault{clock} }
}

func TestEachAnomalyFailsItsCheckAndNoOther(t *testing.T) {
	cases := []struct {
		name, fails string
		change      func(*History)
	}{
		{"nothing wrong", "", func(*History) {}},
		{"a failed publish is stored after all", "", func(h *History) {
			h.deliver(delivery(readBack, "r", 4, 6*time.Second))
		}},
		{"a resend's receipt has no id", "", func(h *History) { h.Publishes[1].ID = nil }},
		{"a redelivery before the receipt", "", func(h *History) { h.deliver(delivery(exclusive, "a", 1, 203*ms)) }},
		{"a redelivery after a plain ack", "", func(h *History) {
			h.ack(exclusive, 0).Receipt = 0
			h.deliver(delivery(exclusive, "a", 0, 900*ms))
		}},
		{"a key moves once it is acknowledged", "", func(h *History) { h.delivery(keyed, 2).Consumer = "b" }},
		{"a key moves with its unacknowledged message", "", func(h *History) {
			*h.ack(keyed, 1) = Ack{keyed, copies(1), 400 * ms, 401 * ms}
			h.undeliver(keyed, 2)
			h.deliver(delivery(keyed, "b", 1, 301*ms))
			h.deliver(delivery(keyed, "b", 2, 302*ms))
		}},
		{"a fault explains a wait", "", func(h *History) {
			lateReceipt(h)
			h.Faults = []Fault{{From: 300 * ms, To: 2500 * ms}}
		}},
		{"a slow consumer lags", "", func(h *History) { lateDelivery(h); h.Subscriptions[0].Unhurried = true }},

		{"one subscription misses a message", "loss", func(h *History) { h.undeliver(exclusive, 1) }},
		{"a consumed message is gone from the log", "loss", func(h *History) { h.undeliver(readBack, 2) }},
		{"a message that the client dropped never comes again", "loss", func(h *History) {
			h.ack(exclusive, 1).Messages = nil
		}},
		{"an id is used again", "ids", func(h *History) { h.rename(2, 1) }},
		{"a receipt names another message", "ids", func(h *History) {
			h.deliver(Delivery{readBack, "r", message(4), ID{Entry: 2}, 6 * time.Second, 0, 0})
		}},
		{"a receipt's id is not the message's", "duplicates", func(h *History) { h.Publishes[2].ID.Entry = 9 }},
		{"a resend is stored again", "duplicates", func(h *History) {
			h.deliver(Delivery{readBack, "r", message(1), ID{Entry: 7}, 6 * time.Second, 0, 0})
		}},
		{"messages are stored out of order", "order", func(h *History) { h.rename(1, 5) }},
		{"messages are delivered out of order", "order", func(h *History) {
			h.undeliver(readBack, 0)
			h.deliver(delivery(readBack, "r", 0, 6*time.Second))
		}},
		{"a confirmed ack comes back", "acks", func(h *History) { h.deliver(delivery(exclusive, "a", 0, 900*ms)) }},
		{"a delivery is on its way over another connection", "", func(h *History) {
			h.Subscriptions[0].Skew = 900 * ms
			h.deliver(delivery(exclusive, "a", 0, 900*ms))
		}},
		{"a confirmed ack comes back later than that explains", "acks", func(h *History) {
			h.Subscriptions[0].Skew = 100 * ms
			h.deliver(delivery(exclusive, "a", 0, 900*ms))
		}},
		{"a message was never sent", "phantoms", func(h *History) {
			h.deliver(delivery(readBack, "r", 9, 6*time.Second))
		}},
		{"a refused message appears", "phantoms", func(h *History) {
			h.deliver(delivery(readBack, "r", 3, 6*time.Second))
		}},
		{"a message appears in another topic", "phantoms", func(h *History) {
			h.Publishes[4].Topic = "u"
			h.deliver(delivery(readBack, "r", 4, 6*time.Second))
		}},
		{"a key is at two consumers", "keys", func(h *History) {
			*h.ack(keyed, 1) = Ack{keyed, copies(1), 400 * ms, 401 * ms}
			h.delivery(keyed, 2).Consumer = "b"
		}},
		{"a key's messages are swapped", "keys", func(h *History) {
			*h.ack(keyed, 1) = Ack{keyed, copies(1), 400 * ms, 401 * ms}
			h.undeliver(keyed, 1)
			h.deliver(delivery(keyed, "a", 1, 350*ms))
		}},
		{"a table has a key that nobody wrote", "tables", func(h *History) {
			h.Tables = []Table{{Topic: "compacted", Values: map[string]int{"a": 1}}}
		}},
		{"a committed transaction shows nowhere", "transactions", func(h *History) {
			h.Pipelines = []Pipeline{{Attempts: []Attempt{{Outcome: Acknowledged}}, Outputs: [][]int{nil}}}
		}},
		{"a delayed message is early", "delays", func(h *History) { h.Publishes[1].Due = 203 * ms }},
		{"a receipt is late", "progress", lateReceipt},
		{"a delivery is late", "progress", lateDelivery},
		{"a move explains no wait", "progress", func(h *History) {
			lateReceipt(h)
			h.Faults = []Fault{{From: 300 * ms, To: 2500 * ms, Operation: true}}
		}},
		{"a publish is never answered", "progress", func(h *History) {
			h.Publishes[4].Outcome, h.Publishes[4].Answered, h.End = Unanswered, 0, 4*time.Second
		}},
		{"a fault had no effect", "faults", func(h *History) {
			h.Faults = []Fault{{Kind: "bridge", Error: "no byte was held back"}}
		}},
		{"a fault excuses no stall of a producer", "stalls", func(h *History) {
			h.Publishes[2].Answered, h.Faults = 6*time.Second, []Fault{{To: 6 * time.Second}}
		}},
		{"a fault excuses no stall of a consumer", "stalls", func(h *History) {
			h.delivery(exclusive, 2).At, h.ack(exclusive, 2).Receipt = 6*time.Second, 0
			h.Faults = []Fault{{To: 6 * time.Second}}
		}},

		{"one lane overtakes another", "", func(h *History) {
			h.Publishes[1].Lane = "delayed"
			h.rename(1, 5)
			h.undeliver(readBack, 1)
			h.deliver(Delivery{readBack, "r", message(1), ID{Entry: 5}, 6 * time.Second, 0, 0})
		}},
		{"a lane is out of order", "order", func(h *History) {
			h.Publishes[1].Lane, h.Publishes[2].Lane = "delayed", "delayed"
			h.rename(1, 5)
		}},

		{"a copy without deduplication", "", storedTwiceWhileOff(Period{"t", 0, Forever})},
		{"a copy just after deduplication is turned on", "", storedTwiceWhileOff(Period{"t", 0, 100 * ms})},
		{"a copy long after it is turned on", "duplicates", storedTwiceWhileOff(Period{"t", -3000 * ms, -2000 * ms})},
		{"a copy while a fault keeps that from the owner", "", func(h *History) {
			storedTwiceWhileOff(Period{"t", -3000 * ms, -2000 * ms})(h)
			h.Faults = []Fault{{From: -2000 * ms, To: 0}}
		}},
		{"a copy before it is turned off", "duplicates", storedTwiceWhileOff(Period{"t", 202 * ms, Forever})},
		{"a copy while it is off elsewhere", "duplicates", storedTwiceWhileOff(Period{"u", 0, Forever})},
		{"the application's resend is dropped", "", func(h *History) { h.resend(nil) }},
		{"the application's resend is stored", "duplicates", func(h *History) { h.resend(&ID{Entry: 7}) }},
		{"the application's resend is stored once deduplication is off", "", func(h *History) {
			h.resend(&ID{Entry: 7})
			h.Undeduplicated = []Period{{"t", time.Second, Forever}}
		}},
		{"only the resend has a receipt, and the message is lost", "loss", func(h *History) {
			h.Publishes[1].Outcome = Unknown
			h.resend(nil)
			h.undeliver(exclusive, 1)
		}},

		{"a queue holds just its poison", "", queue(func(*History) {})},
		{"poison is gone from a queue", "leftovers", queue(func(h *History) { h.undeliver(readBack, 1) })},
		{"poison is never delivered", "loss", queue(func(h *History) { h.undeliver(exclusive, 1) })},
		{"a finished job is back in its queue", "leftovers", queue(func(h *History) {
			h.deliver(delivery(readBack, "r", 2, 6*time.Second))
		})},
		{"a job stays whose ack had no receipt", "", queue(func(h *History) {
			h.ack(keyed, 2).Receipt = 0
			h.deliver(delivery(readBack, "r", 2, 6*time.Second))
		})},

		{"a deletion takes a message", "", lostTo(Period{"t", 350 * ms, 360 * ms})},
		{"a deletion takes a message that was sent during it", "", lostTo(Period{"t", 250 * ms, 301 * ms})},
		{"a message is lost after a deletion", "loss", lostTo(Period{"t", 50 * ms, 60 * ms})},
		{"a message is lost while another topic is deleted", "loss", lostTo(Period{"u", 350 * ms, 360 * ms})},
		{"a new incarnation gives a receipt", "", func(h *History) {
			h.sendLate(1)
			h.Deletions = []Period{{"t", 1000 * ms, 2000 * ms}}
		}},
		{"a receipt crosses the answer to a deletion", "", func(h *History) {
			h.sendLate(0)
			h.Deletions = []Period{{"t", 1000 * ms, 3001 * ms}}
		}},
		{"a deleted incarnation gives a receipt", "deletions", func(h *History) {
			h.sendLate(0)
			h.Deletions = []Period{{"t", 1000 * ms, 2000 * ms}, {"t", 4000 * ms, 5000 * ms}}
		}},

		{
			"a fast clock makes a message early", "",
			earlyUnder(time.Second, Fault{To: time.Second, ClockSkew: time.Second}),
		},
		{"a message is earlier than the clock is fast", "delays",
			earlyUnder(2*time.Second, Fault{To: time.Second, ClockSkew: time.Second})},
		{"a wild clock is believed", "delays", earlyUnder(6*time.Second, Fault{To: time.Second, ClockSkew: time.Hour})},
		{"a message is early before the clock is wrong", "delays",
			earlyUnder(time.Second, Fault{From: time.Second, To: 2 * time.Second, ClockSkew: time.Hour})},
		{"a message is early long after the clock is put right", "delays",
			earlyUnder(time.Second, Fault{From: -9 * time.Second, To: -8 * time.Second, ClockSkew: time.Hour})},
		{"an exclusive subscription ignores a delay", "", func(h *History) {
			h.Publishes[1].Due = 203 * ms
			h.delivery(keyed, 1).At = 203 * ms
		}},
		{"a get misses a put", "key-value", func(h *History) {
			h.KeyOperations = []KeyOperation{
				{Verb: Put, Value: 1, Outcome: Acknowledged, From: 1, To: 2},
				{Verb: Get, Outcome: Acknowledged, From: 3, To: 4},
			}
		}},
		{"a key outlives its TTL", "expiries", func(h *History) { h.Expiries = []Expiry{{Due: true, Found: true}} }},
		{"an object is lost", "objects", func(h *History) {
			h.ObjectOperations = []ObjectOperation{{Verb: Put, Version: 1}, {Verb: Get}}
		}},
		{"a first delivery is counted twice", "", func(h *History) { h.count(1, 1, 2) }},
		{"a later delivery is counted twice", "counts", func(h *History) { h.count(1, 2, 2) }},
		{"a delivery is past max_deliver", "counts", func(h *History) { h.count(1, 2, 3, 4) }},
		{"a consumer sequence is used twice", "numbers", func(h *History) {
			h.count(1, 2)
			last := h.Deliveries[len(h.Deliveries)-2:]
			last[1].ConsumerSequence = last[0].ConsumerSequence
		}},
		{"a node panics", "crashes", func(h *History) { h.Crashes = []Crash{{"n1", "panic: boom"}} }},
	}
	tried := map[string]bool{}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			h := validHistory()
			c.change(h)
			verdict := Check(h, limits)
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
	for _, r := range Check(validHistory(), limits).Results {
		if !tried[r.Name] {
			t.Errorf("no case makes check %s fail", r.Name)
		}
	}
}

// count adds a consumer with a max_deliver of 3, which gets what the exclusive one gets, and the first message with
// these counts.
func (h *History) count(counts ...int) {
	group := Group{Topic: exclusive.Topic, Name: "counted"}
	h.Subscriptions = append(h.Subscriptions, Subscription{Group: group, Order: AnyOrder, Reader: true, MaxDeliver: 3})
	for _, d := range h.Deliveries {
		if d.Group != exclusive {
			continue
		}
		for _, d.Count = range counts {
			d.Group, d.ConsumerSequence = group, uint64(len(h.Deliveries))
			h.Deliveries = append(h.Deliveries, d)
		}
		counts = []int{1}
	}
}

func TestAnEmptyHistoryDoesNotPass(t *testing.T) {
	if Check(&History{}, limits).Passed() {
		t.Error("it passed")
	}
}

func TestRecorderTracksWhatIsOutstanding(t *testing.T) {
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
	r.Ack(exclusive, copies(1))
	expect("before the receipt", false, false, false)
	early := r.History()
	answer(Acknowledged, nil, nil)
	expect("after the receipt", true, true, false)
	r.Ack(keyed, copies(1))
	expect("after the slow ack", true, true, true)
	if early.Publishes[1].Outcome != Unanswered {
		t.Error("a later answer changed a history that was already taken")
	}
}

func TestRecorderForgetsOnlyWhatADeletionOrAClosedProducerEnds(t *testing.T) {
	r := NewRecorder()
	r.Subscribe(Subscription{Group: exclusive, Interrupted: true})
	r.Subscribe(Subscription{Group: Group{"u", "s"}, Interrupted: true})
	expect := func(when, topic string, caughtUp bool) {
		t.Helper()
		if err := r.TopicCaughtUp(topic, time.Hour); (err == nil) != caughtUp {
			t.Errorf("%s, topic %s: %v", when, topic, err)
		}
	}
	r.Publish(Publish{Topic: "u", Message: Message{"q", 0}})(Acknowledged, nil, nil)
	r.Publish(Publish{Topic: "t", Message: message(0)})(Acknowledged, nil, nil)
	r.Publish(Publish{Topic: "t", Message: message(0), Resend: true})(Unknown, nil, nil)
	answered := r.Delete("t")
	expect("before the deletion's answer", "t", false)
	answered()
	expect("after it", "t", true)
	expect("after it", "u", false)
	late := r.Publish(Publish{Topic: "t", Message: message(1)})
	expect("after a new send", "t", false)
	r.Abandon("t")
	late(Acknowledged, nil, nil)
	expect("after its producer is closed", "t", true)
	if h := r.History(); h.Publishes[3].Outcome != Unknown || h.Deletions[0].To > h.End {
		t.Errorf("recorded %+v and %+v", h.Publishes[3], h.Deletions)
	}
}

func TestTheFileHasEveryRecord(t *testing.T) {
	var file bytes.Buffer
	if err := validHistory().Write(&file); err != nil {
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
	want := map[string]int{"subscription of t": 3, "publish of t": 5, "delivery of t": 9, "ack of t": 6}
	if !maps.Equal(counts, want) {
		t.Errorf("got %v, want %v", counts, want)
	}
}
