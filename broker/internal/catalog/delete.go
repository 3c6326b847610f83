package catalog

import (
	"context"
	"fmt"
	"slices"

	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/metadata"
)

// Delete deletes a topic, partitioned or not, with its messages and subscriptions. Any node can
// do it: the owners see the change and close the clients.
func (c *Catalog) Delete(ctx context.Context, name naming.Topic) error {
	return c.DeletePinned(ctx, c.state.Pin(metadata.TopicPin, string(name)))
}

// DeletePinned is Delete for the incarnation that the caller has looked at.
func (c *Catalog) DeletePinned(ctx context.Context, pin metadata.Pin) error {
	if !pin.Exists {
		return errMissing("topic", pin.Name)
	}
	var command metadata.Command = metadata.DeleteTopic{Name: pin.Name, Incarnation: pin.Incarnation}
	if c.state.PartitionedTopic(pin.Name) != nil {
		command = metadata.DeletePartitionedTopic{Name: pin.Name}
	}
	return c.DeleteAndFence(ctx, metadata.Pinned{Pins: []metadata.Pin{pin}, Command: command}, func(name string) bool {
		parent, _ := metadata.SplitPartition(name)
		return name == pin.Name || parent == pin.Name
	})
}

// DeleteNamespace deletes a namespace. Without force it refuses while there are topics in it.
func (c *Catalog) DeleteNamespace(ctx context.Context, namespace string, force bool) error {
	if _, err := c.Namespace(namespace); err != nil {
		return err
	}
	return c.DeleteAndFence(ctx, metadata.DeleteNamespace{Name: namespace, WithTopics: force}, func(name string) bool {
		return metadata.NamespaceOf(name) == namespace
	})
}

// DeleteAndFence commits a deletion, and then fences the topics that it covers. An owner that is
// cut off from the leader doesn't see the deletion, and would go on giving receipts.
//
// The fence comes second, since until the deletion has committed a writer can open another ledger.
func (c *Catalog) DeleteAndFence(ctx context.Context, deletion metadata.Command, covers func(name string) bool) error {
	stopWatching := c.state.WatchDeletions()
	err := c.group.Propose(ctx, deletion)
	deleted := slices.DeleteFunc(stopWatching(), func(t *metadata.Topic) bool { return !covers(t.Name) })
	if err != nil {
		return err
	}
	for _, record := range deleted {
		c.config.OnDeleted(naming.Topic(record.Name)) // so that it closes as deleted, and not as fenced
	}
	if err := c.config.Ledgers.FenceDeleted(ctx, deleted); err != nil {
		return fmt.Errorf("the deletion is done, but the former owner may not know yet: %w", err)
	}
	return nil
}
