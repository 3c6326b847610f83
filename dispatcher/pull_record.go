package dispatcher

import (
	"encoding/binary"
	"errors"
	"maps"
	"math"
	"slices"
	"sort"
	"time"
)

// A record has what a Pull subscription has out, or the changes since the last record. It says nothing of
// acknowledgements, so it must be stored together with the cursor. All its numbers are signed varints:
//
//	kind, last consumer sequence, one past the highest sequence delivered, number of runs
//	each run:   from, length, first consumer sequence, sent
//	each retry: sequence, deliveries, first consumer sequence, sent, deadline
//
// Sequences and consumer sequences are differences from the item before. Times are in recordUnit from the moment of
// the record, rounded up so that no wait is cut short.
const (
	wholeRecord  = 1
	changeRecord = 2
	recordUnit   = int64(time.Millisecond)
)

var errRecord = errors.New("a pull subscription's record is garbled")

// recording tracks what has changed since the last record.
type recording struct {
	// recorded says that a whole record was taken. Until then no change is noted.
	recorded bool
	// recordedTo is the sequence below which the runs are recorded, and recordedSeq the consumer sequence.
	recordedTo, recordedSeq int64
	changed                 seqSet // retries
}

func (r *recording) noteChange(seq int64) {
	if r.recorded {
		r.changed.add(seq)
	}
}

// TakePullRecord encodes the deadlines, delivery counts and consumer sequences of a Pull subscription: all of them
// if whole is set or this is the first call, and otherwise the changes since the last call, or nil if there are none.
// A message that is acknowledged between two calls costs nothing.
//
// A round of redeliveries is recorded as delivered. If no pull can take it, or if final says that nothing more will
// be dispatched, it is called off instead.
func (d *Dispatcher) TakePullRecord(now time.Time, whole, final bool) []byte {
	p, ok := d.strategy.(*puller)
	if !ok {
		return nil
	}
	if !p.queue.empty() && (final || p.permits() == 0) {
		p.cancelRound()
	}
	last, kind := p.lastConsumerSeq, int64(changeRecord)
	for seq, ok := p.queue.next(0); ok && p.config.Pull.Fair; seq, ok = p.queue.next(seq + 1) {
		last++
	}
	if whole || !p.recorded {
		kind, p.recording = wholeRecord, recording{}
		for seq := range p.retries {
			p.changed.add(seq)
		}
	} else if last == p.recordedSeq && p.delivered == p.recordedTo && p.changed.empty() {
		return nil
	}
	at := p.elapsed(now)
	b := p.appendRetries(p.appendRuns(appendNumbers(nil, kind, last, p.delivered), at), at)
	p.recording = recording{recorded: true, recordedTo: p.delivered, recordedSeq: last}
	return b
}

func (p *puller) appendRuns(b []byte, at int64) []byte {
	var list []byte
	var count int64
	var before run
	start := sort.Search(len(p.runs), func(i int) bool { return p.runs[i].to > p.recordedTo })
	for _, r := range p.runs[start:] {
		from := p.cursor.NextUnacked(max(r.from, p.recordedTo))
		if from >= r.to {
			continue
		}
		r.from, r.consumerSeq = from, r.consumerSeq+from-r.from
		list = appendNumbers(list, r.from-before.to, r.to-r.from, r.consumerSeq-before.consumerSeq, inUnits(r.sent-at))
		before, count = r, count+1
	}
	return append(appendNumbers(b, count), list...)
}

func (p *puller) appendRetries(b []byte, at int64) []byte {
	var seqBefore, consumerSeqBefore int64
	for seq, ok := p.changed.next(0); ok; seq, ok = p.changed.next(seq + 1) {
		r, pending := p.retries[seq]
		if !pending {
			continue
		}
		if p.config.Pull.Fair && p.queue.has(seq) {
			r.deliveries++
			r.sent, r.deadline = at, at+p.wait(r.deliveries)
		}
		b = appendNumbers(b, seq-seqBefore, int64(r.deliveries), r.consumerSeq-consumerSeqBefore,
			inUnits(r.sent-at), inUnits(r.deadline-at))
		seqBefore, consumerSeqBefore = seq, r.consumerSeq
	}
	return b
}

func inUnits(nanoseconds int64) int64 {
	if nanoseconds > 0 {
		nanoseconds += recordUnit - 1
	}
	return nanoseconds / recordUnit
}

func appendNumbers(b []byte, numbers ...int64) []byte {
	for _, n := range numbers {
		b = binary.AppendVarint(b, n)
	}
	return b
}

// PullState gathers the records of a Pull subscription for [Dispatcher.RestorePull]. The zero value has none.
type PullState struct {
	// ConsumerSeq is the last that was used, and Delivered is one past the highest sequence delivered.
	ConsumerSeq, Delivered int64

	origin  time.Time
	runs    []run
	retries map[int64]retry
}

// Apply adds a record. taken is when it was taken, on the clock that the new dispatcher will be given.
func (s *PullState) Apply(record []byte, taken time.Time) error {
	r := numberReader{rest: record}
	kind := r.next()
	if kind != wholeRecord && kind != changeRecord {
		return errRecord
	}
	if kind == wholeRecord || s.retries == nil {
		*s = PullState{origin: taken, retries: map[int64]retry{}}
	}
	r.base = int64(taken.Sub(s.origin))
	s.ConsumerSeq, s.Delivered = r.next(), r.next()
	var before run
	for count := r.next(); count > 0 && !r.failed; count-- {
		from := before.to + r.next()
		before = run{from: from, to: from + r.next(), consumerSeq: before.consumerSeq + r.next(), sent: r.time()}
		if n := len(s.runs); from < 0 || before.to <= from || n > 0 && from < s.runs[n-1].to {
			return errRecord
		}
		s.runs = append(s.runs, before)
	}
	var seq, consumerSeq int64
	for len(r.rest) > 0 && !r.failed {
		seq += r.next()
		deliveries := r.next()
		consumerSeq += r.next()
		if seq < 0 || deliveries < 1 {
			return errRecord
		}
		sent, deadline := r.time(), r.time()
		s.retries[seq] = retry{deliveries: int(deliveries), consumerSeq: consumerSeq, sent: sent, deadline: deadline}
	}
	if r.failed || s.ConsumerSeq < 0 {
		return errRecord
	}
	return nil
}

type numberReader struct {
	rest   []byte
	base   int64 // the moment of the record
	failed bool
}

func (r *numberReader) next() int64 {
	n, size := binary.Varint(r.rest)
	if size <= 0 {
		r.failed = true
		return 0
	}
	r.rest = r.rest[size:]
	return n
}

func (r *numberReader) time() int64 {
	const limit = int64(maxWait) / recordUnit
	return r.base + min(max(r.next(), -limit), limit)*recordUnit
}

// RestorePull has a new Pull subscription go on from its records, in a log that ends at end. It uses up the state.
//
// If the cursor wants a message that was delivered but has no record, as after a loss, delivery starts again from
// there. The next record is a whole one.
func (d *Dispatcher) RestorePull(s *PullState, end int64) {
	p, ok := d.strategy.(*puller)
	if !ok {
		return
	}
	p.lastConsumerSeq, p.origin = s.ConsumerSeq, s.origin
	p.delivered = s.firstUnknown(d, min(s.Delivered, end))
	p.position = max(p.position, p.delivered)
	p.pending = p.cursor.Unacked(0, p.position)
	sent := int64(math.MinInt64)
	for _, r := range s.runs {
		if r.to = min(r.to, p.position); r.from < r.to && !p.allAcked(r) {
			sent = max(sent, r.sent)
			r.sent = sent // The records may come from clocks that differ.
			p.runs = append(p.runs, r)
		}
	}
	for _, seq := range slices.Sorted(maps.Keys(s.retries)) {
		if r := s.retries[seq]; seq < p.position && !p.cursor.Acked(seq) {
			p.schedule(seq, r, r.deadline)
			if r.deliveries > 1 {
				p.redelivered++
			}
		}
	}
	*s = PullState{}
}

// firstUnknown returns the first unacknowledged sequence that the state has nothing on, or limit if that is lower.
func (s *PullState) firstUnknown(d *Dispatcher, limit int64) int64 {
	runs, seq := s.runs, d.cursor.Floor()
	for seq < limit {
		for len(runs) > 0 && runs[0].to <= seq {
			runs = runs[1:]
		}
		if len(runs) > 0 && runs[0].from <= seq {
			seq = d.cursor.NextUnacked(runs[0].to)
		} else if _, known := s.retries[seq]; known {
			seq = d.cursor.NextUnacked(seq + 1)
		} else {
			return seq
		}
	}
	return limit
}
