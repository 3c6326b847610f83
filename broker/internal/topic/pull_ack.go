package topic

import (
	"sort"
	"time"

	"github.com/weir/weir/dispatcher"
	"github.com/weir/weir/metadata"
)

// An ack names its stream and its consumer only by name, and may arrive after either was deleted
// and made again. Two things that it repeats of its delivery give it away:
//   - The message's time doesn't fit the log, if the topic is a new one.
//   - The mark is not the consumer's, if only the consumer is new.

// Mark tells a pull consumer from earlier ones of its name. It counts the consumers that its topic
// had deleted when it was made, and starts again at 1 after MaxMark. A consumer whose mark is 0
// has no predecessor, or was loaded without its mark, and takes an ack with any.
type Mark uint8

// MaxMark is the highest [Mark].
const MaxMark = 63

// AckKind is what a client says of a message that it pulled.
type AckKind uint8

// The kinds of acknowledgement.
const (
	// Done covers both success and giving up.
	Done AckKind = iota
	// Again asks for another delivery, after a delay.
	Again
	InProgress
)

// PullAck is a client's word on one message.
type PullAck struct {
	Sequence int64
	Kind     AckKind
	Delay    time.Duration
	// Time, in Unix nanoseconds, and Mark are those of the delivery. Without a time neither is checked.
	Time int64
	Mark Mark
}

// countDeletedConsumer is called for every subscription that is removed.
func (t *Topic) countDeletedConsumer(s *subscription) {
	if s.settings.Pull == nil || ackPolicies[s.settings.Pull.Config.AckPolicy] == dispatcher.AckNone {
		return
	}
	t.consumersDeleted = max(t.consumersDeleted, t.facts.ConsumersDeleted) + 1
	if t.service.state.Version() >= 2 {
		t.facts.ConsumersDeleted = t.consumersDeleted
		t.state.factsChanged()
	}
}

// takeMark gives a new consumer its mark.
func (p *pullConsumer) takeMark() {
	t := p.topic
	deleted := max(t.consumersDeleted, t.facts.ConsumersDeleted)
	if deleted == 0 || ackPolicies[p.config().AckPolicy] == dispatcher.AckNone {
		return
	}
	p.mark = Mark(1 + (deleted-1)%MaxMark)
	if t.service.state.Version() >= 2 {
		p.settings.Pull.Mark = p.mark
	}
}

// timeSpan is the times from first to last, in Unix nanoseconds. The zero value is empty.
type timeSpan struct{ first, last int64 }

func (s timeSpan) contains(at int64) bool { return s.first <= at && at <= s.last }

func (s timeSpan) with(at int64) timeSpan {
	if s == (timeSpan{}) {
		return timeSpan{at, at}
	}
	return timeSpan{min(s.first, at), max(s.last, at)}
}

// isOwn reports whether an ack is for one of the consumer's own deliveries. It compares stored times
// with each other, and never with a clock.
func (p *pullConsumer) isOwn(ack PullAck) bool {
	switch {
	case ack.Time == 0:
		return true
	case p.mark != 0 && ack.Mark != p.mark:
		return false
	}
	return p.delivered.contains(ack.Time) || p.topic.sealedTimes(ack.Sequence).contains(ack.Time)
}

// sealedTimes returns the times of the sealed ledger that holds a sequence, as do all that an earlier
// owner delivered. They come from metadata, since the log corrects times that are ahead of the clock.
func (t *Topic) sealedTimes(sequence int64) timeSpan {
	ref := metadata.LogRef{Topic: string(t.name), Incarnation: t.incarnation, Kind: metadata.MessageLog}
	log, _, _ := t.service.state.Log(ref) // a deleted topic has no ledgers
	ledgers := log.Ledgers
	i := sort.Search(len(ledgers), func(i int) bool { return !ledgers[i].Sealed || ledgers[i].EndSequence > sequence })
	if i == len(ledgers) || !ledgers[i].Sealed {
		return timeSpan{}
	}
	return timeSpan{ledgers[i].FirstTime, ledgers[i].LastTime}
}

// AckPulled applies acknowledgements to a pull consumer. Those for messages that it can't have
// delivered are ignored. Unless the result is an error, a receipt that is not nil is called once,
// with the topic's lock held, when they are durable or have failed.
func (t *Topic) AckPulled(consumer string, acks []PullAck, receipt func(error)) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	p, err := t.findPullConsumer(consumer)
	if err != nil {
		return err
	}
	p.usedAt = time.Now()
	_, end := t.Bounds()
	delivered, q := min(max(p.dispatcher.Position(), p.inherited), end), t.queue()
	for _, ack := range acks {
		switch {
		case ack.Sequence < 0 || ack.Sequence >= delivered || !p.isOwn(ack):
		case ack.Kind == Again:
			p.dispatcher.Nak(ack.Sequence, ack.Delay, p.usedAt)
		case ack.Kind == InProgress:
			p.dispatcher.InProgress(ack.Sequence, p.usedAt)
		default:
			if p.dispatcher.Ack(ack.Sequence, ack.Sequence+1); q != nil {
				q.cursor.Ack(ack.Sequence, ack.Sequence+1)
			}
		}
	}
	if p.acked(); q != nil {
		q.acked()
	}
	t.applyLimits()
	if receipt != nil {
		p.whenDurable(receipt)
	}
	return nil
}
