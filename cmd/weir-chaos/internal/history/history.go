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
	"math"
	"time"
)

// History is all that happened in a run.
type History struct {
	Subscriptions []Subscription
	Faults        []Fault
	Crashes       []Crash
	Deletions     []Period
	// Undeduplicated has the periods in which a topic's deduplication was off, or may have been.
	Undeduplicated []Period
	Publishes      []Publish
	Deliveries     []Delivery // each consumer's in the order of their arrival
	Acks           []Ack
	Tables         []Table
	Pipelines      []Pipeline
	KeyOperations  []KeyOperation
	Expiries       []Expiry
	// ObjectOperations are in the order in which they ended.
	ObjectOperations []ObjectOperation
	End              time.Duration
}

// Forever is the end of a period that has none.
const Forever = time.Duration(math.MaxInt64)

// Period is an interval in the life of a topic. A deletion's period lasts from its first request to the answer.
type Period struct {
	Topic string        `json:"topic"`
	From  time.Duration `json:"from"`
	To    time.Duration `json:"to"`
}

// Message names a payload. Its Producer is one sender: a goroutine that writes to one topic and numbers
// its messages as it sends them. Several may share a producer of the client library.
type Message struct {
	Producer string `json:"producer"`
	Number   int    `json:"number"`
}

func (m Message) String() string { return fmt.Sprintf("%s#%d", m.Producer, m.Number) }

// ID is what the broker calls a message. Ledger is the topic's incarnation, and a JetStream sequence is an Entry.
type ID struct {
	Partition int   `json:"partition,omitempty"`
	Ledger    int64 `json:"ledger"`
	Entry     int64 `json:"entry"`
	Index     int32 `json:"index"`
}

func (id ID) String() string {
	return fmt.Sprintf("%d:%d:%d:%d", id.Ledger, id.Entry, id.Partition, id.Index)
}

// compare orders the ids of one partition.
func (id ID) compare(other ID) int {
	return cmp.Or(cmp.Compare(id.Ledger, other.Ledger), cmp.Compare(id.Entry, other.Entry),
		cmp.Compare(id.Index, other.Index))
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

// Publish is one call to send a message, up to its answer. The client library may send it many times meanwhile.
type Publish struct {
	Topic string `json:"topic"`
	Message
	// Lane names the group of a sender's messages within which order is promised. A sender has several lanes where
	// the client library or the partitions reorder its messages.
	Lane string `json:"lane,omitempty"`
	// Resend is set where the application sends an earlier message again, with the same sequence id.
	Resend bool `json:"resend,omitempty"`
	// Poisons names the subscription that never acknowledges the message, if there is one.
	Poisons   string        `json:"poisons,omitempty"`
	Key       string        `json:"key,omitempty"`
	Tombstone bool          `json:"tombstone,omitempty"`
	Due       time.Duration `json:"due,omitempty"` // it may not be delivered before this
	Sent      time.Duration `json:"sent"`
	Answered  time.Duration `json:"answered"`
	Outcome   Outcome       `json:"outcome"`
	ID        *ID           `json:"id,omitempty"` // nil unless the receipt named one, which a resend's may not
	Error     string        `json:"error,omitempty"`
}

// Order is what a subscription promises about the order of deliveries.
type Order string

// The orders of delivery.
const (
	AnyOrder   Order = "any"
	TotalOrder Order = "total" // such a subscription gets delayed messages at once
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
	// Unhurried is set if the consumer lags on purpose, so that its waits are not the broker's fault.
	Unhurried bool `json:"unhurried,omitempty"`
	// Interrupted is set if the topic's clients are closed at times, so that writes may pause.
	Interrupted bool `json:"interrupted,omitempty"`
	// Reader is set where nothing is acknowledged.
	Reader bool `json:"reader,omitempty"`
	// Leftovers is set for the reader of a topic that holds only what some subscription has yet to acknowledge.
	// It reads once the others are done.
	Leftovers bool `json:"leftovers,omitempty"`
	// MaxDeliver is that of a JetStream consumer which has one.
	MaxDeliver int `json:"maxDeliver,omitempty"`
	// Skew is set if the consumers don't share a connection. It is how long a delivery to one consumer may still be
	// in transit after another has got the receipt for acknowledging that message.
	Skew time.Duration `json:"skew,omitempty"`
}

// Delivery is the arrival of a message at a client, which may drop it before the consumer sees it.
type Delivery struct {
	Group
	Consumer string `json:"consumer"`
	Message
	ID ID            `json:"id"`
	At time.Duration `json:"at"`
	// Count is how often JetStream says that it has delivered the message.
	Count int `json:"count,omitempty"`
	// ConsumerSequence is JetStream's number for the delivery, or 0.
	ConsumerSequence uint64 `json:"consumerSequence,omitempty"`
}

// Copy is a message at one place in its topic. Without deduplication it may have several.
type Copy struct {
	Message
	ID ID `json:"id"`
}

// Ack is a consumer's acknowledgement of messages that it has seen.
type Ack struct {
	Group
	Messages []Copy        `json:"messages"`
	Sent     time.Duration `json:"sent"`
	Receipt  time.Duration `json:"receipt,omitempty"` // 0 if none was asked for, or none came
}

// Fault is the time from an injection to its healing, or an operation on the cluster.
type Fault struct {
	Kind   string        `json:"kind"`
	Detail string        `json:"detail"`
	From   time.Duration `json:"from"`
	To     time.Duration `json:"to"`
	// Operation is set for what an operator does, such as a move or a deletion. It excuses no wait.
	Operation bool `json:"operation,omitempty"`
	// ClockSkew is how far one node's clock was ahead, or behind if it is negative.
	ClockSkew time.Duration `json:"clockSkew,omitempty"`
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
		writeAll(e, "deletion", h.Deletions), writeAll(e, "undeduplicated", h.Undeduplicated),
		writeAll(e, "publish", h.Publishes), writeAll(e, "delivery", h.Deliveries), writeAll(e, "ack", h.Acks),
		writeAll(e, "table", h.Tables), writeAll(e, "pipeline", h.Pipelines),
		writeAll(e, "key-operation", h.KeyOperations), writeAll(e, "expiry", h.Expiries),
		writeAll(e, "object-operation", h.ObjectOperations),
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
