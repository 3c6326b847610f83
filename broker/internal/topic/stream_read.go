package topic

import (
	"context"
	"errors"
	"slices"
	"time"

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

var errNoMessage = Refusef(NoMessage, "no message found")

// matches reports whether any of the filters takes a subject. No filter at all takes every one.
func matches(filters []string, s []byte) bool {
	return len(filters) == 0 || slices.ContainsFunc(filters, func(filter string) bool { return subject.Match(filter, s) })
}

// FirstMessage returns the first message in [from, to) that the filters take.
func (t *Topic) FirstMessage(ctx context.Context, from, to int64, filters ...string) (StoredMessage, error) {
	if err := t.catchUp(ctx); err != nil {
		return StoredMessage{}, err
	}
	return t.findMessage(ctx, from, to, filters, false)
}

// LastMessage returns the last message that the filters take.
func (t *Topic) LastMessage(ctx context.Context, filters ...string) (StoredMessage, error) {
	if err := t.catchUp(ctx); err != nil {
		return StoredMessage{}, err
	}
	// A log is read forwards, so this looks at ever larger stretches from its end.
	first, to := t.Bounds()
	for span := int64(1); to > first; to, span = to-span, span*2 {
		if m, err := t.findMessage(ctx, to-span, to, filters, true); !errors.Is(err, errNoMessage) {
			return m, err
		}
	}
	return StoredMessage{}, errNoMessage
}

func (t *Topic) findMessage(ctx context.Context, from, to int64, filters []string, last bool) (StoredMessage, error) {
	first, end := t.Bounds()
	found, result := StoredMessage{}, errNoMessage
	for from, to = max(from, first), min(to, end); from < to && (last || result != nil); {
		entries, err := t.readUnpacked(ctx, from, int(min(to-from, scanEntries)))
		if err != nil {
			return found, err
		} else if len(entries) == 0 {
			break
		}
		t.mu.Lock()
		q := t.queue()
		for _, e := range entries {
			for sequence := max(from, e.First()); sequence < min(to, e.End()) && (last || result != nil); sequence++ {
				if m := e.messages[sequence-e.First()]; matches(filters, m.Subject) && (q == nil || !q.cursor.Acked(sequence)) {
					found, result = StoredMessage{m, sequence, e.Time()}, nil
				}
			}
			from = e.End()
		}
		t.mu.Unlock()
	}
	return found, result
}

func (t *Topic) readUnpacked(ctx context.Context, from int64, maxEntries int) ([]*unpacked, error) {
	var u unpacker
	if err := t.withStream(func() error { u = t.unpacker(); return ctx.Err() }); err != nil {
		return nil, err
	}
	entries, err := t.Read(ctx, from, maxEntries)
	return u.all(entries, nil), err
}

// catchUp waits for the appends so far and applies the limits, so that an answer reflects all that
// its client has published.
func (t *Topic) catchUp(ctx context.Context) error {
	if err := t.await(ctx, t.afterAppends); err != nil {
		return err
	}
	// A limit that can't be applied is left for the sweep to report, and fails no request.
	_, _ = t.limitStreamAge(ctx), t.measureStream(ctx)
	return t.withStream(func() error { t.applyLimits(); return ctx.Err() })
}

// StreamInfo describes a stream at one moment.
type StreamInfo struct {
	*metadata.Stream
	Messages, Bytes int64
	// First and End bound its sequences. The times are zero where there is no such message, or it is lost.
	First, End          int64
	FirstTime, LastTime time.Time
	Consumers           int
}

// StreamInfo describes the stream.
func (t *Topic) StreamInfo(ctx context.Context) (info StreamInfo, err error) {
	if err = t.catchUp(ctx); err == nil {
		err = t.withStream(func() error {
			info.Stream, info.Consumers = t.stream.Stream, len(t.pullConsumers())
			info.First, info.End = t.Bounds()
			info.Messages, info.Bytes = t.usage(info.End)
			return nil
		})
	}
	timeOf := func(sequence int64) (at time.Time) {
		if err == nil {
			at, err = t.timeOf(ctx, sequence)
		}
		if errors.Is(err, ledger.ErrLost) {
			err = nil
		}
		return at
	}
	if info.First < info.End {
		info.FirstTime = timeOf(info.First)
	}
	info.LastTime = timeOf(info.End - 1)
	return info, err
}
