package jetstream

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/subject"
	"github.com/weir/weir/broker/internal/topic"
)

const (
	// maxUnpackedBytes bounds what one compressed entry may grow to when the broker looks into it.
	maxUnpackedBytes = 16 << 20
	// messageOverhead is about the size of a message.Message, and propertyOverhead of a message.Property.
	messageOverhead  = 112
	propertyOverhead = 32

	// unreadableHeader marks the placeholder for a message that NATS readers can't be given.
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
	env           *topic.Env
	cache         *unpackedCache
	stream        uint64
	pulsarSubject []byte
}

func (s *lockedStream) unpacker() unpacker {
	return unpacker{s.handle.topic.Env(), &s.handle.feature.unpacked, s.ID, s.pulsarSubject}
}

// all unpacks the first of entries, and more while they stay near the size of a read.
// It spares itself the work for known, which may be nil.
func (u unpacker) all(entries []entry.Entry, known *unpacked) []*unpacked {
	all, size := make([]*unpacked, 0, len(entries)), 0
	for _, e := range entries {
		one := known
		if known == nil || known.First() != e.First() {
			one = u.one(e)
		}
		all, size = append(all, one), size+one.size
		if size > 2*u.env.MaxReadBytes() {
			break
		}
	}
	return all
}

func (u unpacker) one(e entry.Entry) *unpacked {
	info, _ := message.Peek(e.Body()) // it passed Check when it was published
	key, cache := unpackedKey{u.stream, e.First()}, u.cache
	if info.Compressed {
		if cached := cache.get(key); cached != nil {
			return cached
		}
		e = slices.Clone(e) // so that the cache doesn't keep the block around it alive
	}
	messages, err := message.Unpack(e.Body(), maxUnpackedBytes)
	if err != nil {
		messages = slices.Repeat([]message.Message{placeholder(e, info, err)}, e.Count())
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
		cache.put(key, result, int(u.env.Memory.Reads.Limit()/4))
	}
	return result
}

// placeholder returns the message that says why the real one can't be shown. It has the stored bytes
// where those belong to one message alone.
func placeholder(e entry.Entry, info message.Info, cause error) message.Message {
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
