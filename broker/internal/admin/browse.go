package admin

import (
	"context"
	"iter"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/topic"
)

// browseEntries is how many entries browse reads at a time.
const browseEntries = 64

// browse yields the entries from the one that holds a sequence, and moves no cursor. If a
// subscription is named, it leaves out those that the subscription has wholly acknowledged.
func browse(ctx context.Context, t *topic.Topic, subscription string, from int64) iter.Seq2[entry.Entry, error] {
	return func(yield func(entry.Entry, error) bool) {
		var ahead []entry.Entry
		for next := from; ; next, ahead = ahead[0].End(), ahead[1:] {
			var err error
			if subscription != "" {
				next, err = t.NextUnacked(subscription, next)
			}
			for len(ahead) > 0 && ahead[0].End() <= next {
				ahead = ahead[1:]
			}
			if err == nil && len(ahead) == 0 {
				ahead, err = t.View().Read(ctx, next, browseEntries)
			}
			if err != nil {
				yield(nil, err)
				return
			}
			if len(ahead) == 0 || !yield(ahead[0], nil) {
				return
			}
		}
	}
}
