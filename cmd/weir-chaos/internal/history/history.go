// Package history records what clients saw during a run, and checks it against Weir's guarantees.
//
// The checks read nothing but a History, and report only what no correct broker could have done.
// All times are from the start of the run, on one clock.
package history

import (
	"bufio"
	"cmp"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"
)

// History is all that happened in a run.
type History struct {
	Subscriptions []Subscription
	Faults        []Fault
	Crashes       []Crash
	Publishes     []Publish
	Deliveries    []Delivery // each consumer's in the order of their arrival
	Acks          []Ack
	End           time.Duration
}

// Message names a payload. A producer writes to one topic, and numbers its messages as it sends them.
type Message struct {
	Producer string `json:"producer"`
	Number   int    `json:"number"`
}

func (m Message) String() string { return fmt.Sprintf("%s#%d", m.Producer, m.Number) }

// ID is what the broker calls a message. A JetStream sequence is an Entry.
type ID struct {
	Ledger int64 `json:"ledger"`
	Entry  int64 `json:"entry"`
	Index  int32 `json:"index"`
}

func (id ID) String() string { return fmt.Sprintf("%d:%d:%d", id.Ledger, id.Entry, id.Index) }

func (id ID) compare(other ID) int {
	return cmp.Or(cmp.Compare(id.Ledger, other.Ledger), cmp.Compare(id.Entry, other.Entry), cmp.Compare(id.Index, other.Index))
}

// Outcome is what a producer knows of a publish.
type Outcome string

// The outcomes of a publish.
const (
	Unanswered   Outcome = "unanswered"
	Acknowledged Outcome = "acknowledged"
	Refused      Outcome = "refused" // it must never be delivered
	Unknown      Outcome = "unknown" // it failed, and may be stored or not
)

// Publish is one message from its first send to its answer, resends included.
type Publish struct {
	Topic string `json:"topic"`
	Message
	Key      string        `json:"key,omitempty"`
	Due      time.Duration `json:"due,omitempty"` // it may not be delivered before this
	Sent     time.Duration `json:"sent"`
	Answered time.Duration `json:"answered"`
	Outcome  Outcome       `json:"outcome"`
	ID       *ID           `json:"id,omitempty"` // nil unless the receipt named one, which a resend's may not
	Error    string        `json:"error,omitempty"`
}

// Order is what a subscription promises about the order of deliveries.
type Order string

// The orders of delivery.
const (
	AnyOrder   Order = "any"
	TotalOrder Order = "total"
	KeyOrder   Order = "key"
)

// Group is a subscription's name with its topic's.
type Group struct {
	Topic string `json:"topic"`
	Name  string `json:"subscription"`
}

func (g Group) String() string { return g.Topic + "/" + g.Name }

// Subscription must get every acknowledged message of its topic.
type Subscription struct {
	Group
	Order Order `json:"order"`
	// Unhurried is set where the consumer lags on purpose, so that its waits say nothing of the broker.
	Unhurried bool `json:"unhurried,omitempty"`
	// Reader is set where nothing is acknowledged.
	Reader bool `json:"reader,omitempty"`
	// Skew is set where the consumers don't share a connection. It is how long a delivery to one
	// may still be on its way when another has the receipt for its ack.
	Skew time.Duration `json:"skew,omitempty"`
}

// Delivery is the arrival of a message at a client, which may drop it before the consumer sees it.
type Delivery struct {
	Group
	Consumer string `json:"consumer"`
	Message
	ID ID            `json:"id"`
	At time.Duration `json:"at"`
}

// Ack is a consumer's acknowledgement of messages that it has seen.
type Ack struct {
	Group
	Messages []Message     `json:"messages"`
	Sent     time.Duration `json:"sent"`
	Receipt  time.Duration `json:"receipt,omitempty"` // 0 if none was asked for, or none came
}

// Fault is the time from an injection to its healing, or an operation on the cluster.
type Fault struct {
	Kind   string        `json:"kind"`
	Detail string        `json:"detail"`
	From   time.Duration `json:"from"`
	To     time.Duration `json:"to"`
	// Operation is set for a split or a move, which excuses no wait.
	Operation bool `json:"operation,omitempty"`
	// Error says why it had no effect, or why the cluster didn't recover.
	Error string `json:"error,omitempty"`
}

// Crash is a panic, or any other end of a node that no fault explains.
type Crash struct {
	Node string `json:"node"`
	Text string `json:"text"`
}

// Write writes the history as gzipped JSON, one record a line, each under the name of its kind.
func (h *History) Write(w io.Writer) error {
	zipped, _ := gzip.NewWriterLevel(w, gzip.BestSpeed)
	buffered := bufio.NewWriter(zipped)
	e := json.NewEncoder(buffered)
	return errors.Join(
		writeAll(e, "subscription", h.Subscriptions), writeAll(e, "fault", h.Faults), writeAll(e, "crash", h.Crashes),
		writeAll(e, "publish", h.Publishes), writeAll(e, "delivery", h.Deliveries), writeAll(e, "ack", h.Acks),
		buffered.Flush(), zipped.Close())
}

func writeAll[T any](e *json.Encoder, kind string, records []T) error {
	line := map[string]*T{}
	for i := range records {
		line[kind] = &records[i]
		if err := e.Encode(line); err != nil {
			return err
		}
	}
	return nil
}
