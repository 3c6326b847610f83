package dispatcher

import "slices"

// This file is what PullConfig.Fair adds: pulls take turns, and redeliveries go out in rounds.

const (
	// maxRound bounds the redeliveries of a round.
	maxRound = 1000
	// Without MaxDeliver a message may come back for ever. Once it has been delivered stubbornDeliveries times, each
	// further delivery lets stubbornCredit new messages go out before the next round.
	stubbornDeliveries = 10
	stubbornCredit     = 4
)

// rounds keeps messages that always come back from holding up the others. A round takes as many due messages as the
// pulls have permits, and moves them to the queue. What becomes due meanwhile waits for a later one.
type rounds struct {
	due    seqSet // retries that wait for a round
	resume int64  // where the next round starts to take them
	owed   int64  // new messages that go before the next round
}

// turns shares the messages of one Dispatch among the pulls. Each gets as many as if they took one message in turn,
// but gets them in a row, so that they make one delivery. In a lap, each pull of one priority has one turn.
type turns struct {
	expected int64 // about how many messages have yet to go out
	length   int64 // of each turn in this lap
	lapLeft  int   // the turns left in this lap
	holder   *consumer
	turnLeft int64 // the messages left in the holder's turn
}

// Round counts the rounds of redeliveries that a fair Pull subscription has begun. Only NextRead begins one. The
// record of [Dispatcher.TakePullRecord] has the round as if it were delivered. So a caller that stores the record
// whenever this number has changed, before it calls Dispatch, never repeats a delivery count above 1.
func (d *Dispatcher) Round() uint64 {
	if p, ok := d.strategy.(*puller); ok {
		return p.round
	}
	return 0
}

// makeDue puts a retry in line for another delivery.
func (p *puller) makeDue(seq int64) {
	if !p.config.Pull.Fair {
		p.queue.add(seq)
	} else if !p.queue.has(seq) {
		p.due.add(seq)
	}
}

// newGoFirst reports whether a new message may go out. Redeliveries have precedence, even those that arose during
// the read.
func (p *puller) newGoFirst() bool { return p.queue.empty() && (p.due.empty() || p.owed > 0) }

// planRound begins a round if it is time for one.
func (p *puller) planRound(permits, end int64) {
	if p.owed > 0 && (p.room() <= 0 || p.Position() >= end) {
		p.owed = 0
	}
	if permits == 0 || !p.queue.empty() || p.newGoFirst() {
		return
	}
	var size, credit int64
	for ; size < min(permits, maxRound) && !p.due.empty(); size++ {
		seq, ok := p.due.next(p.resume)
		if !ok {
			seq, _ = p.due.next(0)
		}
		p.due.remove(seq)
		p.queue.add(seq)
		p.noteChange(seq)
		p.resume = seq + 1
		if p.config.Pull.MaxDeliver <= 0 && p.retries[seq].deliveries >= stubbornDeliveries {
			credit += stubbornCredit
		}
	}
	p.round++
	p.owed = credit
	if p.due.empty() { // The permits that the round leaves over are for new messages, however long it takes.
		p.resume, p.owed = 0, max(credit, min(permits-size, maxRound))
	}
}

// cancelRound puts what is left of a round back in line, at the front.
func (p *puller) cancelRound() {
	if !p.config.Pull.Fair || p.queue.empty() {
		return
	}
	p.resume, _ = p.queue.next(0)
	for seq, ok := p.resume, true; ok; seq, ok = p.queue.next(seq + 1) {
		p.due.add(seq)
		p.noteChange(seq)
	}
	p.queue, p.owed = seqSet{}, 0
}

// planTurns estimates how many messages of the entries will go out.
func (p *puller) planTurns(entries []Entry) {
	p.turns = turns{}
	if !p.config.Pull.Fair || len(p.consumers) < 2 || !p.queue.empty() {
		return
	}
	for i := range entries {
		e := &entries[i]
		p.expected += max(e.end()-max(e.First, p.position)-int64(e.excludedCount()), 0)
	}
	p.expected = min(p.expected, p.room())
}

// spendTurn counts a message toward the turn of the pull at an index, which goes behind its equals when that ends.
func (p *puller) spendTurn(index int) {
	if !p.config.Pull.Fair || len(p.consumers) < 2 {
		return
	}
	c := p.consumers[index]
	if p.holder != c {
		if p.lapLeft == 0 {
			p.beginLap(c.Priority)
		}
		p.holder, p.turnLeft = c, p.length
		p.lapLeft--
	}
	p.expected--
	if p.turnLeft--; p.turnLeft == 0 {
		p.holder, p.consumers = nil, slices.Delete(p.consumers, index, index+1)
		p.enqueue(c)
	}
}

func (p *puller) beginLap(priority int) {
	for _, c := range p.consumers {
		if c.Priority == priority && p.takes(c) {
			p.lapLeft++
		}
	}
	p.lapLeft = max(p.lapLeft, 1)
	p.length = max(p.expected/int64(p.lapLeft), 1)
}

// enqueue puts a pull last, among those of its priority if the subscription is fair.
func (p *puller) enqueue(c *consumer) {
	i := len(p.consumers)
	for p.config.Pull.Fair && i > 0 && p.consumers[i-1].Priority > c.Priority {
		i--
	}
	p.consumers = slices.Insert(p.consumers, i, c)
}
