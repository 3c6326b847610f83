package registry

import (
	"cmp"
	"slices"
	"time"

	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/sched"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/metadata"
)

const (
	// maxParallelMaintenance is how many topics are maintained at once. Each mostly waits for stores or for Raft.
	maxParallelMaintenance = 256
	// idleInterval is the longest that a topic goes unchecked, since a jump of the clock moves what is due by age.
	idleInterval = time.Minute
)

// nextTick is a due time that has always passed.
var nextTick time.Time

// schedule is a topic's place in the queue of due times. The registry's lock guards it.
type schedule struct {
	due                            time.Time
	queued, maintaining, forgotten bool
}

func dueBefore(a, b *entry) bool {
	return cmp.Or(a.due.Compare(b.due), cmp.Compare(a.Name(), b.Name())) < 0
}

// enqueue has a topic ticked at a time, unless it will be sooner. The caller holds the lock.
func (r *Registry) enqueue(e *entry, due time.Time) {
	if e.forgotten || e.queued && !e.due.After(due) {
		return
	}
	r.dequeue(e)
	e.due, e.queued = due, true
	r.queue.Set(e)
}

func (r *Registry) dequeue(e *entry) {
	if e.queued {
		r.queue.Delete(e)
		e.queued = false
	}
}

// takeDue takes the topics that are due off the queue. A low disk makes them all due.
func (r *Registry) takeDue(now time.Time, lowDisk bool) (due []*entry) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for e, found := r.queue.Min(); found && (lowDisk || !e.due.After(now)); e, found = r.queue.Min() {
		r.dequeue(e)
		due = append(due, e)
	}
	return due
}

// busy returns the topics that aren't idle.
func (r *Registry) busy() (topics []*topic.Topic) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	for _, e := range r.topics.Scan {
		if !e.Idle() {
			topics = append(topics, e.Topic)
		}
	}
	return topics
}

// runQueue ticks the topics that are due, once in each interval, so that no topic needs a timer.
func (r *Registry) runQueue() {
	s := r.env.Sched
	for last := s.Now(); sched.Sleep(r.ctx, s, topic.TickInterval-s.Now().Sub(last)) == nil; {
		now, lowDisk := s.Now(), r.config.LowDisk()
		for _, e := range r.takeDue(now, lowDisk) {
			due := e.Tick(now.Sub(last), lowDisk)
			r.mu.Lock()
			if due == 0 && !r.maintain(e, lowDisk) {
				r.enqueue(e, e.due) // It keeps its place, ahead of those that have had their turn.
			} else {
				r.enqueue(e, now.Add(min(due, idleInterval)))
			}
			r.mu.Unlock()
		}
		last = now
	}
}

// maintain starts a topic's maintenance unless that is running, and reports false if too many others are in the way.
// The caller holds the lock.
func (r *Registry) maintain(e *entry, lowDisk bool) bool {
	if e.maintaining || r.maintaining >= maxParallelMaintenance {
		return e.maintaining
	}
	e.maintaining = true
	r.maintaining++
	r.spawn(func() {
		e.Maintain(lowDisk)
		r.mu.Lock()
		defer r.mu.Unlock()
		e.maintaining = false
		r.maintaining--
	})
	return true
}

// loadUnused loads the topics of this node that nobody uses but whose messages may be due to
// go, since only a loaded topic knows its cursors.
func (r *Registry) loadUnused() {
	s := r.env.Sched
	for last := nextTick; sched.Sleep(r.ctx, s, 2*topic.TickInterval) == nil; {
		now, lowDisk := s.Now(), r.config.LowDisk()
		if !lowDisk && now.Sub(last) < idleInterval {
			continue
		}
		last = now
		for _, record := range r.env.State.Topics("") {
			if r.ctx.Err() == nil && r.needsLoad(record, lowDisk) {
				ctx, cancel := s.WithTimeout(r.ctx, topic.MaintenanceTimeout)
				_, _ = r.Open(ctx, naming.Topic(record.Name), false) // A load that fails says why in the log.
				cancel()
			}
		}
	}
}

func (r *Registry) needsLoad(record *metadata.Topic, lowDisk bool) bool {
	bundle, _ := r.env.State.BundleOf(record.Name)
	ownedElsewhere := bundle.Owner != r.config.Self && bundle.Owner != ""
	if ownedElsewhere || r.Find(naming.Topic(record.Name)) != nil || topic.Held(record) {
		return false
	}
	needs := func(f topic.Feature) bool { return f.NeedsLoad(r.env, record, lowDisk) }
	return slices.ContainsFunc(r.env.Features, needs)
}
