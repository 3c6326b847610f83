package msgid

import (
	"bytes"
	"cmp"
	"context"
	"math"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/topic"
)

// maxReplayBytes bounds how much of the message log a new owner reads to find ids.
const maxReplayBytes = 256 << 20

// replay is how far the table is brought up to date after a load. That waits for the first publish with an id, so
// that a takeover doesn't pay for it.
type replay struct {
	caughtUp bool
	// replayed is the sequence below which the table has the ids, until it has caught up.
	replayed int64
	// running is closed when the replay that is under way has ended, or is nil.
	running chan struct{}
	// pinning says that a trim waits for the replay.
	pinning bool
}

// Load dates the restored ids by this node's clock, and drops those whose messages the log has lost.
func (x *IDs) Load(context.Context) error {
	t, stored := x.topic.Lock(), x.topic.Stored()
	defer t.Unlock()
	_, x.appended = stored.Bounds()
	if record := x.topic.Record(); record != nil && record.Stream != nil {
		x.window = record.Stream.DuplicateWindow
	}
	if x.table.len() > 0 {
		window := x.duplicateWindow(stored.Ledgers())
		for i := range x.table.runs {
			r := &x.table.runs[i]
			r.uptime = window.storedAt(r.sequence, time.Unix(0, r.stamp))
		}
	}
	lost := x.table.erase(x.appended, math.MaxInt64) // A restored log may end too soon.
	for _, gap := range stored.Gaps() {
		lost += x.table.erase(gap.FromSequence, gap.ToSequence)
	}
	if lost > 0 {
		x.topic.Logger().Warn("messages were lost, so their ids may be used again", zap.Int("ids", lost))
	}
	if lost > 0 || x.confirmed.through > x.appended {
		x.restoredTo(min(x.confirmed.through, x.appended))
		t.State.WantSnapshot() // The load waits for it, before a trim or a publish can hide the loss.
	}
	x.replayed = x.confirmed.through
	x.expire()
	return nil
}

// CatchUp makes the table whole, unless it is so already. It releases the lock meanwhile.
func (x *IDs) CatchUp(ctx context.Context, t *topic.Locked) (err error) {
	scheduler := x.topic.Env().Sched
	for running := x.running; running != nil && err == nil; running = x.running {
		t.Unlocked(func() { err = scheduler.Wait(ctx, running) })
	}
	if x.caughtUp || err != nil {
		return err
	}
	x.running = make(chan struct{})
	defer func() {
		close(x.running)
		x.running = nil
	}()
	ctx, cancel := scheduler.WithTimeout(ctx, topic.LoadTimeout)
	defer cancel()
	if !*x.used {
		*x.used = true
		t.SaveState()
	}
	if err := t.Await(ctx, t.State.WhenDurable); err != nil {
		return err
	}
	from, window := x.replayed, x.duplicateWindow(x.topic.Stored().Ledgers())
	t.Unlocked(func() { err = x.replayLog(ctx, from, window) })
	if err = cmp.Or(t.Stopped(), err); err != nil {
		return err
	}
	x.caughtUp = true
	if x.pinning || x.unsavedBytes >= x.feature.limits().SaveBytes {
		x.save(t)
	}
	return nil
}

// replayLog adds the ids of the messages in the window, from a sequence on. It runs without the lock.
func (x *IDs) replayLog(ctx context.Context, from int64, window duplicateWindow) error {
	stored := x.topic.Stored()
	_, end := stored.Bounds()
	if from >= end {
		return nil
	}
	young, err := stored.FindTime(ctx, window.cutoff)
	if err != nil {
		return err
	}
	from = max(from, min(young, window.skewedFrom), stored.Ledgers().StartOfLast(maxReplayBytes))
	return stored.Scan(ctx, from, end, func(e entry.Entry) {
		at := moment{window.storedAt(e.First(), e.Time()), e.Time().UnixNano()}
		if messages, mayHaveIDs := open(e); mayHaveIDs && at.uptime >= window.start {
			x.replayEntry(e, &messages, at)
		}
	})
}

func open(e entry.Entry) (messages message.Messages, mayHaveIDs bool) {
	info, _ := message.Peek(e.Body()) // It passed Check when it was published.
	if string(info.Producer) != message.NATSProducer || !bytes.Contains(e.Body(), []byte(Header)) {
		return messages, false
	}
	index, err := message.NewIndex(e.Body(), 0) // What can't be opened didn't come through NATS.
	return index.Messages(e.Body()), err == nil
}

func (x *IDs) replayEntry(e entry.Entry, messages *message.Messages, at moment) {
	defer x.topic.Lock().Unlock()
	for i := range e.Count() {
		h, sequence := HashOf(messages.MemberProperty(i, Header)), e.First()+int64(i)
		// The table may have it already if the state log has lost commits.
		if known, found := x.table.find(h); !found || known != sequence {
			x.add(h, sequence, at)
		}
	}
	x.replayed = e.End()
	x.unsavedBytes += int64(len(e))
	x.recount()
}

// shouldCatchUp reports whether the ids should be saved, though no publisher has had them replayed.
func (x *IDs) shouldCatchUp() bool {
	if x.caughtUp || !x.inUse() || !x.mayWrite() {
		return false
	}
	return x.pinning || x.topic.Stored().Ledgers().BytesFrom(x.replayFrom()) > x.feature.limits().SaveBytes
}

// Maintain implements topic.Extension.
func (x *IDs) Maintain(ctx context.Context) error {
	t := x.topic.Lock()
	defer t.Unlock()
	if !x.shouldCatchUp() {
		return nil
	}
	x.pinning = true
	return x.CatchUp(ctx, t)
}
