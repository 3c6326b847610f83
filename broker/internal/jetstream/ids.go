package jetstream

import (
	"bytes"
	"cmp"
	"context"
	"hash/maphash"
	"time"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/topic"
)

const (
	idHeader = "Nats-Msg-Id"

	// maxMessageIDs bounds the ids that a stream remembers, and maxRebuildBytes how much of its
	// log a new owner reads to find them again.
	maxMessageIDs   = 500_000
	maxRebuildBytes = 256 << 20
)

func (b *Batch) hasIDs() bool {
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
	rebuilding chan struct{} // closed when the rebuild that is running has ended, or nil
	rebuilt    bool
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

// rebuildIDs reads the ids of the duplicate window back from the log, once. It releases the lock meanwhile.
func (s *lockedStream) rebuildIDs(ctx context.Context) (err error) {
	h, scheduler := s.handle, s.handle.topic.Env().Sched
	for running := s.ids.rebuilding; running != nil && err == nil; running = s.ids.rebuilding {
		s.topic.Unlocked(func() { err = scheduler.Wait(ctx, running) })
	}
	if s.ids.rebuilt || err != nil {
		return err
	}
	s.ids.rebuilding = make(chan struct{})
	defer func() {
		close(s.ids.rebuilding)
		s.ids.rebuilding = nil
	}()
	ctx, cancel := scheduler.WithTimeout(ctx, topic.LoadTimeout)
	defer cancel()
	if !h.saved.MessageIDs {
		h.saved.MessageIDs = true
		s.topic.SaveState()
	}
	if err := s.topic.Await(ctx, s.topic.State.WhenDurable); err != nil {
		return err
	}
	var table idTable
	length := s.DuplicateWindow
	s.topic.Unlocked(func() { table, err = h.readIDs(ctx, length) })
	if err == nil {
		s.ids.idTable, s.ids.rebuilt = table, true
	}
	return cmp.Or(s.topic.Stopped(), err)
}

// readIDs returns the ids of the messages that were stored within a window of that length.
func (h *Stream) readIDs(ctx context.Context, length time.Duration) (table idTable, err error) {
	stored := h.topic.Stored()
	_, end := stored.Bounds()
	ledgers := stored.Ledgers()
	window := h.duplicateWindow(ledgers, length)
	from, err := stored.FindTime(ctx, window.cutoff)
	if err != nil {
		return table, err
	}
	from = max(min(from, window.skewedFrom), ledgers.StartOfLast(maxRebuildBytes))
	err = stored.Scan(ctx, from, end, func(e entry.Entry) {
		info, _ := message.Peek(e.Body()) // It passed Check when it was published.
		if string(info.Producer) != message.NATSProducer || !bytes.Contains(e.Body(), []byte(idHeader)) {
			return
		}
		storedAt := window.storedAt(e)
		if storedAt < window.start {
			return
		}
		messages, _ := message.Unpack(e.Body(), 0) // What can't be unpacked didn't come through NATS.
		for i := range messages {
			table.add(messageID(&messages[i]), e.First()+int64(i), storedAt)
		}
	})
	return table, err
}
