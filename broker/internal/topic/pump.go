package topic

import (
	"context"
	"hash/maphash"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/dispatcher"
)

const (
	// readTimeout ends a read that no store answers, so that other subscriptions get its memory
	// and a seek takes effect. What the stores send later still reaches the cache.
	readTimeout = 2 * time.Second
	// readRetry is the pause after a read that failed.
	readRetry = 500 * time.Millisecond
	// maxDeadlineWait bounds how late a delayed message comes when the clock is put forward.
	maxDeadlineWait = 2 * time.Second
)

var chunkSeed = maphash.MakeSeed()

// wake starts the subscription's pump if there is something to read. It follows every event
// that could change that.
func (s *subscription) wake() {
	if s.pumping {
		return
	}
	if _, ok := s.nextRead(); ok {
		s.pumping = true
		go s.pump()
	}
}

// nextRead returns the read to do now. If time alone could change the answer, it sets the timer.
func (s *subscription) nextRead() (dispatcher.Read, bool) {
	t := s.topic
	if s.audience() == 0 || t.stopped != nil {
		return dispatcher.Read{}, false
	}
	now := time.Now()
	_, end := t.log.Bounds()
	if s.follower != nil {
		s.follower.MoveTo(s.dispatcher.Position())
	}
	dispatchTime := s.dispatchTime(now)
	read, ok := s.dispatcher.NextRead(dispatchTime, end)
	s.saveCursor()
	if !ok {
		if deadline, ok := s.dispatcher.NextDeadline(); ok {
			s.wakeBy(now.Add(min(deadline.Sub(dispatchTime), maxDeadlineWait)))
		}
		s.announceEnd(end)
		s.pull.ranDry()
		return read, false
	}
	if pause := s.throttled(now); pause > 0 {
		s.wakeBy(now.Add(pause))
		return read, false
	}
	return read, true
}

// dispatchTime returns the time that the dispatcher goes by. A pull consumer's ack waits are
// durations, and a delayed message names a time of day.
func (s *subscription) dispatchTime(now time.Time) time.Time {
	if s.pull != nil {
		return now
	}
	return s.topic.service.Now()
}

func (s *subscription) throttled(now time.Time) time.Duration {
	return max(s.rate.wait(now), s.topic.dispatchRate.wait(now))
}

// withinRates returns the entries that the dispatch rates let pass now, and always the first.
func (s *subscription) withinRates(now time.Time, entries []entry.Entry) []entry.Entry {
	return s.topic.dispatchRate.fit(now, s.rate.fit(now, entries))
}

// announceEnd tells each consumer, once, that a terminated topic has nothing more for it.
func (s *subscription) announceEnd(end int64) {
	if t := s.topic; !t.facts.Terminated || len(t.pending) > 0 || s.cursor.Floor() < end {
		return
	}
	for _, c := range s.consumers {
		if !c.toldEnd {
			c.toldEnd = true
			c.client.EndOfTopic()
		}
	}
}

// wakeBy has wake called at that time, unless it will be sooner.
func (s *subscription) wakeBy(at time.Time) {
	if s.timer != nil && !s.wakeAt.After(at) {
		return
	}
	s.stopTimer()
	s.wakeAt = at
	s.timer = time.AfterFunc(time.Until(at), func() {
		s.topic.mu.Lock()
		defer s.topic.mu.Unlock()
		s.stopTimer()
		s.wake()
	})
}

func (s *subscription) stopTimer() {
	if s.timer != nil {
		s.timer.Stop()
		s.timer = nil
	}
}

// pump reads and hands out until the dispatcher wants no more. One runs per subscription at most.
func (s *subscription) pump() {
	t := s.topic
	t.mu.Lock()
	defer t.mu.Unlock()
	for failures := 0; ; {
		read, ok := s.nextRead()
		if !ok {
			break
		}
		err := s.readAndDeliver(read)
		if err == nil || t.stopped != nil {
			failures = 0
			continue
		}
		if failures++; failures == 1 {
			t.logger().Warn("can't read for a subscription; will keep trying", zap.String("subscription", s.name), zap.Error(err))
		}
		t.mu.Unlock()
		select {
		case <-time.After(readRetry):
		case <-t.ctx.Done():
		}
		t.mu.Lock()
	}
	s.pumping, s.readSince = false, time.Time{}
}

// readAndDeliver lets go of the lock while it waits for memory and for the log.
func (s *subscription) readAndDeliver(read dispatcher.Read) error {
	t, d := s.topic, s.dispatcher
	reads, reserved := t.service.config.Memory.Reads, int64(t.service.maxReadBytes)
	if s.readSince.IsZero() {
		s.readSince = time.Now()
	}
	t.mu.Unlock()
	if err := reads.Acquire(t.ctx, reserved); err != nil {
		t.mu.Lock()
		return err
	}
	defer reads.Release(reserved)
	_, end := t.Bounds()
	ctx, cancel := context.WithTimeout(t.ctx, readTimeout)
	entries, err := t.Read(ctx, read.From, read.MaxEntries)
	cancel()
	var forPulls []*unpacked
	if s.pull != nil {
		forPulls = s.pull.unpack(entries)
	}
	t.mu.Lock()
	if err != nil {
		return err
	}
	s.readSince, s.lastRead = time.Time{}, time.Since(s.readSince)
	if d != s.dispatcher || s.audience() == 0 || t.stopped != nil {
		return nil
	}
	switch {
	case len(entries) > 0 && s.pull != nil:
		s.pull.handOut(read, forPulls)
	case len(entries) > 0:
		s.deliver(read, entries)
	case read.From < end:
		// Nothing is left of [read.From, end): it was trimmed, or its loss was accepted.
		d.Ack(read.From, end)
	}
	s.saveCursor()
	return nil
}

func (s *subscription) deliver(read dispatcher.Read, entries []entry.Entry) {
	t, now := s.topic, time.Now()
	entries = s.withinRates(now, entries)
	messages, bytes := 0, 0
	for _, delivery := range s.dispatcher.Dispatch(read, s.describe(entries), s.dispatchTime(now)) {
		c, e := s.consumers[delivery.Consumer], entries[delivery.Index]
		t.service.config.Memory.Reads.Force(int64(len(e)))
		if !c.client.Deliver(Delivery{
			Entry: e, ID: t.ID(e.First()), Unacked: delivery.Unacked, Redeliveries: delivery.Redeliveries, Epoch: c.epoch,
		}) {
			s.dispatcher.SetWritable(c.id, false)
		}
		c.out.add(delivery.Messages, len(e.Body()))
		messages, bytes = messages+delivery.Messages, bytes+len(e.Body())
	}
	s.sent(now, messages, bytes)
}

// sent accounts for deliveries.
func (s *subscription) sent(now time.Time, messages, bytes int) {
	t := s.topic
	s.out.add(messages, bytes)
	t.out.add(messages, bytes)
	t.service.totals.out.add(messages, bytes)
	s.rate.spend(now, messages, bytes)
	t.dispatchRate.spend(now, messages, bytes)
}

// describe tells the dispatcher what it needs to know of entries.
func (s *subscription) describe(entries []entry.Entry) []dispatcher.Entry {
	needsKeys := s.dispatcher.NeedsKeys()
	needsInfo := needsKeys || s.dispatcher.Type() == dispatcher.Shared
	described, bytes := make([]dispatcher.Entry, len(entries)), 0
	for i, e := range entries {
		described[i], bytes = dispatcher.Entry{First: e.First(), Count: e.Count()}, bytes+len(e)
		if !needsInfo {
			continue
		}
		info, _ := message.Peek(e.Body()) // it passed Check when it was published
		described[i].DeliverAt = info.DeliverAt
		if info.Chunks > 1 {
			described[i].Chunk = maphash.Bytes(chunkSeed, info.UUID) | 1
		}
		if needsKeys {
			described[i].Key = dispatcher.Slot(info.Key)
		}
	}
	s.topic.service.totals.read.add(len(entries), bytes)
	return described
}
