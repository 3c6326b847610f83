package topic

import "context"

// restoreState replays the state log.
func (t *Topic) restoreState(ctx context.Context, r *restoredState) error {
	return r.read(ctx, t.state.log)
}
