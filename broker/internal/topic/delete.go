package topic

import (
	"context"
	"fmt"
	"slices"

	"github.com/weir/weir/metadata"
)

// Delete deletes a topic, partitioned or not, with its messages and subscriptions. Any node can
// do it: the owners see the change and close the clients.
func (s *Service) Delete(ctx context.Context, name Name) error {
	return s.DeletePinned(ctx, s.state.Pin(metadata.TopicPin, string(name)))
}

// DeletePinned is Delete for the incarnation that the caller has looked at.
func (s *Service) DeletePinned(ctx context.Context, pin metadata.Pin) error {
	if !pin.Exists {
		return errNoTopic(Name(pin.Name))
	}
	var command metadata.Command = metadata.DeleteTopic{Name: pin.Name, Incarnation: pin.Incarnation}
	if s.state.PartitionedTopic(pin.Name) != nil {
		command = metadata.DeletePartitionedTopic{Name: pin.Name}
	}
	return s.deleteAndFence(ctx, metadata.Pinned{Pins: []metadata.Pin{pin}, Command: command}, func(topic string) bool {
		parent, _ := metadata.SplitPartition(topic)
		return topic == pin.Name || parent == pin.Name
	})
}

// DeleteNamespace deletes a namespace. Without force it refuses while there are topics in it.
func (s *Service) DeleteNamespace(ctx context.Context, namespace string, force bool) error {
	return s.deleteAndFence(ctx, metadata.DeleteNamespace{Name: namespace, WithTopics: force}, func(topic string) bool {
		return metadata.NamespaceOf(topic) == namespace
	})
}

// DeleteStream deletes a stream with its consumers, and its topic unless that was there first.
func (s *Service) DeleteStream(ctx context.Context, name Name) error {
	old, err := s.findStream(ctx, name)
	if err != nil {
		return err
	}
	return s.deleteAndFence(ctx, metadata.DeleteStream{Topic: string(name), ID: old.ID}, func(topic string) bool {
		return topic == string(name)
	})
}

// deleteAndFence commits a deletion, and then fences the topics that it covers. An owner that is
// cut off from the leader doesn't see the deletion, and would go on giving receipts.
//
// The fence comes second, since until the deletion has committed a writer can open another ledger.
func (s *Service) deleteAndFence(ctx context.Context, deletion metadata.Command, covers func(topic string) bool) error {
	stopWatching := s.state.WatchDeletions()
	err := s.config.Group.Propose(ctx, deletion)
	deleted := slices.DeleteFunc(stopWatching(), func(t *metadata.Topic) bool { return !covers(t.Name) })
	if err != nil {
		return err
	}
	for _, record := range deleted {
		if t := s.registeredAs(Name(record.Name)); t != nil {
			s.reconcile(t) // so that it closes as deleted, and not as fenced
		}
	}
	if err := s.config.Ledgers.FenceDeleted(ctx, deleted); err != nil {
		return fmt.Errorf("the deletion is done, but the former owner may not know yet: %w", err)
	}
	return nil
}
