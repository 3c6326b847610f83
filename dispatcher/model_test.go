package dispatcher

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir/cursor"
)

// world drives a dispatcher with random events. A subscription type's model embeds it.
type world struct {
	*fixture
	rng    *rand.Rand
	acked  map[int64]bool // at or above base
	base   int64
	nextID ConsumerID
}

func newWorld(t *testing.T, seed uint64, configure func(*rand.Rand) Config) world {
	rng := rand.New(rand.NewPCG(seed, 0))
	// The bases put the edges of bitmap containers and pages inside the log.
	base := []int64{0, 1<<15 - 40, 1<<31 - 40, 1<<32 - 40}[rng.IntN(4)]
	config := configure(rng)
	config.Cursor = cursor.New(base)
	config.maxReadEntries = 1 + rng.IntN(20)
	return world{fixture: newFixture(t, config), rng: rng, acked: map[int64]bool{}, base: base}
}

// seedCount returns how many seeds to run: all of them, or a tenth with -short.
func seedCount(all uint64) uint64 {
	if testing.Short() {
		return all / 10
	}
	return all
}

func (w *world) oneIn(n int) bool { return w.rng.IntN(n) == 0 }

// someSeq favours the backlog, where events matter.
func (w *world) someSeq() int64 {
	from := w.base
	if !w.oneIn(5) {
		from = min(w.cursor.Floor(), w.end-1)
	}
	return from + w.rng.Int64N(min(w.end-from, 8<<w.rng.IntN(6)))
}

func (w *world) markAcked(from, to int64) {
	for seq := from; seq < to; seq++ {
		w.acked[seq] = true
	}
}

func (w *world) unacked(e Entry) (n int64) {
	for seq := e.First; seq < e.end(); seq++ {
		if !w.acked[seq] {
			n++
		}
	}
	return n
}

func (w *world) seek() {
	seq := w.someSeq()
	w.SeekTo(seq)
	clear(w.acked)
	w.markAcked(w.base, seq)
}

// loseEntry takes any entry but the last out of the log, as a trim or an accepted loss does.
func (w *world) loseEntry() {
	if len(w.log) > 1 {
		i := w.rng.IntN(len(w.log) - 1)
		w.log = slices.Delete(slices.Clone(w.log), i, i+1)
	}
}

// read does a read that may come back short, with events during it, and notes what the log skipped.
func (w *world) read(event func()) (Read, []Entry, bool) {
	read, ok := w.NextRead(w.now, w.end)
	if !ok {
		return read, nil, false
	}
	if read.MaxEntries < 1 || read.MaxEntries > w.config.maxReadEntries || read.From >= w.end {
		w.t.Fatalf("bad read %+v", read)
	}
	entries := w.fetch(read)
	if w.oneIn(3) {
		entries = entries[:1+w.rng.IntN(len(entries))]
	}
	for event != nil && w.oneIn(2) {
		event()
	}
	return read, entries, true
}

func (w *world) markSkipped(read Read, entries []Entry) {
	next := read.From
	for _, e := range entries {
		w.markAcked(next, e.First)
		next = e.end()
	}
}

// progress changes whenever a read achieves something.
func (w *world) progress() string {
	s := w.Stats()
	var untracked int
	if shared, ok := w.strategy.(*shared); ok {
		untracked = shared.queue.len()
	}
	return fmt.Sprint(w.Position(), w.cursor.Unacked(0, w.end), w.waiting(), s.Delayed, untracked, s.Consumers)
}

func (w *world) checkCursor() {
	for seq := w.base; seq < w.end; seq++ {
		if w.cursor.Acked(seq) != w.acked[seq] {
			w.t.Fatalf("sequence %d: the cursor has acked=%t", seq, w.cursor.Acked(seq))
		}
	}
}

// pushModel is what the clients of the four Pulsar types can observe, kept in the plainest way.
type pushModel struct {
	world
	members    map[ConsumerID]*member
	out        map[int64]outEntry // by first sequence
	nacks      map[int64]int
	active     ConsumerID
	latest     int64 // the clock may step back; this is the furthest it has been, in milliseconds
	sticky     bool
	outOfOrder bool
	chunked    [2]Entry     // the messages whose chunks are being published
	index      *fickleIndex // or nil
}

type member struct {
	ConsumerOptions
	permits    int64
	unwritable bool
}

type outEntry struct {
	Entry
	holder ConsumerID
}

func (m *pushModel) isShared() bool { return m.Type() == Shared || m.Type() == KeyShared }

func (m *pushModel) ids() []ConsumerID { return slices.Sorted(maps.Keys(m.members)) }

func (m *pushModel) holding(id ConsumerID) (n int64) {
	for _, o := range m.out {
		if o.holder == id {
			n += m.unacked(o.Entry)
		}
	}
	return n
}

func (m *pushModel) canTake(id ConsumerID) bool {
	c := m.members[id]
	return c.permits > 0 && !c.unwritable && (!m.isShared() || m.holding(id) < int64(m.config.maxUnacked))
}

func (m *pushModel) publishSome() {
	e := Entry{Count: 1 + m.rng.IntN(1+m.rng.IntN(6)), Key: uint16(m.rng.IntN(8) << 13)}
	if m.oneIn(40) {
		e.Count = 70
	}
	if m.oneIn(6) || m.index != nil && m.oneIn(2) {
		e.DeliverAt = m.now.UnixMilli() + m.rng.Int64N(50) - 5
	}
	if m.oneIn(4) {
		message := &m.chunked[m.rng.IntN(2)]
		if message.Chunk == 0 || m.oneIn(3) {
			*message = Entry{Key: e.Key, DeliverAt: e.DeliverAt, Chunk: uint64(m.end + 1)}
		}
		e = *message
	}
	m.publish(1, e)
}

func (m *pushModel) join(options ConsumerOptions) error {
	m.nextID++
	options.AllowOutOfOrder = m.outOfOrder
	err := m.Add(m.nextID, options)
	if err == nil {
		m.members[m.nextID] = &member{ConsumerOptions: options}
		m.elect()
	}
	return err
}

func (m *pushModel) joinSome() {
	options := ConsumerOptions{Name: fmt.Sprint(m.rng.IntN(5)), Priority: m.rng.IntN(2)}
	refused := m.Type() == Exclusive && len(m.members) > 0
	if m.sticky {
		quarter := uint16(m.rng.IntN(4) << 14)
		options.Ranges = []SlotRange{{quarter, quarter + 1<<14 - 1}}
		for _, c := range m.members {
			refused = refused || slices.Equal(c.Ranges, options.Ranges)
		}
	}
	equal(m.t, "refused", m.join(options) != nil, refused)
}

func (m *pushModel) leave(id ConsumerID) {
	m.Remove(id)
	delete(m.members, id)
	maps.DeleteFunc(m.out, func(_ int64, o outEntry) bool { return o.holder == id })
	m.elect()
}

func (m *pushModel) elect() {
	var active ConsumerID
	if ids := m.ids(); !m.isShared() && len(ids) > 0 {
		rank := func(id ConsumerID) string { return fmt.Sprint(m.members[id].Priority, m.members[id].Name) }
		slices.SortStableFunc(ids, func(a, b ConsumerID) int {
			return slices.Compare([]byte(rank(a)), []byte(rank(b)))
		})
		best := m.members[ids[0]].Priority
		ids = slices.DeleteFunc(ids, func(id ConsumerID) bool { return m.members[id].Priority != best })
		active = ids[m.config.Partition%len(ids)]
	}
	if active != m.active {
		m.active = active
		clear(m.out)
	}
	equal(m.t, "active consumer", m.Active(), active)
}

func (m *pushModel) nack(id ConsumerID) {
	var firsts []int64
	for !m.oneIn(5) {
		firsts = append(firsts, m.someSeq())
	}
	m.Redeliver(id, firsts)
	chunks := map[uint64]bool{}
	for _, first := range firsts {
		if o := m.out[first]; o.holder == id && o.Chunk != 0 {
			chunks[o.Chunk] = true
		}
	}
	for first, o := range m.out {
		if o.holder == id && (!m.isShared() || len(firsts) == 0 || slices.Contains(firsts, first) || chunks[o.Chunk]) {
			delete(m.out, first)
			if m.isShared() {
				m.nacks[first]++
			}
		}
	}
}

func (m *pushModel) ackWhole(o outEntry) {
	end, known := m.EntryEnd(o.First)
	if !known || end != o.end() {
		m.t.Fatalf("the entry at %d ends at %d (known: %t), want %d", o.First, end, known, o.end())
	}
	m.Ack(o.First, end)
	m.markAcked(o.First, end)
}

func (m *pushModel) forgetAcked() {
	maps.DeleteFunc(m.out, func(_ int64, o outEntry) bool { return m.unacked(o.Entry) == 0 })
}

func (m *pushModel) event() {
	defer m.forgetAcked()
	if m.index != nil {
		m.index.event()
	}
	ids := m.ids()
	if len(ids) == 0 {
		m.joinSome()
		return
	}
	id := ids[m.rng.IntN(len(ids))]
	switch op := m.rng.IntN(200); {
	case op < 60:
		m.publishSome()
	case op < 100:
		permits := 1 + m.rng.IntN(20)
		m.Flow(id, permits)
		m.members[id].permits += int64(permits)
	case op < 130:
		if firsts := slices.Sorted(maps.Keys(m.out)); len(firsts) > 0 {
			m.ackWhole(m.out[firsts[m.rng.IntN(len(firsts))]])
		}
	case op < 145:
		from := m.someSeq()
		to := min(from+1+m.rng.Int64N(5), m.end)
		m.Ack(from, to)
		m.markAcked(from, to)
	case op < 147:
		seq := m.someSeq()
		m.AckBelow(seq)
		m.markAcked(m.base, seq)
	case op < 162:
		m.nack(id)
	case op < 172:
		m.joinSome()
	case op < 179:
		m.leave(id)
	case op < 187:
		m.members[id].unwritable = m.oneIn(3)
		m.SetWritable(id, !m.members[id].unwritable)
	case op < 196:
		m.now = m.now.Add(time.Duration(m.rng.IntN(25_000)-3_000) * time.Microsecond)
	case op < 199:
		m.loseEntry()
	default:
		m.seek()
		clear(m.out)
		clear(m.nacks)
	}
}

// step does one read, and reports whether there was one to do.
func (m *pushModel) step(event func()) bool {
	m.latest = max(m.latest, m.now.UnixMilli())
	read, entries, ok := m.read(event)
	if !ok {
		return false
	}
	before := m.progress()
	m.markSkipped(read, entries)
	m.forgetAcked()
	for _, d := range m.Dispatch(read, entries, m.now) {
		m.checkDelivery(d, entries[d.Index])
	}
	if c := m.members[m.active]; c != nil && m.sticky {
		for _, e := range entries {
			if !inRanges(c.Ranges, e.Key) && m.cursor.Unacked(e.First, e.end()) == 0 {
				m.markAcked(e.First, e.end())
			}
		}
	}
	if event == nil && m.progress() == before {
		m.t.Fatalf("%+v achieved nothing", read)
	}
	return true
}

func (m *pushModel) checkDelivery(d Delivery, e Entry) {
	require := func(ok bool, rule string) {
		if !ok {
			m.t.Fatalf("%+v of %+v breaks the rule: %s", d, e, rule)
		}
	}
	c := m.members[d.Consumer]
	require(c != nil && m.canTake(d.Consumer), "the consumer can take an entry")
	require(m.out[e.First].holder == 0, "an entry is out once at a time")
	require(d.Messages > 0 && int64(d.Messages) == m.unacked(e), "exactly the unacknowledged messages are charged")
	require(d.Redeliveries == m.nacks[e.First], "redeliveries count negative acks")
	for i := range e.Count {
		require((d.Unacked == nil || d.Unacked[i/64]>>(i%64)&1 == 1) != m.acked[e.First+int64(i)], "the mask is exact")
	}
	require(m.isShared() || d.Consumer == m.active, "only the active consumer is served")
	require(!m.isShared() || e.DeliverAt <= m.latest, "never early")

	pinned := false
	for _, o := range m.out {
		if m.isShared() && e.Chunk != 0 && o.Chunk == e.Chunk {
			pinned = true
			require(o.holder == d.Consumer, "chunks go to one consumer")
		}
		require(m.Type() != KeyShared || m.outOfOrder || o.Key != e.Key || o.holder == d.Consumer,
			"a key is with one consumer")
	}
	for _, earlier := range m.log {
		if earlier.First >= e.First || m.out[earlier.First].holder != 0 || m.unacked(earlier) == 0 {
			continue
		}
		require(m.isShared() || m.sticky && !inRanges(c.Ranges, earlier.Key), "entries go in order")
		require(!m.isShared() || e.Chunk == 0 || earlier.Chunk != e.Chunk, "chunks go in order")
		// A chunk may wait for, or follow, the chunk before it.
		require(m.Type() != KeyShared || earlier.Key != e.Key || earlier.DeliverAt != 0 || pinned ||
			earlier.Chunk != 0 && m.outOfOrder, "a key goes in order")
	}
	if stats := m.consumer(d.Consumer); !pinned && m.Type() == KeyShared {
		require(inRanges(stats.Ranges, e.Key), "a key goes to its owner")
	}
	require(m.Type() != Exclusive || !m.sticky || inRanges(c.Ranges, e.Key), "the filter holds")
	for id, other := range m.members {
		require(m.Type() != Shared || pinned || other.Priority >= c.Priority || !m.canTake(id),
			"the best priority is served")
	}
	c.permits -= int64(d.Messages)
	m.out[e.First] = outEntry{e, d.Consumer}
}

func (m *pushModel) checkState() {
	m.checkCursor()
	for _, c := range m.Stats().Consumers {
		equal(m.t, "permits", c.Permits, m.members[c.ID].permits)
		equal(m.t, "unacked", c.Unacked, m.holding(c.ID))
	}
}

// checkIdle follows a NextRead that found nothing: no entry may be left that could go out.
func (m *pushModel) checkIdle() {
	limited := false
	if s, ok := m.strategy.(*shared); ok {
		limited = !s.canReadOn() || m.index != nil && m.index.reading
	}
	for _, e := range m.log {
		if m.unacked(e) == 0 || m.out[e.First].holder != 0 {
			continue
		}
		if m.Stall(m.end) == StallNone {
			m.t.Fatalf("%+v is undelivered, and no reason is given", e)
		}
		if m.isShared() && (limited || e.Chunk != 0 || e.DeliverAt > m.now.UnixMilli()) {
			continue
		}
		for _, c := range m.Stats().Consumers {
			eligible := m.canTake(c.ID) && (m.isShared() || c.ID == m.active)
			if m.Type() == KeyShared {
				eligible = eligible && inRanges(c.Ranges, e.Key)
				for _, o := range m.out {
					eligible = eligible && (m.outOfOrder || o.Key != e.Key || o.holder == c.ID)
				}
			}
			if eligible {
				m.t.Fatalf("%+v could go to consumer %d", e, c.ID)
			}
		}
	}
}

// drain has well-behaved consumers take everything.
func (m *pushModel) drain() {
	if m.sticky || len(m.members) == 0 {
		for _, id := range m.ids() {
			m.leave(id)
		}
		equal(m.t, "error", m.join(ConsumerOptions{}), nil)
		m.sticky = false
	}
	m.now = m.now.Add(time.Second)
	if m.index != nil {
		m.index.reading = false
	}
	for id, c := range m.members {
		m.SetWritable(id, true)
		m.Flow(id, 1<<20)
		c.unwritable, c.permits = false, c.permits+1<<20
	}
	for m.step(nil) || len(m.out) > 0 {
		for _, first := range slices.Sorted(maps.Keys(m.out)) {
			m.ackWhole(m.out[first])
		}
		m.forgetAcked()
	}
	m.checkState()
	equal(m.t, "floor", m.cursor.Floor(), m.end)
	if s, ok := m.strategy.(*shared); ok {
		left := len(s.tracks) + s.held + len(s.chunks) + len(s.delayed) + m.waiting()
		if m.index != nil {
			left += len(m.index.held)
		}
		if s.keys != nil {
			left += len(s.keys.holds) + len(s.keys.blocked)
		}
		equal(m.t, "state left behind", left, 0)
	}
}

func TestPushTypesMatchModel(t *testing.T) {
	for kind, seeds := range map[Type]uint64{Exclusive: 40, Failover: 40, Shared: 100, KeyShared: 150} {
		for seed := range seedCount(seeds) {
			t.Run(fmt.Sprint(kind, " seed ", seed), func(t *testing.T) { runPushModel(t, kind, seed, nil) })
		}
	}
}

func runPushModel(t *testing.T, kind Type, seed uint64, index *fickleIndex) {
	m := &pushModel{members: map[ConsumerID]*member{}, out: map[int64]outEntry{}, nacks: map[int64]int{}, index: index}
	m.world = newWorld(t, seed, func(rng *rand.Rand) Config {
		config := Config{
			Type: kind, Partition: rng.IntN(3), maxUnacked: 3 << rng.IntN(6),
			lookAhead: 2 << rng.IntN(8), maxDelayed: 1 << rng.IntN(7), ImpreciseReads: rng.IntN(5) == 0,
		}
		if index != nil {
			index.world, config.Delays = &m.world, index
		}
		return config
	})
	m.sticky = (kind == KeyShared || kind == Exclusive) && m.oneIn(4)
	m.outOfOrder = m.oneIn(4)
	m.publishSome()
	for range 300 {
		m.event()
		event := m.event
		if m.oneIn(2) {
			event = nil
		}
		if m.oneIn(2) && !m.step(event) {
			m.checkIdle()
		}
		if m.oneIn(8) {
			m.checkState()
		}
	}
	m.drain()
}
