package compact

import (
	"context"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/topic"
)

// A View is a topic as one compacted consumer sees it: compacted up to the horizon of the moment when the view was
// made, and plain from there on.
type View struct {
	x       *extension
	state   *state
	horizon int64
}

// ViewOf returns a view for a consumer that is about to attach, or nil if nothing is compacted.
func ViewOf(t *topic.Topic) *View {
	x := topic.ExtensionOf[*extension](t)
	defer t.Lock().Unlock()
	if x == nil || x.state == nil {
		return nil
	}
	return &View{x: x, state: x.state, horizon: x.state.Horizon}
}

// EachHidden visits the runs of hidden sequences that meet [from, to), each from there on to its own end. It needs the
// topic's lock.
func (v *View) EachHidden(from, to int64, visit func(from, to int64)) {
	hidden := &v.state.hidden
	for to = min(to, v.horizon); from < to && v.x.state == v.state; {
		if from = hidden.NextAcked(from); from < to {
			end := min(hidden.NextUnacked(from), v.horizon)
			visit(from, end)
			from = end
		}
	}
}

// Last is topic.View.Last for this view. Readers wait until they have seen that message.
func (v *View) Last(ctx context.Context) (entry.Entry, int64, error) {
	t := v.x.topic
	for {
		survivor, undone := v.lastSurvivor()
		e, sequence, err := t.View().Last(ctx)
		if err != nil || undone || e == nil || sequence >= v.horizon {
			return e, sequence, err
		}
		if survivor >= 0 && !t.Removed().Has(survivor) {
			if e, err = t.Stored().Holding(ctx, survivor); e != nil || err != nil {
				return e, survivor, err
			}
		}
		// A run may have replaced the survivor during the reads. That doesn't make the topic empty.
		if now, _ := v.lastSurvivor(); now == survivor {
			return nil, -1, nil
		}
	}
}

// lastSurvivor returns the last sequence that the runs so far have left visible, or -1, and whether compaction has
// been undone since the view was made.
func (v *View) lastSurvivor() (sequence int64, undone bool) {
	defer v.x.topic.Lock().Unlock()
	return v.state.SurvivorsEnd - 1, v.x.state != v.state
}
