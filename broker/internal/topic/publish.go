package topic

import (
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/message"
)

// maxPublishPause is the longest that a door stops reading for a publish rate. Acks share that
// socket, so a producer that must wait longer is closed and held instead.
const maxPublishPause = 2 * time.Second

// Tag is what a door needs back with a receipt.
type Tag struct {
	SequenceID, HighestSequenceID uint64
}

// pending is an entry on its way to the stores, or, without one, a step that waits for the
// entries ahead of it. One queue for both is what keeps every answer in order.
type pending struct {
	entry entry.Entry
	since time.Time
	// A producer gets a receipt with the tag; otherwise then is called, if it is set.
	producer *Producer
	tag      Tag
	then     func(error)
	// cut says that messages were removed from the batch. A client makes each message's id from
	// its place in the batch that it sent, so the receipt can't name the entry.
	cut bool
}

// Publish appends an entry, whose body has passed message.Check with that result. The caller
// has taken len(e) bytes of the Publishes share, which are released for it in every case.
//
// Unless the producer is closed first, a receipt follows. The result is how long the door should
// stop reading from the client, to keep to the topic's publish rate.
func (p *Producer) Publish(e entry.Entry, info message.Info, tag Tag) (pause time.Duration) {
	t := p.topic
	in := publication{entry: e, info: info}
	defer in.release()
	if t.deduplicates.Load() {
		in.reserve()
		p.prepare(&in)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.catchUpDedupPolicy()
	if t.dedupSave != nil && !t.awaitDedupSaved(maxPublishPause) {
		p.evict()
	}
	now := time.Now()
	if !p.detached && t.stopped == nil {
		if err := t.publishBlocker(now); err != nil {
			t.logger().Info("holding a producer", zap.String("producer", p.Name()), zap.Error(err))
			p.evict()
		}
	}
	if p.detached || t.stopped != nil {
		t.service.config.Memory.Publishes.Release(int64(len(in.entry)))
		return 0
	}
	p.lastPublish = now
	if t.dedup != nil && !p.deduplicate(&in) {
		// The original may be in flight still, so the receipt waits its turn. Until then the
		// duplicate keeps its part of the share, which bounds how many can wait.
		size := int64(len(in.entry))
		t.afterAppends(func(err error) {
			t.service.config.Memory.Publishes.Release(size)
			if err == nil {
				p.client.Stored(tag, Earliest)
			}
		})
		return 0
	}
	in.entry.SetCount(in.info.Count)
	p.in.add(in.info.Count, len(in.entry.Body()))
	t.append(pending{entry: in.entry, producer: p, tag: tag, cut: in.cut}, now)
	return min(t.publishRate.wait(now), maxPublishPause)
}

// publishBlocker says why the topic takes no publishes for now or for good, or returns nil.
func (t *Topic) publishBlocker(now time.Time) error {
	switch {
	case t.facts.Terminated:
		return errorf(Terminated, "topic %s is terminated", t.name)
	case t.overQuota != nil:
		return t.overQuota
	case t.publishRate.wait(now) > maxPublishPause:
		return errorf(Unavailable, "topic %s is over its publish rate", t.name)
	}
	if err := t.log.Writable(); err != nil {
		return errorf(Unavailable, "topic %s can't be written to: %v", t.name, err)
	}
	return t.streamFull()
}

func (t *Topic) append(item pending, now time.Time) {
	t.publishRate.spend(now, item.entry.Count(), len(item.entry.Body()))
	item.since = now
	t.pending = append(t.pending, item)
	t.log.Append(item.entry, t.onAppended)
	t.stream.appended(item.entry)
	if t.dedup != nil && t.dedup.appended(item.entry) {
		t.snapshotDedup()
	}
}

// afterAppends calls then, with the lock held, once all that was appended so far is confirmed
// or has failed.
func (t *Topic) afterAppends(then func(error)) {
	if len(t.pending) == 0 {
		then(t.appendErr)
		return
	}
	t.pending = append(t.pending, pending{then: then})
}

// appended takes the log's answer for the oldest pending entry.
func (t *Topic) appended(err error) {
	if err != nil {
		t.fail(err)
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.appendErr != nil {
		return
	}
	item := t.popPending()
	e := item.entry
	t.in.add(e.Count(), len(e.Body()))
	t.service.totals.in.add(e.Count(), len(e.Body()))
	if t.name.Persistent() {
		t.service.totals.publishTimes.Record(time.Since(item.since))
	}
	switch {
	case item.cut:
		item.producer.client.Stored(item.tag, Earliest)
	case item.producer != nil:
		item.producer.client.Stored(item.tag, t.ID(e.First()))
	case item.then != nil:
		item.then(nil)
	}
	for len(t.pending) > 0 && t.pending[0].entry == nil {
		t.popPending().then(nil)
	}
}

// failPending ends every wait. The entries may or may not be stored: the next takeover decides.
func (t *Topic) failPending(cause error) {
	t.appendErr = cause
	for len(t.pending) > 0 {
		if item := t.popPending(); item.then != nil {
			item.then(t.appendErr)
		}
	}
}

func (t *Topic) popPending() pending {
	item := t.pending[0]
	t.pending[0] = pending{}
	if t.pending = t.pending[1:]; len(t.pending) == 0 {
		t.pending = nil // an idle topic keeps no buffer
	}
	return item
}
