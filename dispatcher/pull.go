package dispatcher

import (
	"math/bits"
	"slices"
	"time"
)

// puller serves Pull. New messages go out strictly in order, so the pending ones are exactly
// those that are unacknowledged below the position, and an acknowledgement needs no lookup.
type puller struct {
	*Dispatcher
	average  average // kept for the subscription, since one pull is too short to measure it
	finished []FinishedPull
	onGiveUp func(seq int64) // or nil
	hooks    PullHooks
	backoff  []time.Duration
	backlog  int64 // as the hook last gave it, less what has gone out since
	round    uint64

	lastConsumerSeq int64
	delivered       int64 // one past the highest sequence delivered
	pending         int64
	ackWaits
	turns
}

// FinishedPull is a pull that Dispatch has ended and removed.
type FinishedPull struct {
	Consumer ConsumerID
	// OutOfBytes means that its byte limit ended it while it had permits left.
	OutOfBytes bool
}

// PullInfo is the state of a Pull subscription in JetStream's terms. Since JetStream numbers
// messages from 1, Delivered and AckFloor are also its stream sequences of the same names.
type PullInfo struct {
	// Delivered is one past the highest sequence delivered, and DeliveredConsumerSeq the last
	// consumer sequence used.
	Delivered, DeliveredConsumerSeq int64
	// AckFloor is the first unacknowledged sequence, or Delivered if that is lower. No message
	// that first went out with a consumer sequence up to AckFloorConsumerSeq is pending.
	AckFloor, AckFloorConsumerSeq int64
	// AckPending counts the messages that are delivered and unacknowledged, and Redelivered
	// those of them that were delivered more than once.
	AckPending, Redelivered int64
	// Waiting counts the pulls.
	Waiting int
}

func newPuller(d *Dispatcher) *puller {
	d.config.Pull = d.config.Pull.withDefaults()
	p := &puller{Dispatcher: d}
	p.reset()
	return p
}

// SetPullConfig changes AckWait, MaxDeliver and MaxAckPending of a Pull subscription; the other
// fields are fixed. A message that is out for the first time gets the new AckWait at once.
func (d *Dispatcher) SetPullConfig(config PullConfig) {
	config.AckPolicy, config.Fair = d.config.Pull.AckPolicy, d.config.Pull.Fair
	d.config.Pull = config.withDefaults()
}

// ResumeConsumerSeq makes a Pull subscription number its deliveries from last+1. It does nothing if the subscription
// has used a consumer sequence already.
func (d *Dispatcher) ResumeConsumerSeq(last int64) {
	if p, ok := d.strategy.(*puller); ok && p.lastConsumerSeq == 0 {
		p.lastConsumerSeq = last
	}
}

// Finished returns the pulls that the last Dispatch ended. Tell their clients after sending that
// call's deliveries. The slice is valid until the next Dispatch.
func (d *Dispatcher) Finished() []FinishedPull {
	if p, ok := d.strategy.(*puller); ok {
		return p.finished
	}
	return nil
}

// PullInfo describes a Pull subscription. For other types it is zero.
func (d *Dispatcher) PullInfo() PullInfo {
	p, ok := d.strategy.(*puller)
	if !ok {
		return PullInfo{}
	}
	info := PullInfo{
		Delivered: p.delivered, DeliveredConsumerSeq: p.lastConsumerSeq,
		AckFloor: min(d.cursor.Floor(), p.delivered), AckFloorConsumerSeq: p.lastConsumerSeq,
		AckPending: p.pending, Redelivered: p.redelivered, Waiting: len(d.consumers),
	}
	if r, ok := p.lookUp(d.cursor.Floor()); ok {
		info.AckFloorConsumerSeq = r.consumerSeq - 1
	}
	return info
}

func (p *puller) reset() {
	p.delivered, p.pending = p.position, 0
	p.ackWaits = ackWaits{retries: map[int64]retry{}}
}

func (p *puller) join(c *consumer) error {
	p.enqueue(c)
	return nil
}

func (*puller) leave(*consumer)              {}
func (*puller) redeliver(*consumer, []int64) {}

func (c *consumer) bytesLeft() int64 { return max(c.MaxBytes-c.bytes, 0) }

// room returns the number of new messages that may go out.
func (p *puller) room() int64 {
	if p.config.Pull.AckPolicy == AckNone {
		return maxPermits
	}
	return int64(p.config.Pull.MaxAckPending) - p.pending
}

// permits sums those of the pulls that can take a message now.
func (p *puller) permits() (permits int64) {
	p.countBacklog(false)
	for _, c := range p.consumers {
		if p.takes(c) {
			permits = min(permits+c.permits, maxPermits)
		}
	}
	return permits
}

func (p *puller) plan(end int64) (Read, bool) {
	permits := p.permits()
	p.planRound(permits, end)
	if permits > 0 && !p.queue.empty() {
		return p.replayRead(&p.queue, p.entriesFor(permits, &p.average)), true
	}
	return p.freshRead(p.entriesFor(min(permits, p.room()), &p.average), end)
}

func (p *puller) dispatch(entries []Entry, now time.Time) {
	p.finished = p.finished[:0]
	at := p.elapsed(now)
	p.countBacklog(len(entries) > 0 && entries[0].Sizes != nil)
	p.planTurns(entries)
	for i := range entries {
		e := &entries[i]
		p.serveAgain(i, e, at)
		if p.newGoFirst() && p.Position() >= e.First && p.position < e.end() {
			p.serveNew(i, e, at)
		}
	}
	p.average.fold()
	p.holder = nil
}

func (p *puller) serveAgain(index int, e *Entry, at int64) {
	for seq, ok := p.queue.next(e.First); ok && seq < e.end(); seq, ok = p.queue.next(seq + 1) {
		if e.excludes(seq) {
			p.acknowledge(seq, seq+1)
			continue
		}
		r := p.retries[seq]
		if !p.serve(index, e, seq, r.deliveries) {
			return
		}
		r.deliveries++
		r.sent = at
		if r.deliveries == 2 {
			p.redelivered++
		}
		p.schedule(seq, r, at+p.wait(r.deliveries))
	}
}

func (p *puller) serveNew(index int, e *Entry, at int64) {
	p.bounds.add(e)
	p.average.note(int64(max(e.Count-e.excludedCount(), 1)))
	for ; p.position < e.end(); p.position++ {
		seq := p.position
		switch {
		case p.cursor.Acked(seq):
			continue
		case e.excludes(seq):
			end := e.nextIncluded(seq)
			p.cursor.Ack(seq, end)
			p.position = end - 1
			continue
		case p.room() <= 0 || !p.newGoFirst() || !p.serve(index, e, seq, 0):
			return
		}
		p.delivered, p.owed, p.backlog = seq+1, max(p.owed-1, 0), max(p.backlog-1, 0)
		if p.config.Pull.AckPolicy == AckNone {
			p.cursor.Ack(seq, seq+1)
		} else {
			p.pending++
			p.startWait(seq, at)
		}
	}
}

// serve gives one message to the first pull that can take it. It ends the pulls whose byte limit the message
// exceeds.
func (p *puller) serve(index int, e *Entry, seq int64, redeliveries int) bool {
	for i := p.firstTaker(); i >= 0; i = p.firstTaker() {
		c := p.consumers[i]
		size := p.cost(c, e, seq, redeliveries)
		if c.MaxBytes > 0 && size > c.bytesLeft() {
			p.finish(c)
			continue
		}
		p.spendTurn(i)
		c.charge(1, redeliveries)
		c.bytes += size
		p.lastConsumerSeq++
		p.emit(c.id, index, seq, redeliveries)
		if c.permits == 0 || c.MaxBytes > 0 && c.bytesLeft() == 0 {
			p.finish(c)
		}
		return true
	}
	return false
}

func (p *puller) firstTaker() int { return slices.IndexFunc(p.consumers, p.takes) }

// emit adds a message to the last delivery if it continues that run, or starts another.
func (p *puller) emit(id ConsumerID, index int, seq int64, redeliveries int) {
	if n := len(p.deliveries); n > 0 {
		last := &p.deliveries[n-1]
		if last.Consumer == id && last.Index == index && last.Redeliveries == redeliveries &&
			last.First+int64(last.Messages) == seq {
			last.Messages++
			return
		}
	}
	p.deliveries = append(p.deliveries, Delivery{
		Consumer: id, Index: index, Messages: 1, Redeliveries: redeliveries, First: seq, ConsumerSeq: p.lastConsumerSeq,
	})
}

func (p *puller) finish(c *consumer) {
	p.finished = append(p.finished, FinishedPull{Consumer: c.id, OutOfBytes: c.permits > 0})
	p.Remove(c.id)
}

func (p *puller) ack(from, to int64) {
	if to = min(to, p.position); from < to {
		p.pending -= p.cursor.Unacked(from, to)
		p.dropRetries(from, to)
	}
}

func (p *puller) stall(end int64) Stall {
	switch {
	case p.queue.empty() && p.due.empty() && p.Position() >= end:
		return StallNone
	case p.firstReady() < 0:
		return p.obstacle(p.consumers[0])
	}
	return StallUnackedCap
}

func (p *puller) count(stats *Stats) { stats.Unacked = p.pending }

func (e *Entry) excludes(seq int64) bool {
	i := int(seq - e.First)
	return i/64 < len(e.Excluded) && e.Excluded[i/64]&(1<<(i%64)) != 0
}

func (e *Entry) excludedCount() int {
	n := 0
	for _, word := range e.Excluded {
		n += bits.OnesCount64(word)
	}
	return n
}
