package cluster

import (
	"context"
	"fmt"
	"net/http"

	"github.com/weir/weir/metadata"
)

// Policy is a value for one of a topic's policies, as the admin API takes it.
type Policy struct {
	Route string
	Value any // nil removes the policy
	text  string
}

func (p Policy) String() string { return p.text }

// Removal returns the change that removes the policy.
func (p Policy) Removal() Policy { return Policy{p.Route, nil, "no " + p.Route} }

// Deduplication turns deduplication on or off.
func Deduplication(on bool) Policy {
	return Policy{"deduplicationEnabled", on, "deduplication " + map[bool]string{true: "on", false: "off"}[on]}
}

// Retention keeps consumed messages up to an age and a size. -1 means no limit.
func Retention(minutes, mebibytes int) Policy {
	return Policy{
		"retention", map[string]int{"retentionTimeInMinutes": minutes, "retentionSizeInMB": mebibytes},
		fmt.Sprintf("retention %d min %d MiB", minutes, mebibytes),
	}
}

// Replication sets the replication of new ledgers.
func Replication(r metadata.Replication) Policy {
	return Policy{
		"persistence",
		map[string]int{
			"bookkeeperEnsemble": r.Ensemble, "bookkeeperWriteQuorum": r.WriteQuorum,
			"bookkeeperAckQuorum": r.AckQuorum,
		},
		fmt.Sprintf("replication %d/%d/%d", r.Ensemble, r.WriteQuorum, r.AckQuorum),
	}
}

// PublishRate limits the messages that the producers may send each second.
func PublishRate(messages int) Policy {
	return Policy{
		"publishRate", map[string]int{"publishThrottlingRateInMsg": messages, "publishThrottlingRateInByte": -1},
		fmt.Sprintf("publish rate %d", messages),
	}
}

// SubscriptionRate limits the messages that each subscription gets each second.
func SubscriptionRate(messages int) Policy {
	return Policy{
		"subscriptionDispatchRate",
		map[string]int{
			"dispatchThrottlingRateInMsg": messages, "dispatchThrottlingRateInByte": -1, "ratePeriodInSecond": 1,
		},
		fmt.Sprintf("subscription rate %d", messages),
	}
}

// SubscriptionExpiry deletes the subscriptions that have had no consumer for some minutes.
func SubscriptionExpiry(minutes int) Policy {
	return Policy{"subscriptionExpirationTime", minutes, fmt.Sprintf("subscription expiry %d min", minutes)}
}

// SubscriptionUnacked limits the unacknowledged messages of each Shared or Key_Shared subscription.
func SubscriptionUnacked(messages int) Policy {
	return Policy{"maxUnackedMessagesOnSubscription", messages, fmt.Sprintf("%d unacknowledged", messages)}
}

// CompactionThreshold has a topic compacted whenever it has gained that many bytes.
func CompactionThreshold(bytes int) Policy {
	return Policy{"compactionThreshold", bytes, fmt.Sprintf("compaction threshold %d", bytes)}
}

// SetPolicy changes a policy of a topic, given by its short name.
func (a Admin) SetPolicy(ctx context.Context, topic string, p Policy) error {
	method := http.MethodPost
	if p.Value == nil {
		method = http.MethodDelete
	}
	return a.Do(ctx, method, topicPath(topic)+"/"+p.Route, p.Value, nil)
}
