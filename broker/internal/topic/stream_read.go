package topic

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/subject"
	"github.com/weir/weir/metadata"
)

const (
	// maxUnpackedBytes bounds what one compressed entry may grow to for NATS readers.
	maxUnpackedBytes = 16 << 20
	// messageOverhead is about the size of a message.Message, and propertyOverhead of a message.Property.
	messageOverhead  = 112
	propertyOverhead = 32
	scanEntries      = 1024

	// unreadableHeader marks what stands in for a message that NATS readers can't be given.
	unreadableHeader = "Weir-Unreadable"
)

// unpacked is an entry as NATS readers see it: one message, with a valid subject, for each sequence.
type unpacked struct {
	entry.Entry
	messages []message.Message
	size     int
}

type unpackedKey struct {
	stream uint64
	first  int64
}

// unpackedCache keeps the latest compressed entries of a node, so that each is unpacked once
// however many consumers read it.
type unpackedCache struct {
	mu      sync.Mutex
	entries map[unpackedKey]*unpacked
	order   []unpackedKey
	bytes   int
}

func (c *unpackedCache) get(key unpackedKey) *unpacked {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.entries[key]
}

func (c *unpackedCache) put(key unpackedKey, u *unpacked, limit int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.entries[key] != nil {
		return
	}
	for ; len(c.order) > 0 && c.bytes+u.size > limit; c.order = c.order[1:] {
		c.bytes -= c.entries[c.order[0]].size
		delete(c.entries, c.order[0])
	}
	if c.entries == nil {
		c.entries = map[unpackedKey]*unpacked{}
	}
	c.entries[key], c.order, c.bytes = u, append(c.order, key), c.bytes+u.size
}

// unpacker turns a stream's entries into messages. It needs no lock.
type unpacker struct {
	service       *Service
	stream        uint64
	pulsarSubject []byte
}

func (t *Topic) unpacker() unpacker { return unpacker{t.service, t.stream.ID, t.stream.pulsarSubject} }

// all unpacks the first of entries, and more while they stay near the size of a read.
// It spares itself the work for known, which may be nil.
func (u unpacker) all(entries []entry.Entry, known *unpacked) []*unpacked {
	all, size := make([]*unpacked, 0, len(entries)), 0
	for _, e := range entries {
		one := known
		if known == nil || known.First() != e.First() {
			one = u.one(e)
		}
		if all, size = append(all, one), size+one.size; size > 2*u.service.maxReadBytes {
			break
		}
	}
	return all
}

func (u unpacker) one(e entry.Entry) *unpacked {
	info, _ := message.Peek(e.Body()) // it passed Check when it was published
	key, cache := unpackedKey{u.stream, e.First()}, &u.service.unpacked
	if info.Compressed {
		if cached := cache.get(key); cached != nil {
			return cached
		}
		e = slices.Clone(e) // so that the cache doesn't keep the block around it alive
	}
	messages, err := message.Unpack(e.Body(), maxUnpackedBytes)
	if err != nil {
		messages = slices.Repeat([]message.Message{standIn(e, info, err)}, e.Count())
	}
	result := &unpacked{Entry: e, messages: messages, size: len(e) + len(messages)*messageOverhead}
	for i := range messages {
		// A Pulsar producer can put anything in the subject's field.
		if m := &messages[i]; !subject.Valid(m.Subject) {
			m.Subject = u.pulsarSubject
		}
		result.size += len(messages[i].Properties) * propertyOverhead
	}
	if info.Compressed {
		result.size += int(min(info.PlainSize, maxUnpackedBytes))
		cache.put(key, result, int(u.service.config.Memory.Reads.Limit()/4))
	}
	return result
}

// standIn returns the message that says why the real one can't be shown. It has the stored bytes
// where those belong to one message alone.
func standIn(e entry.Entry, info message.Info, cause error) message.Message {
	var m message.Message
	reason := "malformed"
	switch {
	case errors.Is(cause, message.ErrTooLarge):
		reason = "too large"
	case info.Encrypted:
		reason = "encrypted"
	case info.Chunks > 0:
		reason = fmt.Sprintf("chunk %d of %d", info.ChunkID+1, info.Chunks)
	}
	if info.Count == 1 && (info.Encrypted || info.Chunks > 0) {
		m, _ = message.Whole(e.Body(), 0) // it can fail only where Check would have
	}
	m.Properties = append(m.Properties, message.Property{Name: unreadableHeader, Value: reason})
	return m
}

// StoredMessage is one message of a stream.
type StoredMessage struct {
	message.Message
	Sequence int64
	Time     time.Time
}

var errNoMessage = Refusef(NoMessage, "no message found")

// matches reports whether any of the filters takes a subject. No filter at all takes every one.
func matches(filters []string, s []byte) bool {
	return len(filters) == 0 || slices.ContainsFunc(filters, func(filter string) bool { return subject.Match(filter, s) })
}

// FirstMessage returns the first message in [from, to) that the filters take.
func (t *Topic) FirstMessage(ctx context.Context, from, to int64, filters ...string) (StoredMessage, error) {
	if err := t.catchUp(ctx); err != nil {
		return StoredMessage{}, err
	}
	return t.findMessage(ctx, from, to, filters, false)
}

// LastMessage returns the last message that the filters take.
func (t *Topic) LastMessage(ctx context.Context, filters ...string) (StoredMessage, error) {
	if err := t.catchUp(ctx); err != nil {
		return StoredMessage{}, err
	}
	// A log is read forwards, so this looks at ever larger stretches from its end.
	first, to := t.Bounds()
	for span := int64(1); to > first; to, span = to-span, span*2 {
		if m, err := t.findMessage(ctx, to-span, to, filters, true); !errors.Is(err, errNoMessage) {
			return m, err
		}
	}
	return StoredMessage{}, errNoMessage
}

func (t *Topic) findMessage(ctx context.Context, from, to int64, filters []string, last bool) (StoredMessage, error) {
	first, end := t.Bounds()
	found, result := StoredMessage{}, errNoMessage
	for from, to = max(from, first), min(to, end); from < to && (last || result != nil); {
		entries, err := t.readUnpacked(ctx, from, int(min(to-from, scanEntries)))
		if err != nil {
			return found, err
		} else if len(entries) == 0 {
			break
		}
		t.mu.Lock()
		q := t.queue()
		for _, e := range entries {
			for sequence := max(from, e.First()); sequence < min(to, e.End()) && (last || result != nil); sequence++ {
				if m := e.messages[sequence-e.First()]; matches(filters, m.Subject) && (q == nil || !q.cursor.Acked(sequence)) {
					found, result = StoredMessage{m, sequence, e.Time()}, nil
				}
			}
			from = e.End()
		}
		t.mu.Unlock()
	}
	return found, result
}

func (t *Topic) readUnpacked(ctx context.Context, from int64, maxEntries int) ([]*unpacked, error) {
	var u unpacker
	if err := t.withStream(func() error { u = t.unpacker(); return ctx.Err() }); err != nil {
		return nil, err
	}
	entries, err := t.Read(ctx, from, maxEntries)
	return u.all(entries, nil), err
}

// catchUp waits for the appends so far and applies the limits, so that an answer reflects all that
// its client has published.
func (t *Topic) catchUp(ctx context.Context) error {
	if err := t.await(ctx, t.afterAppends); err != nil {
		return err
	}
	return t.tendStream(ctx)
}

// StreamInfo describes a stream at one moment.
type StreamInfo struct {
	*metadata.Stream
	Messages, Bytes int64
	// First and End bound its sequences. The times are zero where there is no such message.
	First, End          int64
	FirstTime, LastTime time.Time
	Consumers           int
}

// StreamInfo describes the stream.
func (t *Topic) StreamInfo(ctx context.Context) (info StreamInfo, err error) {
	if err = t.catchUp(ctx); err == nil {
		err = t.withStream(func() error {
			info.Stream, info.Consumers = t.stream.Stream, len(t.pullConsumers())
			info.First, info.End = t.Bounds()
			info.Messages, info.Bytes = t.usage(info.End)
			return nil
		})
	}
	if err == nil && info.First < info.End {
		info.FirstTime, err = t.timeOf(ctx, info.First)
	}
	if err == nil {
		info.LastTime, err = t.timeOf(ctx, info.End-1)
	}
	return info, err
}
