package jetstream

import (
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/statelog"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/broker/internal/topic/dedup"
	"github.com/weir/weir/broker/internal/topic/reclaim"
)

const (
	// erasuresRecord exists since version 2. It has a varint for each sequence, and replaces the earlier records.
	erasuresRecord statelog.Kind = 'L'
	// maxErasures bounds the messages of a stream that wait to be erased.
	maxErasures = 10_000
	// maxErasePause is how long the pause after a failure gets.
	maxErasePause = time.Minute
)

// erasures is the section that has the deleted messages whose ledgers have yet to be rewritten. The topic's lock guards
// it. It belongs to the topic, which may outlive its stream.
type erasures struct {
	sequences        []int64 // in order
	changed, working bool
	// pause is that after the last failure, and it ends at retryAt.
	pause   time.Duration
	retryAt time.Time
}

func (e *erasures) add(t *topic.Locked, sequence int64) {
	at, _ := slices.BinarySearch(e.sequences, sequence)
	e.sequences, e.changed = slices.Insert(e.sequences, at, sequence), true
	t.State.Changed()
}

// tickErasures starts to erase, and returns how soon it needs another tick. Erasing waits for a tick so that the
// deletes of one second share a rewrite.
func (h *Stream) tickErasures(t *topic.Locked) time.Duration {
	e, scheduler := &h.erasures, h.topic.Env().Sched
	if len(e.sequences) == 0 || t.State.Held() {
		return topic.Never
	}
	if e.working || scheduler.Now().Before(e.retryAt) {
		return topic.TickInterval
	}
	e.working = true
	t.Spawn(func(ctx context.Context) {
		defer h.topic.Lock().Unlock()
		err := h.erase(ctx, t)
		if e.working = false; err == nil || errors.Is(err, reclaim.ErrBusy) || t.Stopped() != nil {
			e.pause = 0
			return
		}
		e.pause = min(max(2*e.pause, topic.TickInterval), maxErasePause)
		e.retryAt = scheduler.Now().Add(e.pause)
		if e.pause > 2*topic.TickInterval {
			h.topic.Logger().Warn("can't erase deleted messages; will try again", zap.Error(err))
		}
	})
	return topic.TickInterval
}

// replayedFrom returns the first message that a load would still read, for its message id, its producer's
// sequence id, its headers or its source's position. Such a message can't be erased yet. Headers and positions soon
// reach the state log by themselves, but ids don't, so it asks for those to be saved up to the sequence last.
func (h *Stream) replayedFrom(t *topic.Locked, last int64) int64 {
	h.ids.Trimming(t, topic.Trim{Wanted: last + 1})
	first := min(h.ids.Needs(t, false).ReplayFrom, dedup.SaveThrough(h.topic, t, last), h.follower.replayFrom())
	if copies := topic.ExtensionOf[*copying](h.topic); copies != nil {
		first = min(first, copies.Needs(t, false).ReplayFrom)
	}
	return first
}

// erase rewrites the ledgers of the messages that are waiting now. It releases the lock meanwhile.
func (h *Stream) erase(ctx context.Context, t *topic.Locked) (err error) {
	e := &h.erasures
	ready, _ := slices.BinarySearch(e.sequences, h.replayedFrom(t, e.sequences[len(e.sequences)-1]))
	if ready == 0 {
		return reclaim.ErrBusy
	}
	left := slices.Clone(e.sequences[:ready])
	if s := h.current; s != nil && s.indexReplayFrom() <= left[len(left)-1] {
		// The index has yet to learn their subjects, or to save that. Afterwards it could only be rebuilt.
		if err := s.awaitIndex(ctx); err != nil {
			return err
		}
		t.State.WantSnapshot()
	}
	for len(left) > 0 {
		var below int64
		if t.Unlocked(func() { below, err = reclaim.Erase(ctx, h.topic, left) }); err != nil {
			return err
		}
		count, _ := slices.BinarySearch(left, below)
		e.sequences = slices.DeleteFunc(e.sequences, func(sequence int64) bool {
			_, erased := slices.BinarySearch(left[:count], sequence)
			return erased
		})
		left, e.changed = left[count:], true
		t.State.Changed()
	}
	return nil
}

// Encode implements statelog.Section.
func (e *erasures) Encode(c *statelog.Commit, snapshot bool) func() {
	if e.changed || snapshot && len(e.sequences) > 0 {
		var data []byte
		for _, sequence := range e.sequences {
			data = binary.AppendVarint(data, sequence)
		}
		c.Add(erasuresRecord, "", data)
	}
	e.changed = false
	return nil
}

// Apply implements statelog.Section.
func (e *erasures) Apply(kind statelog.Kind, _ string, data []byte) error {
	if kind != erasuresRecord {
		return statelog.ErrUnknownKind
	}
	for e.sequences = nil; len(data) > 0; {
		sequence, size := binary.Varint(data)
		if size <= 0 || sequence < 0 {
			return errors.New("a sequence to erase is garbled")
		}
		e.sequences, data = append(e.sequences, sequence), data[size:]
	}
	return nil
}

// Reset implements statelog.Section.
func (e *erasures) Reset() { *e = erasures{} }

// Lost implements statelog.Section.
func (e *erasures) Lost() {}
