package topic

import (
	"bytes"
	"context"
	"hash/maphash"
	"sync"
	"time"

	"github.com/weir/weir/broker/internal/message"
)

const (
	idHeader = "Nats-Msg-Id"

	// maxMessageIDs bounds the ids that a stream remembers, and maxRecallBytes how much of its
	// log a new owner reads to find them again.
	maxMessageIDs  = 500_000
	maxRecallBytes = 256 << 20
)

func (b *StreamBatch) hasIDs() bool {
	for i := range b.Publications {
		if messageID(&b.Publications[i].Message) != "" {
			return true
		}
	}
	return false
}

func messageID(m *message.Message) string {
	for _, h := range m.Properties {
		if h.Name == idHeader {
			return h.Value
		}
	}
	return ""
}

// idHash stands for an id of any length.
type idHash [2]uint64

var idSeeds = [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}

func hashID(id string) idHash {
	return idHash{maphash.String(idSeeds[0], id), maphash.String(idSeeds[1], id)}
}

// messageIDs remembers the ids of recent messages. Only the log stores them: the first publish
// with an id reads them back, so a stream that has none pays nothing at takeover.
type messageIDs struct {
	recalling sync.Mutex // taken before the topic's lock
	recalled  bool       // guarded by recalling
	idTable
}

type idTable struct {
	sequences map[idHash]int64
	order     []seenID
}

type seenID struct {
	hash     idHash
	sequence int64
	// storedAt is an uptime of the node's clock, so that a jump of the time of day doesn't move the window.
	storedAt time.Duration
}

func (m *idTable) find(id string) (sequence int64, found bool) {
	if id != "" {
		sequence, found = m.sequences[hashID(id)]
	}
	return sequence, found
}

func (m *idTable) add(id string, sequence int64, storedAt time.Duration) {
	if id == "" {
		return
	}
	if len(m.order) >= maxMessageIDs {
		m.dropOldest()
	}
	if m.sequences == nil {
		m.sequences = map[idHash]int64{}
	}
	hash := hashID(id)
	m.sequences[hash], m.order = sequence, append(m.order, seenID{hash, sequence, storedAt})
}

func (m *idTable) forget(before time.Duration) {
	for len(m.order) > 0 && m.order[0].storedAt < before {
		m.dropOldest()
	}
}

func (m *idTable) dropOldest() {
	if oldest := m.order[0]; m.sequences[oldest.hash] == oldest.sequence {
		delete(m.sequences, oldest.hash)
	}
	if m.order = m.order[1:]; len(m.order) == 0 {
		*m = idTable{}
	}
}

// recallIDs reads the ids of the duplicate window back from the log, once.
func (t *Topic) recallIDs(ctx context.Context) error {
	var s *stream
	var length time.Duration
	if err := t.withStream(func() error { s, length = t.stream, t.stream.DuplicateWindow; return nil }); err != nil {
		return err
	}
	s.ids.recalling.Lock()
	defer s.ids.recalling.Unlock()
	if s.ids.recalled {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, loadTimeout)
	defer cancel()
	if err := t.update(ctx, t.noteMessageIDs); err != nil {
		return err
	}
	var table idTable
	_, end := t.Bounds()
	ledgers := t.log.Ledgers()
	window := t.duplicateWindow(ledgers, length)
	from, err := t.log.FindTime(ctx, window.cutoff)
	for from = max(min(from, window.skewedFrom), startOfLast(ledgers, maxRecallBytes)); err == nil && from < end; {
		from, err = t.recallSome(ctx, &table, window, from, end)
	}
	return t.withStream(func() error {
		if err == nil {
			s.ids.idTable = table
			s.ids.recalled = true
		}
		return err
	})
}

func (t *Topic) noteMessageIDs() error {
	if !t.facts.MessageIDs {
		t.facts.MessageIDs = true
		t.state.factsChanged()
	}
	return nil
}

func (t *Topic) recallSome(
	ctx context.Context, table *idTable, window duplicateWindow, from, end int64,
) (next int64, err error) {
	entries, err := t.log.Read(ctx, from, scanEntries, t.service.maxReadBytes)
	for _, e := range entries {
		end = e.End()
		if info, _ := message.Peek(e.Body()); string(info.Producer) != natsProducer || !bytes.Contains(e.Body(), []byte(idHeader)) {
			continue
		}
		storedAt := window.storedAt(e)
		if storedAt < window.start {
			continue
		}
		messages, _ := message.Unpack(e.Body(), 0) // what can't be unpacked didn't come through NATS
		for i := range messages {
			table.add(messageID(&messages[i]), e.First()+int64(i), storedAt)
		}
	}
	return end, err
}
