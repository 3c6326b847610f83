package topic

import (
	"context"
	"math"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/budget"
	"github.com/weir/weir/broker/internal/entry"
)

// shrinkingLog has two messages. The second is removed and rewritten away while it is being read.
type shrinkingLog struct {
	messageLog
	topic *Topic
}

func (shrinkingLog) Bounds() (first, end int64) { return 0, 2 }

func (l shrinkingLog) Read(_ context.Context, from int64, _, _ int) ([]entry.Entry, error) {
	if from == 1 {
		l.topic.removed.Add(1, 2)
		return nil, nil
	}
	e := entry.New(1, nil)
	e.Stamp(0, time.Now())
	return []entry.Entry{e}, nil
}

func TestLastIsFoundAgainIfItsMessageGoesDuringTheRead(t *testing.T) {
	topic := &Topic{env: &Env{Memory: &budget.Plan{Reads: budget.NewShare(1 << 20)}}}
	topic.log = shrinkingLog{topic: topic}
	topic.readableEnd.Store(math.MaxInt64)
	if e, sequence, err := topic.View().Last(t.Context()); e == nil || sequence != 0 {
		t.Errorf("the last message has the sequence %d, want 0: %v", sequence, err)
	}
}
