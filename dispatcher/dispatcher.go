package dispatcher

import (
	"time"

	"github.com/weir/weir/cursor"
)

// Read asks for contiguous entries, starting with the one that holds the sequence From.
type Read struct {
	From       int64
	MaxEntries int
}

// Entry is what the dispatcher needs to know of a stored batch.
type Entry struct {
	// First is the sequence of its first message, and Count, at least 1, the number of messages.
	First int64
	Count int

	// Key is the Slot of its key. It is needed where NeedsKeys says so.
	Key uint16
	// DeliverAt is the earliest time to deliver it, in Unix milliseconds, or 0.
	// Only Shared and KeyShared wait for it.
	DeliverAt int64
	// Chunk is the same nonzero number for all chunks of one message, such as a hash of its
	// UUID, and 0 for other entries. Only Shared and KeyShared need it.
	Chunk uint64

	// Excluded marks the messages that a Pull subscription's filter rejects, which then count as
	// acknowledged: message i is bit i%64 of word i/64. Missing words are zero.
	Excluded []uint64
	// Sizes holds what each message costs a pull that has a byte limit. Missing sizes are zero.
	Sizes []int32
}

func (e *Entry) end() int64 { return e.First + int64(e.Count) }

// Delivery hands an entry, or for Pull a run of its messages, to a consumer.
type Delivery struct {
	Consumer ConsumerID
	// Index is the entry's place in the slice given to Dispatch.
	Index int
	// Messages is the number of messages delivered, which is what the consumer was charged.
	Messages int
	// Redeliveries counts how often a Shared or KeyShared consumer has sent the entry back, or
	// for Pull how often these messages were delivered before.
	Redeliveries int
	// Unacked is nil unless the entry is partly acknowledged. Then bit i%64 of word i/64 is set
	// if message i is still wanted. Pull doesn't use it.
	Unacked []uint64

	// For Pull, the run is the sequences [First, First+Messages), and their consumer sequences
	// count up from ConsumerSeq.
	First, ConsumerSeq int64
}

// strategy is the part of a dispatcher that depends on the subscription's type.
type strategy interface {
	// join adds a consumer to d.consumers, or refuses it and changes nothing.
	join(c *consumer) error
	// leave is called after a consumer has been removed from d.consumers.
	leave(c *consumer)
	// advance acts on the deadlines that have passed.
	advance(now time.Time)
	deadline() (time.Time, bool)
	plan(end int64) (Read, bool)
	dispatch(entries []Entry, now time.Time)
	// ack is called with a range at or above the floor, before the cursor acknowledges it.
	ack(from, to int64)
	redeliver(c *consumer, firsts []int64)
	// reset forgets every message.
	reset()
	// stall explains why plan found nothing to read, given a backlog and a consumer.
	stall(end int64) Stall
	// count fills in the numbers of messages that are out and of entries that are delayed.
	count(s *Stats)
}

// Dispatcher hands out the messages of one subscription.
type Dispatcher struct {
	config   Config
	cursor   *cursor.Cursor
	strategy strategy
	selector Selector // or nil
	limits   Limits
	unacked  int64 // the sum of the consumers' counts

	consumers []*consumer // in the order in which the strategy prefers them
	byID      map[ConsumerID]*consumer

	position       int64 // every message below it is acknowledged or known to the strategy
	bounds         entryBounds
	minReadEntries int // raised while reads find nothing to deliver

	deliveries  []Delivery
	served      []*consumer // those with a delivery in the current Dispatch
	entriesRead uint64
}

// New returns a dispatcher with no consumers, positioned at the cursor's floor.
// It panics if the cursor is missing or the type unknown.
func New(config Config) *Dispatcher {
	d := &Dispatcher{
		config:   config.withDefaults(),
		cursor:   config.Cursor,
		byID:     map[ConsumerID]*consumer{},
		position: config.Cursor.Floor(),
	}
	switch config.Type {
	case Exclusive, Failover:
		d.strategy = &single{Dispatcher: d}
	case Shared, KeyShared:
		d.strategy = newShared(d)
	case Pull:
		d.strategy = newPuller(d)
	default:
		panic("dispatcher: unknown subscription " + config.Type.String())
	}
	return d
}

// Type returns the subscription's type. To change it, make a new dispatcher on the same cursor.
func (d *Dispatcher) Type() Type { return d.config.Type }

// NextRead returns the read to do next, given that the log's confirmed messages end at end.
// It reserves nothing, so the caller may drop the read or ask for fewer entries.
// It also acts on deadlines, which for Pull can change the cursor.
func (d *Dispatcher) NextRead(now time.Time, end int64) (Read, bool) {
	d.strategy.advance(now)
	if d.selector != nil {
		return d.planSelected(end)
	}
	return d.strategy.plan(end)
}

// NextDeadline returns the time at which to call NextRead even if nothing else happens.
// Ask again after NextRead, Dispatch, Nak, InProgress and SetPullConfig, which can bring it forward.
func (d *Dispatcher) NextDeadline() (time.Time, bool) { return d.strategy.deadline() }

// Dispatch hands out the entries that a read returned, which are in order. Sequences that the
// log skipped, from read.From on, are gone and count as acknowledged. With no entries it does
// nothing: if the log has nothing left at or above read.From, call AckBelow with its end.
//
// Deliveries are in the order in which to send them. The slice is valid until the next Dispatch;
// entries is not kept.
func (d *Dispatcher) Dispatch(read Read, entries []Entry, now time.Time) []Delivery {
	d.deliveries = d.deliveries[:0]
	d.entriesRead += uint64(len(entries))
	next := read.From
	for i := range entries {
		d.acknowledge(next, entries[i].First)
		next = entries[i].end()
	}

	before := d.position
	d.strategy.dispatch(entries, now)

	// A stretch of delayed, filtered or blocked entries uses no permits, so a read that is
	// sized by permits alone could crawl through it one entry at a time.
	if len(d.deliveries) > 0 {
		d.minReadEntries = 0
	} else if d.position > before {
		d.minReadEntries = min(2*len(entries), d.config.maxReadEntries)
	}
	for _, c := range d.served {
		c.average.fold()
	}
	clear(d.served)
	d.served = d.served[:0]
	d.bounds.sweep(d.cursor.Floor())
	d.bounds.compact(d.cursor, d.position)
	return d.deliveries
}

// deliver hands a whole entry to a consumer. messages is the number of its messages that are unacknowledged.
func (d *Dispatcher) deliver(c *consumer, index int, e *Entry, messages int64, redeliveries int) {
	c.charge(messages, redeliveries)
	if c.average.entries == 0 {
		d.served = append(d.served, c)
	}
	c.average.note(messages)

	var mask []uint64
	if messages < int64(e.Count) {
		mask = make([]uint64, (e.Count+63)/64)
		for i := range e.Count {
			if !d.cursor.Acked(e.First + int64(i)) {
				mask[i/64] |= 1 << (i % 64)
			}
		}
	}
	d.deliveries = append(d.deliveries, Delivery{
		Consumer: c.id, Index: index, Messages: int(messages), Redeliveries: redeliveries, Unacked: mask,
	})
}

// Ack acknowledges [from, to), whoever holds it. The caller keeps the range within the log.
// Under AckAll it covers everything below too. To terminate a Pull message, acknowledge it.
func (d *Dispatcher) Ack(from, to int64) {
	if d.config.Type == Pull && d.config.Pull.AckPolicy == AckAll && from < to {
		from = 0
	}
	d.acknowledge(from, to)
}

// AckBelow acknowledges everything below seq.
func (d *Dispatcher) AckBelow(seq int64) {
	floor := d.cursor.Floor()
	d.acknowledge(floor, seq)
	if s, ok := d.strategy.(*shared); ok && seq > floor {
		s.delayed.retain(func(t timer) bool { return !d.entryAcked(t.seq) })
	}
}

// Discard acknowledges [from, to) because the log no longer has those messages. Unlike Ack, it never covers more.
func (d *Dispatcher) Discard(from, to int64) { d.acknowledge(from, to) }

func (d *Dispatcher) acknowledge(from, to int64) {
	if from = max(from, d.cursor.Floor()); from < to {
		d.strategy.ack(from, to)
		d.cursor.Ack(from, to)
	}
}

// EntryEnd returns the end of the entry that holds seq, for an acknowledgement that names an
// entry without its count. It knows the entries that were dispatched since New or SeekTo; for
// others the caller must ask the log. For an entry that was wholly acknowledged long ago it may
// return less than the true end, which is harmless, since either way nothing new is acknowledged.
func (d *Dispatcher) EntryEnd(seq int64) (end int64, known bool) {
	if seq < d.bounds.swept {
		return seq + 1, true
	}
	return d.bounds.endOf(seq)
}

// EntriesIn returns the first sequences of the entries that hold any of [from, to), for [Dispatcher.Redeliver].
// It knows the entries that were dispatched since New or SeekTo, and may leave out those that are acknowledged.
func (d *Dispatcher) EntriesIn(from, to int64) (firsts []int64) {
	for from < to {
		first, end, ok := d.bounds.find(from)
		if !ok || first >= to {
			break
		}
		firsts, from = append(firsts, first), end
	}
	return firsts
}

// entryAcked reports whether all of an entry that was dispatched before is acknowledged.
func (d *Dispatcher) entryAcked(first int64) bool {
	if !d.cursor.Acked(first) {
		return false
	}
	end, _ := d.EntryEnd(first)
	return d.cursor.Unacked(first, end) == 0
}

// Redeliver takes back entries from a consumer, to be delivered again. For Shared and KeyShared it takes the
// entries in firsts that the consumer holds, or all that it holds if firsts is empty. Taking back one chunk takes
// back the other chunks of its message too. Exclusive and Failover ignore firsts, and rewind to the floor if the
// consumer is the active one. Pull has Nak instead.
func (d *Dispatcher) Redeliver(id ConsumerID, firsts []int64) {
	if c := d.byID[id]; c != nil {
		d.strategy.redeliver(c, firsts)
	}
}

// SeekTo makes seq the next message: everything below it is acknowledged, and nothing else is
// acknowledged or out. Consumers stay, with their permits.
func (d *Dispatcher) SeekTo(seq int64) {
	d.cursor.Reset(seq)
	d.position = d.cursor.Floor()
	d.bounds = entryBounds{}
	d.minReadEntries = 0
	d.strategy.reset()
}

// Position returns the sequence at which reading goes on, redeliveries aside.
func (d *Dispatcher) Position() int64 {
	d.position = d.cursor.NextUnacked(d.position)
	return d.position
}
