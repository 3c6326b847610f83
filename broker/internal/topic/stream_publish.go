package topic

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/weir/weir/broker/internal/message"
)

const (
	// natsProducer is the producer that Pulsar clients see on what came through NATS.
	natsProducer = "weir-nats"

	expectedStreamHeader = "Nats-Expected-Stream"
	expectedLastHeader   = "Nats-Expected-Last-Sequence"

	// maxHeaders keeps a message of the largest size within the frame that Pulsar clients take.
	maxHeaders = 1000
)

// unsupportedHeaders start the headers that ask for something, and so must not pass as data.
var unsupportedHeaders = []string{"Nats-Expected-", "Nats-Rollup", "Nats-TTL", "Nats-Schedule", "Nats-Batch-", "Nats-Incr"}

var builders = sync.Pool{New: func() any { return new(message.Builder) }}

// Publication is a NATS message on its way into a stream.
type Publication struct {
	message.Message
	// Size is that of its headers and payload as they were sent.
	Size int
}

// Outcome is what became of a Publication.
type Outcome struct {
	// Sequence is the message's, or for a duplicate the original's.
	Sequence  int64
	Duplicate bool
	// Err is why it was certainly not stored. The door sets it beforehand to have one left out.
	Err error
}

// StreamBatch is publications that become one entry.
type StreamBatch struct {
	Publications []Publication
	// Outcomes has an element for each publication.
	Outcomes []Outcome
	// Bytes is about what the entry will take, and Held what the door keeps until Done.
	Bytes, Held int64
	// Done is called once, with the topic's lock held, when the outcomes are confirmed. After an
	// error it is unknown whether the messages are stored. Batches finish in order, so a duplicate
	// is never answered ahead of its original.
	Done func(error)
}

// Store appends a batch to the stream. It waits for memory, and keeps nothing of the publications.
// After an error nothing is stored and Done isn't called. The pause is how long the publish rate
// would have the door stop reading; the door caps it.
func (t *Topic) Store(ctx context.Context, b StreamBatch) (pause time.Duration, err error) {
	if b.hasIDs() {
		if err := t.recallIDs(ctx); err != nil {
			return 0, err
		}
	}
	share := t.service.config.Memory.Publishes
	if err := share.Acquire(ctx, b.Bytes+b.Held); err != nil {
		return 0, err
	}
	defer share.Release(b.Bytes)
	builder := builders.Get().(*message.Builder)
	defer builders.Put(builder)

	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.streamErr(); err != nil {
		share.Release(b.Held)
		return 0, err
	}
	now, first := time.Now(), t.stream.sizes.end()
	t.gather(b, builder, now)
	held, done := b.Held, b.Done
	item := pending{then: func(err error) { share.Release(held); done(err) }}
	if builder.Count() == 0 {
		t.afterAppends(item.then)
		return 0, nil
	}
	item.entry = builder.Finish(natsProducer, first, t.service.Now())
	share.Force(int64(len(item.entry)))
	t.append(item, now)
	return t.publishRate.wait(now), nil
}

// gather decides each publication's outcome, and adds those that are to be stored.
func (t *Topic) gather(b StreamBatch, builder *message.Builder, now time.Time) {
	s := t.stream
	first, blocked := s.sizes.end(), t.streamBlocker(now)
	messages, size := t.usage(first)
	uptime := t.service.config.Clock.Uptime()
	s.ids.forget(uptime - s.DuplicateWindow)
	for i := range b.Publications {
		p, outcome := &b.Publications[i], &b.Outcomes[i]
		if outcome.Err != nil {
			continue
		}
		id, added := messageID(&p.Message), int64(builder.Count())
		if outcome.Err = s.checkMessage(p); outcome.Err != nil {
			continue
		}
		if outcome.Sequence, outcome.Duplicate = s.ids.find(id); outcome.Duplicate {
			continue
		}
		if outcome.Sequence, outcome.Err = first+added, blocked; outcome.Err == nil {
			outcome.Err = checkLastSequence(p, outcome.Sequence)
		}
		if outcome.Err == nil {
			outcome.Err = s.checkRoom(messages+added+1, size+int64(builder.Size()+p.storedSize()))
		}
		if outcome.Err == nil {
			builder.Add(p.Message)
			s.ids.add(id, outcome.Sequence, uptime)
		}
	}
}

// storedSize is about what the message takes in an entry of its own.
func (p *Publication) storedSize() int {
	const framing = 80
	return len(p.Subject) + p.Size + framing
}

// streamBlocker is publishBlocker for publishers that aren't attached as producers.
func (t *Topic) streamBlocker(now time.Time) error {
	if p := t.anyProducer(); p != nil && p.options.Access != SharedAccess {
		return Refusef(StreamFull, "topic %s has an exclusive producer", t.name)
	}
	// A full stream refuses each message for itself, in the words that clients know.
	if err := t.publishBlocker(now); err != nil && t.streamFull() == nil {
		return Refusef(StreamFull, "%v", err)
	}
	return nil
}

// checkMessage applies the rules that don't depend on what the stream holds.
func (s *stream) checkMessage(p *Publication) error {
	switch {
	case s.MaxMessageSize > 0 && p.Size > s.MaxMessageSize:
		return Refusef(MessageTooLarge, "message size exceeds maximum allowed")
	case s.MaxBytes > 0 && int64(p.storedSize()) > s.MaxBytes:
		return Refusef(StreamFull, "message is larger than the stream's max_bytes")
	case len(p.Properties) > maxHeaders:
		return Refusef(BadRequest, "the message has %d headers; the limit is %d", len(p.Properties), maxHeaders)
	}
	for _, h := range p.Properties {
		switch {
		case h.Name == expectedStreamHeader && h.Value != s.Name:
			return Refusef(WrongStream, "expected stream does not match")
		case h.Name == expectedStreamHeader, h.Name == expectedLastHeader:
		case slices.ContainsFunc(unsupportedHeaders, func(prefix string) bool { return strings.HasPrefix(h.Name, prefix) }):
			return Refusef(Unsupported, "the header %.100s is not supported", h.Name)
		}
	}
	return nil
}

// checkLastSequence applies the condition to a message that would get that sequence, which is
// also the last one's as JetStream counts.
func checkLastSequence(p *Publication, sequence int64) error {
	for _, h := range p.Properties {
		if h.Name != expectedLastHeader {
			continue
		}
		if expected, err := strconv.ParseInt(h.Value, 10, 64); err != nil || expected != sequence {
			return Refusef(WrongLastSequence, "wrong last sequence: %d", sequence)
		}
	}
	return nil
}
