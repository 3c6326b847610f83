package dispatcher

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

// pullModel keeps a record for every pending message and every waiting pull.
type pullModel struct {
	world
	pulls       []*waitingPull
	pending     map[int64]*pendingMessage
	consumerSeq int64
}

type waitingPull struct {
	id             ConsumerID
	permits, bytes int64
	limited        bool
	unwritable     bool
}

type pendingMessage struct {
	deadline    time.Time
	due         bool
	deliveries  int
	consumerSeq int64
}

func (m *pullModel) publishSome() {
	e := Entry{Count: 1 + m.rng.IntN(9)}
	if m.oneIn(3) {
		e.Excluded = []uint64{m.rng.Uint64N(1 << e.Count)}
	}
	for range e.Count {
		e.Sizes = append(e.Sizes, 10*m.rng.Int32N(4))
	}
	m.publish(1, e)
}

func (m *pullModel) pull(batch int, bytes int64) {
	m.nextID++
	m.attach(m.nextID, batch, ConsumerOptions{MaxBytes: bytes})
	m.pulls = append(m.pulls, &waitingPull{id: m.nextID, permits: int64(batch), bytes: bytes, limited: bytes > 0})
}

func (m *pullModel) ack(seq int64) {
	m.Ack(seq, seq+1)
	m.acked[seq] = true
	if m.config.Pull.AckPolicy == AckAll {
		m.markAcked(m.base, seq)
	}
}

func (m *pullModel) expire(seq int64) {
	m.pending[seq].due = true
	if limit := m.config.Pull.MaxDeliver; limit > 0 && m.pending[seq].deliveries >= limit {
		m.acked[seq] = true
	}
}

func (m *pullModel) forgetAcked() {
	maps.DeleteFunc(m.pending, func(seq int64, _ *pendingMessage) bool { return m.acked[seq] })
}

func (m *pullModel) event() {
	defer m.forgetAcked()
	seq := m.someSeq()
	p := m.pending[seq]
	switch op := m.rng.IntN(200); {
	case op < 40:
		m.publishSome()
	case op < 80:
		m.pull(1+m.rng.IntN(12), max(0, 10*m.rng.Int64N(20)-100))
	case op < 125:
		m.ack(seq)
	case op < 140:
		m.Nak(seq, 0, m.now)
		if p != nil {
			m.expire(seq)
		}
	case op < 155:
		delay := time.Duration(1+m.rng.IntN(200)) * time.Millisecond
		m.Nak(seq, delay, m.now)
		if p != nil {
			p.due, p.deadline = false, m.now.Add(delay)
		}
	case op < 170:
		m.InProgress(seq, m.now)
		if p != nil {
			p.due, p.deadline = false, m.now.Add(m.config.Pull.AckWait)
		}
	case op < 187:
		m.now = m.now.Add(time.Duration(m.rng.IntN(5)) * 10 * time.Millisecond)
	case op < 197 && len(m.pulls) > 0:
		i := m.rng.IntN(len(m.pulls))
		if pull := m.pulls[i]; m.oneIn(2) {
			pull.unwritable = !pull.unwritable
			m.SetWritable(pull.id, !pull.unwritable)
		} else {
			m.Remove(pull.id)
			m.pulls = slices.Delete(m.pulls, i, i+1)
		}
	case op == 198:
		m.loseEntry()
	case op == 199:
		m.seek()
		clear(m.pending)
	}
}

func (m *pullModel) oldestPull() int {
	return slices.IndexFunc(m.pulls, func(p *waitingPull) bool { return !p.unwritable })
}

func (m *pullModel) full() bool {
	return m.config.Pull.AckPolicy != AckNone && len(m.pending) >= m.config.Pull.MaxAckPending
}

func (m *pullModel) anyDue() bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(m.pending)), func(p *pendingMessage) bool { return p.due })
}

func (m *pullModel) firstNew() int64 {
	seq := m.base
	for m.acked[seq] || m.pending[seq] != nil {
		seq++
	}
	return seq
}

// predict hands out entries one message at a time, and describes each delivery and finished pull.
func (m *pullModel) predict(entries []Entry) (sent []string, finished []FinishedPull) {
	finish := func(i int) {
		p := m.pulls[i]
		finished = append(finished, FinishedPull{p.id, p.permits > 0})
		m.pulls = slices.Delete(m.pulls, i, i+1)
	}
	send := func(e Entry, seq int64, p *pendingMessage) bool {
		size, i := int64(e.Sizes[seq-e.First]), m.oldestPull()
		for ; i >= 0 && m.pulls[i].limited && m.pulls[i].bytes < size; i = m.oldestPull() {
			finish(i)
		}
		if i < 0 {
			return false
		}
		pull := m.pulls[i]
		m.consumerSeq++
		sent = append(sent, fmt.Sprint(pull.id, seq, m.consumerSeq, p.deliveries))
		p.deliveries, p.due, p.deadline = p.deliveries+1, false, m.now.Add(m.config.Pull.AckWait)
		pull.permits--
		if pull.limited {
			pull.bytes -= size
		}
		if pull.permits == 0 || pull.limited && pull.bytes == 0 {
			finish(i)
		}
		return true
	}
	for _, e := range entries {
		for seq := e.First; seq < e.end(); seq++ {
			if p := m.pending[seq]; p != nil && p.due {
				send(e, seq, p)
			}
		}
		for seq := m.firstNew(); !m.anyDue() && e.First <= seq && seq < e.end(); seq = m.firstNew() {
			p := &pendingMessage{consumerSeq: m.consumerSeq + 1}
			if !e.excludes(seq) && (m.full() || !send(e, seq, p)) {
				break
			}
			if e.excludes(seq) || m.config.Pull.AckPolicy == AckNone {
				m.acked[seq] = true
			} else {
				m.pending[seq] = p
			}
		}
	}
	return sent, finished
}

func (m *pullModel) step(event func()) bool {
	for seq, p := range m.pending {
		if !p.due && !p.deadline.After(m.now) {
			m.expire(seq)
		}
	}
	m.forgetAcked()
	read, entries, ok := m.read(event)
	if !ok {
		if m.oldestPull() >= 0 && (m.anyDue() || !m.full() && m.firstNew() < m.end) {
			m.t.Fatal("a pull waits although there is a message for it")
		}
		if next, ok := m.NextDeadline(); ok && !next.After(m.now) {
			m.t.Fatal("the next deadline has passed, so the loop would spin")
		}
		return false
	}
	before := m.progress()
	m.markSkipped(read, entries)
	m.forgetAcked()
	want, finished := m.predict(entries)
	var got []string
	for _, d := range m.Dispatch(read, entries, m.now) {
		if e := entries[d.Index]; d.First < e.First || d.First+int64(d.Messages) > e.end() {
			m.t.Fatalf("%+v is not within %+v", d, e)
		}
		for i := range int64(d.Messages) {
			got = append(got, fmt.Sprint(d.Consumer, d.First+i, d.ConsumerSeq+i, d.Redeliveries))
		}
	}
	if !slices.Equal(got, want) || !slices.Equal(m.Finished(), finished) {
		m.t.Fatalf("sent %q and finished %v, want %q and %v", got, m.Finished(), want, finished)
	}
	if event == nil && m.progress() == before {
		m.t.Fatalf("%+v achieved nothing", read)
	}
	return true
}

func (m *pullModel) checkState() {
	m.checkCursor()
	got := m.PullInfo()
	want := got
	want.AckPending, want.Waiting, want.Redelivered = int64(len(m.pending)), len(m.pulls), 0
	want.DeliveredConsumerSeq, want.AckFloorConsumerSeq = m.consumerSeq, m.consumerSeq
	next, scheduled := m.NextDeadline()
	for seq, p := range m.pending {
		want.AckFloor, want.Delivered = min(want.AckFloor, seq), max(want.Delivered, seq+1)
		want.AckFloorConsumerSeq = min(want.AckFloorConsumerSeq, p.consumerSeq-1)
		if p.deliveries > 1 {
			want.Redelivered++
		}
		if !p.due && (!scheduled || next.After(p.deadline)) {
			m.t.Fatalf("the next deadline is after that of sequence %d", seq)
		}
	}
	equal(m.t, "info", got, want)
}

func TestPullMatchesModel(t *testing.T) {
	for seed := range seedCount(120) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			m := &pullModel{pending: map[int64]*pendingMessage{}}
			m.world = newWorld(t, seed, func(rng *rand.Rand) Config {
				return Config{Type: Pull, Pull: PullConfig{
					AckPolicy: AckPolicy(max(0, rng.IntN(5)-2)), AckWait: 100 * time.Millisecond,
					MaxDeliver: rng.IntN(4), MaxAckPending: 2 << rng.IntN(7),
				}}
			})
			m.publishSome()
			for range 300 {
				m.event()
				switch m.rng.IntN(4) {
				case 0:
					m.step(m.event)
				case 1:
					m.step(nil)
				default:
					m.checkState()
				}
			}

			m.now = m.now.Add(time.Second)
			m.pull(1<<30, 0)
			for m.step(nil) || len(m.pending) > 0 {
				for seq := range m.pending {
					m.ack(seq)
				}
				m.forgetAcked()
			}
			m.checkState()
			equal(t, "floor", m.cursor.Floor(), m.end)
			p := m.strategy.(*puller)
			equal(t, "state left behind", len(p.runs)+len(p.retries)+len(p.timers)+p.queue.len(), 0)
		})
	}
}
