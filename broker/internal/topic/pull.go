package topic

import (
	"time"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/dispatcher"
)

// minHeartbeat keeps a pull from asking for a timer that never rests.
const minHeartbeat = 10 * time.Millisecond

// PullRequest is what a pull asks for, under JetStream's names.
type PullRequest struct {
	Batch    int   `json:"batch"`
	MaxBytes int64 `json:"max_bytes"`
	// Expires is how long it waits, or 0 for ever.
	Expires time.Duration `json:"expires"`
	// NoWait ends it once no more is at hand. With Expires it first waits for one message.
	NoWait    bool          `json:"no_wait"`
	Heartbeat time.Duration `json:"idle_heartbeat"`
}

// PullEnd is why a pull has ended.
type PullEnd uint8

// The ends of a pull.
const (
	// PullFilled means that it got all that it asked for.
	PullFilled PullEnd = iota
	// PullOutOfBytes means that the next message doesn't fit.
	PullOutOfBytes
	PullDry
	PullExpired
	// PullInterrupted means that it should be made again, wherever the stream is now.
	PullInterrupted
	PullConsumerDeleted
)

// Run is messages with consecutive sequences on their way to a pull.
type Run struct {
	Messages []message.Message
	// Sequence and ConsumerSequence are those of the first message.
	Sequence, ConsumerSequence int64
	// Deliveries counts this one too.
	Deliveries int
	Time       time.Time
	// Pending is how many messages have never been delivered once the run has.
	Pending int64
	// Mark is the consumer's. An ack must bring it back.
	Mark Mark
}

// PullClient is a door's side of a pull. Its methods are called with the topic's lock held.
type PullClient interface {
	// Size returns no less than what a message counts for in a limit of bytes.
	Size(m *message.Message) int
	// Deliver queues messages. If it reports that the connection is full, the door calls
	// Topic.ResumePull when there is room again.
	Deliver(run Run) (writable bool)
	Heartbeat()
	// End is the last call. None is made for a pull that is cancelled.
	End(PullEnd)
}

// Pull is one request for messages. The door sets the exported fields, and uses it once.
type Pull struct {
	PullRequest
	Client PullClient

	// Guarded by the topic's lock.
	consumer        *pullConsumer // nil unless it is waiting
	id              dispatcher.ConsumerID
	served, blocked bool
	expiry, beat    *time.Timer
}

// StartPull has a pull wait at a consumer. The client may be called before it returns.
func (t *Topic) StartPull(consumer string, pull *Pull) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	p, err := t.findPullConsumer(consumer)
	if err != nil {
		return err
	}
	switch c := p.config(); {
	case c.MaxBatch > 0 && pull.Batch > c.MaxBatch:
		return Refusef(PullLimit, "Exceeded MaxRequestBatch of %d", c.MaxBatch)
	case c.MaxExpires > 0 && pull.Expires > c.MaxExpires:
		return Refusef(PullLimit, "Exceeded MaxRequestExpires of %v", c.MaxExpires)
	case c.MaxBytes > 0 && pull.MaxBytes > c.MaxBytes:
		return Refusef(PullLimit, "Exceeded MaxRequestMaxBytes of %d", c.MaxBytes)
	case len(p.pulls) >= c.MaxWaiting:
		return Refusef(PullLimit, "Exceeded MaxWaiting")
	}
	p.lastID++
	if err := p.dispatcher.Add(p.lastID, dispatcher.ConsumerOptions{MaxBytes: pull.MaxBytes}); err != nil {
		return err
	}
	pull.consumer, pull.id, p.pulls[p.lastID], p.usedAt = p, p.lastID, pull, time.Now()
	p.dispatcher.Flow(pull.id, pull.Batch)
	if pull.Expires > 0 {
		pull.expiry = time.AfterFunc(pull.Expires, func() { t.withPull(pull, func() { pull.end(PullExpired) }) })
	}
	if interval := max(pull.Heartbeat, minHeartbeat); pull.Heartbeat > 0 {
		pull.beat = time.AfterFunc(interval, func() {
			t.withPull(pull, func() { pull.Client.Heartbeat(); pull.beat.Reset(interval) })
		})
	}
	p.follow()
	p.wake()
	return nil
}

// withPull calls use with the lock held, if the pull is still waiting.
func (t *Topic) withPull(pull *Pull, use func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if pull.consumer != nil {
		use()
	}
}

// CancelPull ends a pull that nobody is listening to. What it took stays out until its ack wait ends.
func (t *Topic) CancelPull(pull *Pull) { t.withPull(pull, pull.leave) }

// ResumePull says that the pull's connection has room again.
func (t *Topic) ResumePull(pull *Pull) {
	t.withPull(pull, func() {
		pull.blocked = false
		pull.consumer.dispatcher.SetWritable(pull.id, true)
		pull.consumer.wake()
	})
}

func (pull *Pull) leave() {
	p := pull.consumer
	pull.consumer, p.usedAt = nil, time.Now()
	delete(p.pulls, pull.id)
	p.dispatcher.Remove(pull.id)
	for _, timer := range []*time.Timer{pull.expiry, pull.beat} {
		if timer != nil {
			timer.Stop()
		}
	}
}

func (pull *Pull) end(reason PullEnd) {
	pull.leave()
	pull.Client.End(reason)
}

// waiting counts the pulls. Like the next two methods, it may be called on a nil *pullConsumer.
func (p *pullConsumer) waiting() int {
	if p == nil {
		return 0
	}
	return len(p.pulls)
}

// ranDry ends the pulls that don't wait, now that nothing can be read.
func (p *pullConsumer) ranDry() {
	if p == nil {
		return
	}
	for _, pull := range p.pulls {
		if pull.NoWait && !pull.blocked && (pull.served || pull.Expires == 0) {
			pull.end(PullDry)
		}
	}
}

// endPulls ends them all, because the consumer is being deleted, moved or rewound.
func (p *pullConsumer) endPulls(reason PullEnd) {
	if p == nil {
		return
	}
	if t := p.topic; len(p.pulls) > 0 && t.service.streamRecord(t.name) == nil {
		reason = PullConsumerDeleted
	}
	for _, pull := range p.pulls {
		pull.end(reason)
	}
	p.ahead = nil
	p.rest()
}

// unpack prepares what the pump has read. It is called without the lock.
func (p *pullConsumer) unpack(entries []entry.Entry) []*unpacked {
	var u unpacker
	var filtered bool
	t := p.topic
	if t.withStream(func() error { u, filtered = t.unpacker(), len(p.filters) > 0; return nil }) != nil {
		return nil
	}
	all := u.all(entries, p.cut)
	if filtered {
		p.countAhead(t.ctx, all, readsAhead)
	}
	return all
}

// handOut gives the waiting pulls what they can take of entries.
func (p *pullConsumer) handOut(read dispatcher.Read, entries []*unpacked) {
	now := time.Now()
	deliveries := p.dispatcher.Dispatch(read, p.describeUnpacked(entries, now), now)
	pending := p.pending()
	for _, d := range deliveries {
		if d.Redeliveries == 0 {
			pending += int64(d.Messages)
		}
	}
	messages, bytes := 0, 0
	for _, d := range deliveries {
		pull, e := p.pulls[d.Consumer], entries[d.Index]
		if d.Redeliveries == 0 {
			pending -= int64(d.Messages)
		}
		pull.served, p.delivered = true, p.delivered.with(e.Time().UnixNano())
		if !pull.Client.Deliver(Run{
			Messages: e.messages[d.First-e.First():][:d.Messages], Sequence: d.First, ConsumerSequence: d.ConsumerSeq,
			Deliveries: d.Redeliveries + 1, Time: e.Time(), Pending: pending, Mark: p.mark,
		}) {
			pull.blocked = true
			p.dispatcher.SetWritable(pull.id, false)
		}
		messages, bytes = messages+d.Messages, bytes+len(e.Body())*d.Messages/e.Count()
		if p.cut = nil; d.First+int64(d.Messages) < e.End() {
			p.cut = e
		}
	}
	for _, f := range p.dispatcher.Finished() {
		if f.OutOfBytes {
			p.pulls[f.Consumer].end(PullOutOfBytes)
		} else {
			p.pulls[f.Consumer].end(PullFilled)
		}
	}
	p.sent(now, messages, bytes)
}

// describeUnpacked is describe for a pull consumer. It leaves out what a rate limit holds back.
func (p *pullConsumer) describeUnpacked(entries []*unpacked, now time.Time) []dispatcher.Entry {
	var sizer PullClient
	for _, pull := range p.pulls {
		if pull.MaxBytes > 0 {
			sizer = pull.Client
		}
	}
	stored := make([]entry.Entry, len(entries))
	for i, e := range entries {
		stored[i] = e.Entry
	}
	described := p.describe(p.withinRates(now, stored))
	for i := range described {
		if described[i].Excluded = p.excluded(entries[i]); sizer == nil {
			continue
		}
		described[i].Sizes = make([]int32, described[i].Count)
		for j := range entries[i].messages {
			described[i].Sizes[j] = int32(sizer.Size(&entries[i].messages[j]))
		}
	}
	return described
}
