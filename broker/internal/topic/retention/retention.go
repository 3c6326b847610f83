// Package retention is the topic extension for the policies that bound what a topic keeps: retention, which keeps
// acknowledged messages for a while, and the TTL and the backlog quotas, which bound the unacknowledged ones.
//
// Invariants:
//   - Retention only ever keeps more. The topic itself keeps what a subscription needs.
//   - No policy acknowledges a message while the topic is held.
//   - A topic that is a stream has no retention, since its own limits say what it keeps.
package retention

import (
	"cmp"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/broker/internal/topic/age"
	"github.com/weir/weir/metadata"
)

// Default keeps what no subscription needs for a day, so that producing first and subscribing later works.
var Default = metadata.Retention{Age: 24 * time.Hour, Bytes: -1}

// Feature is retention on one node.
type Feature struct{}

// Extend implements topic.Feature.
func (Feature) Extend(t *topic.Topic) topic.Extension {
	if !t.Name().Persistent() {
		return nil
	}
	return &extension{topic: t}
}

// NeedsLoad implements topic.Feature.
func (Feature) NeedsLoad(env *topic.Env, record *metadata.Topic, lowDisk bool) bool {
	return due(record, env.State.PoliciesOf(record.Name), env.Clock.Now(), lowDisk) == 0
}

// due returns in how long a policy or age could first remove any of a topic's messages.
func due(record *metadata.Topic, p metadata.Policies, now time.Time, lowDisk bool) time.Duration {
	if record == nil || len(record.Messages.Ledgers) == 0 {
		return topic.Never
	}
	first := time.Unix(0, record.Messages.Ledgers[0].FirstTime)
	hasPolicy := p.Retention != nil || p.TTL != nil || p.SizeQuota != nil || p.AgeQuota != nil
	if lowDisk || hasPolicy || ledger.FromFuture(first, now) {
		return 0
	}
	return max(Default.Age-now.Sub(first), 0)
}

// extension is retention on one topic.
type extension struct {
	topic.Base
	topic *topic.Topic

	// The topic's lock guards the rest.
	isStream  bool
	overQuota error
	oldest    age.MessageTime // of the backlog
}

func (x *extension) Configure(_ *topic.Locked, record *metadata.Topic) {
	x.isStream = record.Stream != nil
}

func (x *extension) Tick(t *topic.Locked, lowDisk bool) time.Duration {
	if x.overQuota != nil {
		return 0
	}
	return due(x.topic.Record(), t.Policies(), x.topic.Env().Clock.Now(), lowDisk)
}

// Needs keeps the acknowledged ledgers that are within the retention's age and size.
func (x *extension) Needs(t *topic.Locked, lowDisk bool) topic.Needs {
	needs := topic.NoNeeds
	if x.isStream {
		return needs
	}
	floor, subscribed := t.Subscriptions.DurableFloor()
	// A low disk overrides the default. But without a subscription nobody has said that they have these messages.
	if lowDisk && subscribed && t.Policies().Retention == nil {
		return needs
	}
	var acknowledged []metadata.Ledger
	var bytes int64
	for _, l := range x.topic.Stored().Ledgers() {
		if l.EndSequence > floor {
			break
		}
		acknowledged, bytes = append(acknowledged, l), bytes+l.Bytes
	}
	retention := cmp.Or(t.Policies().Retention, &Default)
	cutoff := x.topic.Env().Clock.Cutoff(max(retention.Age, 0))
	needs.KeepFrom, _ = x.topic.Stored().Bounds()
	for _, l := range acknowledged {
		bytes -= l.Bytes
		tooOld := retention.Age == 0 || retention.Age > 0 && !time.Unix(0, l.LastTime).After(cutoff)
		tooMuch := retention.Bytes >= 0 && bytes >= retention.Bytes
		if !tooOld && !tooMuch {
			break
		}
		needs.KeepFrom = l.EndSequence
	}
	return needs
}

// Trimming warns of messages that go early because disk is low.
func (x *extension) Trimming(t *topic.Locked, trim topic.Trim) {
	if !trim.LowDisk {
		return
	}
	ledgers := x.topic.Stored().Ledgers()
	if early := ledgers.BytesFrom(x.Needs(t, false).KeepFrom) - ledgers.BytesFrom(trim.Below); early > 0 {
		x.topic.Logger().Warn("disk is low: dropping acknowledged messages before the default retention is up",
			zap.Int64("bytes", early), zap.Int64("below", trim.Below))
	}
}
