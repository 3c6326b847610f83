package catalog

import (
	"context"
	"fmt"

	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/metadata"
)

// Settings returns what is set on a topic, partitioned or not, in the local replica.
func (c *Catalog) Settings(name naming.Topic) (properties map[string]string, own metadata.Policies, err error) {
	if p := c.state.PartitionedTopic(string(name)); p != nil {
		return p.Properties, p.Policies, nil
	}
	if t := c.state.Topic(string(name)); t != nil {
		return t.Properties, t.Policies, nil
	}
	return nil, own, errMissing("topic", name)
}

// Partitioned returns a partitioned topic from the local replica.
func (c *Catalog) Partitioned(name naming.Topic) (*metadata.PartitionedTopic, error) {
	return found(c.state.PartitionedTopic(string(name)), "partitioned topic", name)
}

// Parts returns the partitions of a topic, or that topic if it has none.
func (c *Catalog) Parts(name naming.Topic) []naming.Topic {
	partitioned := c.state.PartitionedTopic(string(name))
	if partitioned == nil {
		return []naming.Topic{name}
	}
	names := make([]naming.Topic, partitioned.Partitions)
	for i := range names {
		names[i] = naming.Topic(metadata.PartitionName(partitioned.Name, i))
	}
	return names
}

// Owners does work at the owners of topics, for the workflows that need more than metadata.
type Owners interface {
	// Subscriptions returns the names of a topic's durable subscriptions.
	Subscriptions(naming.Topic) ([]string, error)
	// Subscribe creates the subscriptions that the topics lack, at their earliest messages.
	Subscribe(topics []naming.Topic, subscriptions []string) error
}

// Grow raises a topic's number of partitions. It gives the new partitions the subscriptions of the first, so that
// these miss nothing that is published before their consumers notice. With force it gives them to all partitions.
func (c *Catalog) Grow(ctx context.Context, name naming.Topic, count int, force bool, owners Owners) error {
	pin := c.state.Pin(metadata.TopicPin, string(name))
	old, err := c.Partitioned(name)
	if err != nil {
		return err
	}
	subscriptions, err := owners.Subscriptions(naming.Topic(metadata.PartitionName(old.Name, 0)))
	if err != nil {
		return err
	}
	err = c.ProposePinned(ctx, pin, metadata.SetPartitions{Name: old.Name, Partitions: count})
	if err != nil || len(subscriptions) == 0 {
		return err
	}
	parts := c.Parts(name)
	if !force {
		parts = parts[min(old.Partitions, len(parts)):]
	}
	if err := owners.Subscribe(parts, subscriptions); err != nil {
		return fmt.Errorf("the topic has grown, but some partitions lack its subscriptions; repeat with force=true: %w",
			err)
	}
	return nil
}
