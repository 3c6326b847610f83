package topic

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/weir/weir/cursor"
	"github.com/weir/weir/dispatcher"
)

const (
	// A filtered consumer reads this far ahead to count its messages: with each read for
	// delivery, and when it is asked.
	readsAhead     = 4
	infoReadsAhead = 64
)

var errNoConsumer = Refusef(NoConsumer, "consumer not found")

// pullConsumer is the JetStream side of a subscription. It is guarded by the topic's lock.
type pullConsumer struct {
	*subscription
	filters []string
	pulls   map[dispatcher.ConsumerID]*Pull
	// inherited is the end of what an earlier owner may have delivered.
	inherited int64
	// delivered spans the times of the messages that this owner has delivered.
	delivered timeSpan
	mark      Mark
	usedAt    time.Time
	ahead     *lookAhead // nil until it is needed
	// cut is the entry of which a pull took only part. The pump uses it without the lock.
	cut *unpacked
}

// lookAhead is what a filtered consumer knows of the messages that it has yet to reach.
type lookAhead struct {
	// unwanted holds those below through that it won't get.
	unwanted *cursor.Cursor
	through  int64
}

func (s *subscription) servePulls() *pullConsumer {
	config := &s.settings.Pull.Config
	s.dispatcher = dispatcher.New(dispatcher.Config{Type: dispatcher.Pull, Cursor: s.cursor, Pull: config.forDispatcher()})
	s.pull = &pullConsumer{
		subscription: s, filters: config.filters(), pulls: map[dispatcher.ConsumerID]*Pull{}, usedAt: time.Now(),
		mark: s.settings.Pull.Mark,
	}
	return s.pull
}

func (p *pullConsumer) config() *PullConfig { return &p.settings.Pull.Config }

func (t *Topic) pullConsumers() (consumers []*pullConsumer) {
	for _, s := range t.subscriptions {
		if s.pull != nil {
			consumers = append(consumers, s.pull)
		}
	}
	return consumers
}

func (t *Topic) findPullConsumer(name string) (*pullConsumer, error) {
	if err := t.streamErr(); err != nil {
		return nil, err
	}
	if s := t.subscriptions[name]; s != nil && s.pull != nil {
		return s.pull, nil
	}
	return nil, errNoConsumer
}

// sweep lets go of what only a busy consumer needs, and deletes one that has been idle too long.
func (p *pullConsumer) sweep(now time.Time) {
	idle := now.Sub(p.usedAt)
	if len(p.pulls) > 0 || p.pumping || idle < sweepInterval {
		return
	}
	p.rest()
	if p.dispatcher.PullInfo().AckPending > 0 {
		idle -= min(idle, p.config().AckWait) // its client may be at work on them
	}
	if limit := p.config().IdleLimit; limit > 0 && idle > limit {
		p.remove()
	}
}

// excluded marks the messages of an entry that aren't for this consumer, as a mask.
func (p *pullConsumer) excluded(e *unpacked) (mask []uint64) {
	q := p.topic.queue()
	if q == nil && len(p.filters) == 0 {
		return nil
	}
	mask = make([]uint64, (e.Count()+63)/64)
	for i := range e.messages {
		if !matches(p.filters, e.messages[i].Subject) || q != nil && q.cursor.Acked(e.First()+int64(i)) {
			mask[i/64] |= 1 << (i % 64)
		}
	}
	return mask
}

// pending counts the messages that have yet to be delivered. What a filtered consumer hasn't
// looked at counts as wanted.
func (p *pullConsumer) pending() int64 {
	done := p.cursor
	if q := p.topic.queue(); p.ahead != nil {
		done = p.ahead.unwanted
	} else if q != nil {
		done = q.cursor
	}
	_, end := p.topic.Bounds()
	return done.Unacked(p.dispatcher.Position(), end)
}

// countAhead takes note of entries that were just read, and of up to that many more reads.
// It is called without the lock.
func (p *pullConsumer) countAhead(ctx context.Context, entries []*unpacked, reads int) {
	for t := p.topic; ; reads-- {
		t.mu.Lock()
		from := p.note(entries)
		t.mu.Unlock()
		if _, end := t.Bounds(); reads == 0 || from >= end {
			return
		}
		// After a failure the count is just less exact.
		if entries, _ = t.readUnpacked(ctx, from, scanEntries); len(entries) == 0 {
			return
		}
	}
}

// note adds entries to the look-ahead if they adjoin it, and returns where it goes on.
func (p *pullConsumer) note(entries []*unpacked) int64 {
	if _, end := p.topic.Bounds(); len(p.filters) == 0 {
		return end
	}
	position := p.dispatcher.Position()
	if p.ahead == nil {
		p.ahead = &lookAhead{unwanted: cursor.New(position)}
	}
	a := p.ahead
	a.unwanted.AckBelow(position)
	a.unwanted.TakeDelta() // nobody stores it
	a.through = max(a.through, position)
	for _, e := range entries {
		if e.First() > a.through || e.End() <= a.through {
			continue
		}
		for mask := p.excluded(e); a.through < e.End(); a.through++ {
			if maskHas(mask, a.through-e.First()) || p.cursor.Acked(a.through) {
				a.unwanted.Ack(a.through, a.through+1)
			}
		}
	}
	return a.through
}

// PullConsumerInfo describes a pull consumer at one moment.
type PullConsumerInfo struct {
	dispatcher.PullInfo
	Config  PullConfig
	Created time.Time
	Pending int64
}

func (p *pullConsumer) info() PullConsumerInfo {
	_, end := p.topic.Bounds()
	p.dispatcher.NextRead(time.Now(), end) // acts on the deadlines that passed while no pull waited
	p.saveCursor()
	return PullConsumerInfo{p.dispatcher.PullInfo(), *p.config(), p.settings.Pull.Created, p.pending()}
}

// PullConsumerInfo describes the pull consumer of that name.
func (t *Topic) PullConsumerInfo(ctx context.Context, name string) (info PullConsumerInfo, err error) {
	var p *pullConsumer
	if err = t.catchUp(ctx); err == nil {
		err = t.withStream(func() (err error) { p, err = t.findPullConsumer(name); return err })
	}
	if err != nil {
		return info, err
	}
	p.countAhead(ctx, nil, infoReadsAhead)
	err = t.withStream(func() error { info = p.info(); return nil })
	return info, err
}

// PullConsumers describes the stream's consumers, in the order of their names.
func (t *Topic) PullConsumers() (infos []PullConsumerInfo, err error) {
	err = t.withStream(func() error {
		for _, p := range t.pullConsumers() {
			infos = append(infos, p.info())
		}
		return nil
	})
	slices.SortFunc(infos, func(a, b PullConsumerInfo) int { return cmp.Compare(a.Config.Name, b.Config.Name) })
	return infos, err
}
