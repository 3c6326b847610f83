package topic

import (
	"cmp"
	"context"
	"iter"
	"time"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/metadata"
)

// This file holds what only operators ask for.

// browseEntries is how many entries Browse reads at a time.
const browseEntries = 64

// CheckPolicies refuses policies that are well formed but would not be met. The name is that of
// the topic that they are for, or empty if they are for a namespace.
func (s *Service) CheckPolicies(name Name, p metadata.Policies) error {
	// A non-persistent topic stores nothing, so only its rates mean anything.
	stored := p
	stored.PublishRate, stored.DispatchRate, stored.SubscriptionRate = nil, nil, nil
	if name != "" && !name.Persistent() && stored != (metadata.Policies{}) {
		return errorf(InvalidRequest, "topic %s is non-persistent, so rates are the only policies that it can have", name)
	}
	if p.Retention != nil && s.streamRecord(name) != nil {
		return errorf(InvalidRequest, "topic %s is a JetStream stream, whose own limits take the place of retention", name)
	}
	if r, members := p.Replication, len(s.state.Nodes()); r != nil && r.AckQuorum > members {
		return errorf(InvalidRequest, "replication %s needs %d nodes to confirm a write, and the cluster has %d", r, r.AckQuorum, members)
	}
	return nil
}

// PoliciesInForce returns a topic's policies, with the defaults where these aren't "no limit".
func (s *Service) PoliciesInForce(name Name) metadata.Policies {
	p := s.state.PoliciesOf(string(name))
	p.Replication = new(s.config.Ledgers.Replication(string(name)))
	p.Retention = cmp.Or(p.Retention, new(defaultRetention))
	p.Deduplication = cmp.Or(p.Deduplication, new(false))
	p.SubscriptionCreation = cmp.Or(p.SubscriptionCreation, new(true))
	p.TopicCreation = nil
	if !name.Persistent() {
		return metadata.Policies{PublishRate: p.PublishRate, DispatchRate: p.DispatchRate, SubscriptionRate: p.SubscriptionRate}
	}
	if s.streamRecord(name) != nil {
		p.Retention = nil
	}
	return p
}

// CheckUnused fails if a topic has producers or consumers on this node. It doesn't load the topic.
func (s *Service) CheckUnused(name Name) error {
	t := s.registeredAs(name)
	if t == nil {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if sessions := t.sessions(); sessions > 0 && t.phase != ended {
		return errorf(Conflict, "topic %s has %d producers and consumers; close them or force the deletion", name, sessions)
	}
	return nil
}

// AcceptLoss gives up what no store holds any more of one log of a topic that this node owns.
// It doesn't load the topic, since that is what the loss may prevent.
func (s *Service) AcceptLoss(ctx context.Context, name Name, kind metadata.LogKind) ([]ledger.Loss, error) {
	owner, err := s.Lookup(ctx, name)
	if err != nil {
		return nil, err
	}
	if !owner.Local {
		return nil, errMoving(name)
	}
	record, err := s.findTopic(ctx, name, false)
	if err != nil {
		return nil, err
	}
	return s.config.Ledgers.AcceptLoss(ctx, metadata.LogRef{Topic: record.Name, Incarnation: record.Incarnation, Kind: kind}, owner.Epoch)
}

// Find returns the id of the first entry that was published at or after a time.
func (t *Topic) Find(ctx context.Context, at time.Time) (ID, error) {
	sequence, err := t.sequenceAt(ctx, at)
	if _, end := t.Bounds(); err == nil && sequence >= end {
		err = errorf(NotFound, "topic %s has no message from %s on", t.name, at.UTC().Format(time.RFC3339Nano))
	}
	return t.ID(sequence), err
}

// Browse yields the entries from the one that holds a sequence, and moves no cursor. If a
// subscription is named, it leaves out those that the subscription has wholly acknowledged.
func (t *Topic) Browse(ctx context.Context, subscription string, from int64) iter.Seq2[entry.Entry, error] {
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
				ahead, err = t.Read(ctx, next, browseEntries)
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
