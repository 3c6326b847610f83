package age

import (
	"time"

	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/metadata"
)

// UntilFirstReaches returns in how long the first message that a topic stores reaches an age. It needs no load.
func UntilFirstReaches(env *topic.Env, record *metadata.Topic, age time.Duration) time.Duration {
	if len(record.Messages.Ledgers) == 0 {
		return topic.Never
	}
	first := time.Unix(0, record.Messages.Ledgers[0].FirstTime)
	if ledger.FromFuture(first, env.Clock.Now()) { // Only a loaded log can date it.
		return 0
	}
	return max(first.Sub(env.Clock.Cutoff(age)), 0)
}
