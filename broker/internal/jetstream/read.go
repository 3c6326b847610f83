package jetstream

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/subject"
	"github.com/weir/weir/metadata"
)

// scanEntries is how many entries a search through the log reads at a time.
const scanEntries = 1024

// StoredMessage is one message of a stream.
type StoredMessage struct {
	message.Message
	Sequence int64
	Time     time.Time
}

var errNoMessage = errkind.NoMessage.Errorf("no message found")

// matches reports whether any of the filters takes a subject. No filter at all takes every one.
func matches(filters []string, s []byte) bool {
	takes := func(filter string) bool { return subject.Match(filter, s) }
	return len(filters) == 0 || slices.ContainsFunc(filters, takes)
}

// FirstMessage returns the first message in [from, to) that the filters take.
func (h *Stream) FirstMessage(ctx context.Context, from, to int64, filters ...string) (StoredMessage, error) {
	if err := h.catchUp(ctx); err != nil {
		return StoredMessage{}, err
	}
	return h.findMessage(ctx, from, to, filters, false)
}

// LastMessage returns the last message that the filters take.
func (h *Stream) LastMessage(ctx context.Context, filters ...string) (StoredMessage, error) {
	if err := h.catchUp(ctx); err != nil {
		return StoredMessage{}, err
	}
	// A log is read forwards, so this looks at ever larger stretches from its end.
	first, to := h.topic.View().Bounds()
	for span := int64(1); to > first; to, span = to-span, span*2 {
		if m, err := h.findMessage(ctx, to-span, to, filters, true); !errors.Is(err, errNoMessage) {
			return m, err
		}
	}
	return StoredMessage{}, errNoMessage
}

// findMessage returns the first or the last message in [from, to) that the filters take.
func (h *Stream) findMessage(ctx context.Context, from, to int64, filters []string, last bool) (StoredMessage, error) {
	first, end := h.topic.View().Bounds()
	from, to = max(from, first), min(to, end)
	found, result := StoredMessage{}, errNoMessage
	searching := func() bool { return from < to && (last || result != nil) }
	for searching() {
		entries, err := h.readUnpacked(ctx, from, int(min(to-from, scanEntries)))
		if err != nil || len(entries) == 0 {
			return found, cmp.Or(err, result)
		}
		err = h.with(func(s *lockedStream) error {
			for _, e := range entries {
				for from = max(from, e.First()); from < e.End() && searching(); from++ {
					m := e.messages[from-e.First()]
					if matches(filters, m.Subject) && !h.topic.Removed().Has(from) && !s.isDone(from) {
						found, result = StoredMessage{m, from, e.Time()}, nil
					}
				}
			}
			return nil
		})
		if err != nil {
			return found, err
		}
	}
	return found, result
}

func (h *Stream) readUnpacked(ctx context.Context, from int64, maxEntries int) ([]*unpacked, error) {
	var u unpacker
	err := h.with(func(s *lockedStream) error {
		u = s.unpacker()
		return ctx.Err()
	})
	if err != nil {
		return nil, err
	}
	entries, err := h.topic.View().Read(ctx, from, maxEntries)
	return u.all(entries, nil), err
}

// catchUp waits for the appends so far and applies the limits, so that an answer reflects all that
// its client has published.
func (h *Stream) catchUp(ctx context.Context) error {
	if err := h.topic.AwaitAppends(ctx); err != nil {
		return err
	}
	// A limit that can't be applied is left for maintenance to report, and fails no request.
	_, _, _ = h.limitAge(ctx), h.measure(ctx), h.filterStored(ctx, infoReadsAhead)
	return h.with(func(s *lockedStream) error {
		s.removeUnwanted(0, math.MaxInt64)
		s.applyLimits()
		return ctx.Err()
	})
}

// Info describes a stream at one moment.
type Info struct {
	*metadata.Stream
	Messages, Bytes int64
	// First and End bound its sequences. The times are zero where there is no such message, or it is lost.
	First, End          int64
	FirstTime, LastTime time.Time
	Consumers           int
}

// Info describes the stream.
func (h *Stream) Info(ctx context.Context) (info Info, err error) {
	if err := h.catchUp(ctx); err != nil {
		return info, err
	}
	err = h.with(func(s *lockedStream) error {
		info.Stream, info.Consumers = s.Stream, len(s.consumers())
		info.First, info.End = s.view.Bounds()
		info.Messages, info.Bytes = s.usage(info.End)
		return nil
	})
	if err == nil && info.First < info.End {
		info.FirstTime, err = h.timeOf(ctx, info.First)
	}
	if err == nil {
		info.LastTime, err = h.timeOf(ctx, info.End-1)
	}
	return info, err
}

// timeOf returns when a message was stored, or zero if it is trimmed or lost.
func (h *Stream) timeOf(ctx context.Context, sequence int64) (time.Time, error) {
	e, err := h.topic.Stored().Holding(ctx, sequence)
	switch {
	case e != nil:
		return e.Time(), nil
	case errors.Is(err, ledger.ErrLost):
		return time.Time{}, nil
	}
	return time.Time{}, err
}
