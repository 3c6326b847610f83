// Package msgid is the topic extension that remembers the Nats-Msg-Id of a stream's recent messages, so that a message
// that is sent again is stored once. A load finds the ids in the state log, and in a replay of the messages that came
// after those. At version 1 there is only the replay.
//
// Invariants:
//   - The state log never has an id whose message isn't confirmed, and a load drops the ids of lost messages.
//   - A message whose id is in the window and not in the state log is not trimmed, unless disk is low.
//   - All ids count in the node's MessageIDs share. An id is forgotten early only if its stream has
//     [Limits.Guaranteed] newer ones, and then the log and a metric say so.
package msgid

import (
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/budget"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/metadata"
)

// Header is the header that gives a message its id.
const Header = "Nats-Msg-Id"

// warningInterval is the least time between two warnings of one kind.
const warningInterval = time.Minute

// IDs is the message ids of one topic. The topic's lock guards it.
type IDs struct {
	topic.Base
	feature *Feature
	topic   *topic.Topic
	// takenOver is the ledger that the former owner left open, or 0.
	takenOver uint64
	// used says that a publisher has given an id. Until then the topic pays nothing.
	used *bool
	// window is 0 while the topic isn't a stream.
	window time.Duration

	table  table
	memory budget.Holder
	// counted is the length of the table that the feature knows.
	counted  int64
	released bool
	warnedAt time.Time

	replay
	saving
}

// Of returns the ids of a topic. used is a flag that the caller stores in the topic's own record, because format 1
// has it there. Of must be called during the load.
func Of(t *topic.Topic, used *bool) *IDs {
	x := topic.ExtensionOf[*IDs](t)
	x.used = used
	return x
}

// Configure implements topic.Extension.
func (x *IDs) Configure(_ *topic.Locked, record *metadata.Topic) {
	if record.Stream != nil {
		x.window = record.Stream.DuplicateWindow
		return
	}
	x.window = 0
	x.table.forgetBelow(x.table.end)
	x.recount()
}

// Batch looks up and adds the ids of publishes that arrive together. It is good only until the lock is released.
type Batch struct {
	ids *IDs
	now moment
}

// Begin starts a batch. One that has ids needs an earlier CatchUp.
func (x *IDs) Begin() Batch {
	clock := x.topic.Env().Clock
	b := Batch{x, moment{clock.Uptime(), clock.Now().UnixNano()}}
	x.table.expire(b.now.uptime - x.window)
	return b
}

// Find returns the sequence of the message that was stored with an id.
func (b Batch) Find(h Hash) (sequence int64, found bool) { return b.ids.table.find(h) }

// Add notes the id of a message that the caller appends before it releases the lock.
func (b Batch) Add(h Hash, sequence int64) { b.ids.add(h, sequence, b.now) }

// End applies the bounds to what was added.
func (b Batch) End() { b.ids.recount() }

func (x *IDs) add(h Hash, sequence int64, at moment) {
	if h != (Hash{}) {
		x.table.add(h, sequence, at, min(max(x.window/100, 1), time.Second))
	}
}

// recount follows every change of the table.
func (x *IDs) recount() {
	if x.released {
		x.table.forgetBelow(x.table.end)
	}
	x.forget(x.table.len()-x.feature.limits().Most, "the stream has as many as one may have")
	length, env := x.table.len(), x.topic.Env()
	canShed := length > x.feature.limits().Guaranteed
	if canShed && x.memory.Shed == nil {
		x.memory.Shed = x.shed
	}
	env.Memory.MessageIDs.Count(&x.memory, x.table.bytes(), canShed)
	if length > x.counted && !canShed {
		x.feature.warnOfExcess(env)
	}
	if length != x.counted {
		x.feature.remembered.Add(length - x.counted)
		x.counted = length
	}
}

// shed forgets some of the oldest ids, because the node's share is full and this table is the largest.
func (x *IDs) shed() {
	defer x.topic.Lock().Unlock()
	x.expire()
	if x.topic.Env().Memory.MessageIDs.Excess() > 0 {
		step := max(x.table.len()/256, chunkIDs)
		x.forget(min(step, x.table.len()-x.feature.limits().Guaranteed), "their share of --memory-limit is full")
		x.recount()
	}
}

// forget drops the oldest ids before their time.
func (x *IDs) forget(count int64, why string) {
	if count <= 0 {
		return
	}
	x.table.forgetBelow(x.table.first + count)
	x.feature.forgotten.Add(count)
	if now := x.topic.Env().Sched.Now(); now.Sub(x.warnedAt) >= warningInterval {
		x.warnedAt = now
		x.topic.Logger().Warn("forgot the oldest message ids within the duplicate window; "+
			"a resend of them will be stored again",
			zap.String("reason", why), zap.Int64("remembered", x.table.len()))
	}
}

func (x *IDs) expire() {
	x.table.expire(x.topic.Env().Clock.Uptime() - x.window)
	x.recount()
}

// Tick is next due when the last id has left the window, since a publish drops the older ones for itself.
func (x *IDs) Tick(t *topic.Locked, _ bool) time.Duration {
	if x.table.len() > 0 {
		x.expire()
	}
	x.dropForgottenRecords(t)
	switch runs := x.table.runs; {
	case x.shouldCatchUp():
		return 0
	case len(runs) > 0:
		return max(runs[len(runs)-1].uptime+x.window-x.topic.Env().Clock.Uptime(), topic.TickInterval)
	}
	return topic.Never
}

// Release implements topic.Extension.
func (x *IDs) Release(*topic.Locked) {
	x.released = true
	x.recount()
}
