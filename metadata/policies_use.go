package metadata

import "time"

// This file has the policies that limit a topic's clients, and those that delete unused subscriptions and topics.

// MaxUnacked is the most unacknowledged messages that a policy can allow one consumer.
const MaxUnacked = 1_000_000

// InactiveTopics says when a topic that nobody uses is deleted. A topic that has a message never is.
type InactiveTopics struct {
	Delete bool          `json:"delete"`
	After  time.Duration `json:"after"`
	// WithSubscriptions lets a topic go although it has subscriptions.
	WithSubscriptions bool `json:"withSubscriptions,omitempty"`
}

// DelayedDelivery says what becomes of a message that names a time for its delivery.
type DelayedDelivery struct {
	// Unless it is Active, the time is ignored.
	Active bool `json:"active"`
	// Tick is how late a delivery may be. Weir needs no such allowance.
	Tick time.Duration `json:"tick,omitempty"`
	// MaxDelay is the longest delay that a producer may ask for; 0 means any.
	MaxDelay time.Duration `json:"maxDelay,omitempty"`
}

func (p Policies) validateUse() error {
	for _, limit := range []*int{
		p.MaxProducers, p.MaxConsumers, p.MaxSubscriptions, p.MaxSubscriptionConsumers,
		p.MaxConsumerUnacked, p.MaxSubscriptionUnacked,
	} {
		if limit != nil && *limit < 0 {
			return reject(Invalid, "a limit can't be negative; 0 means none")
		}
	}
	switch {
	case p.MaxConsumerUnacked != nil && *p.MaxConsumerUnacked > MaxUnacked:
		return reject(Invalid, "a consumer can have up to %d unacknowledged messages, not %d",
			MaxUnacked, *p.MaxConsumerUnacked)
	case p.SubscriptionExpiry != nil && *p.SubscriptionExpiry < 0:
		return reject(Invalid, "the time after which a subscription expires can't be negative")
	case p.InactiveTopics != nil && p.InactiveTopics.Delete && p.InactiveTopics.After <= 0:
		return reject(Invalid, "the time after which an inactive topic is deleted must be above 0")
	case p.DelayedDelivery != nil && min(p.DelayedDelivery.Tick, p.DelayedDelivery.MaxDelay) < 0:
		return reject(Invalid, "the times of delayed delivery can't be negative")
	}
	return nil
}

// DeleteInactiveTopic is how an owner deletes a topic that it has found unused and has sealed. Every write opens a
// ledger, which changes its log's version. So however late this is committed, it deletes nothing written since.
type DeleteInactiveTopic struct {
	Name            string `json:"name"`
	Incarnation     uint64 `json:"incarnation"`
	Epoch           uint64 `json:"epoch"`
	MessagesVersion uint64 `json:"messagesVersion"`
	StateVersion    uint64 `json:"stateVersion"`
	// Policy is the one that the owner went by, which must still be in force.
	Policy InactiveTopics `json:"policy"`
}

func (DeleteInactiveTopic) since() (int, string) { return 2, "deleting inactive topics" }

func (c DeleteInactiveTopic) apply(s *State) error {
	t, policy := s.topics[c.Name], s.policiesOf(c.Name).InactiveTopics
	parent, _ := SplitPartition(c.Name)
	switch bundle, _ := s.bundleOf(c.Name); {
	case t == nil || t.Incarnation != c.Incarnation:
		return reject(NotFound, "topic %s was deleted", c.Name)
	case bundle.Epoch != c.Epoch:
		return reject(Superseded, "topic %s is at epoch %d, not %d", c.Name, bundle.Epoch, c.Epoch)
	case policy == nil || *policy != c.Policy || !policy.Delete:
		return reject(Conflict, "the policy for inactive topics has changed")
	case t.Stream != nil || s.partitioned[parent] != nil:
		return reject(Conflict, "topic %s is a stream or a partition", c.Name)
	case t.Messages.Version != c.MessagesVersion || t.State.Version != c.StateVersion ||
		t.Messages.Open() != nil || t.State.Open() != nil:
		return reject(Conflict, "topic %s has been used since", c.Name)
	}
	s.deleteTopic(c.Name)
	return nil
}
