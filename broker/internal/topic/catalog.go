package topic

import (
	"context"
	"slices"

	"github.com/weir/weir/metadata"
)

// This file holds what any node can answer, since it needs only metadata.

// lookUp returns what find gives. The local replica may be stale, so it doesn't believe a miss
// until the replica has caught up.
func lookUp[T any](ctx context.Context, s *Service, find func() *T) (*T, error) {
	if found := find(); found != nil {
		return found, nil
	}
	if err := s.config.Group.Sync(ctx); err != nil {
		return nil, err
	}
	return find(), nil
}

func errNoNamespace(namespace string) error {
	return errorf(NotFound, "namespace %s does not exist", namespace)
}

func errNoTopic(name Name) error { return errorf(NotFound, "topic %s does not exist", name) }

func (s *Service) requireNamespace(ctx context.Context, name string) error {
	namespace, err := lookUp(ctx, s, func() *metadata.Namespace { return s.state.Namespace(name) })
	if err == nil && namespace == nil {
		return errNoNamespace(name)
	}
	return err
}

func (s *Service) creationPolicy(name Name) metadata.TopicCreation {
	return valueOr(s.state.PoliciesOf(string(name)).TopicCreation, metadata.TopicCreation{Allow: true})
}

func (s *Service) findTopic(ctx context.Context, name Name, create bool) (*metadata.Topic, error) {
	record, err := lookUp(ctx, s, func() *metadata.Topic { return s.state.Topic(string(name)) })
	switch {
	case record != nil || err != nil:
		return record, err
	case s.state.PartitionedTopic(string(name)) != nil:
		return nil, errorf(InvalidRequest, "topic %s is partitioned; use one of its partitions", name)
	case !create:
		return nil, errNoTopic(name)
	case !s.creationPolicy(name).Allow:
		return nil, errorf(NotFound, "topic %s does not exist, and its namespace doesn't create topics on first use", name)
	}
	if err := s.config.Group.Propose(ctx, metadata.CreateTopic{Name: string(name)}); err != nil {
		return nil, err
	}
	if record = s.state.Topic(string(name)); record == nil {
		return nil, errNoTopic(name)
	}
	return record, nil
}

// Partitions returns the number of a topic's partitions, or 0 if it isn't partitioned.
// For an unknown topic the answer is NotFound, unless create is set: then it is what the
// namespace would create, and only a partitioned topic is created at this point.
func (s *Service) Partitions(ctx context.Context, name Name, create bool) (int, error) {
	count, err := lookUp(ctx, s, func() *int {
		if p := s.state.PartitionedTopic(string(name)); p != nil {
			return &p.Partitions
		}
		if s.state.Topic(string(name)) != nil {
			return new(0)
		}
		return nil
	})
	switch {
	case err != nil:
		return 0, err
	case count != nil:
		return *count, nil
	case !create:
		return 0, errNoTopic(name)
	}
	policy := s.creationPolicy(name)
	if !policy.Allow || policy.Partitions == 0 || name.Partition() >= 0 {
		return 0, nil
	}
	err = s.createPartitioned(ctx, name, policy.Partitions, nil)
	if metadata.Rejected(err, metadata.Conflict) {
		return s.Partitions(ctx, name, false) // somebody else was first
	}
	return policy.Partitions, err
}

// List returns the topics of a namespace in order, with each partition on its own.
func (s *Service) List(ctx context.Context, namespace string) ([]Name, error) {
	if err := s.config.Group.Sync(ctx); err != nil {
		return nil, err
	}
	if s.state.Namespace(namespace) == nil {
		return nil, errNoNamespace(namespace)
	}
	records := s.state.Topics(namespace)
	names := make([]Name, len(records))
	for i, record := range records {
		names[i] = Name(record.Name)
	}
	return names, nil
}

// Create creates a topic, with that many partitions unless it is 0. It fails if the topic exists.
func (s *Service) Create(ctx context.Context, name Name, partitions int, properties map[string]string) error {
	if err := checkProperties(properties); err != nil {
		return err
	}
	if _, err := s.Partitions(ctx, name, false); err == nil {
		return errorf(Conflict, "topic %s exists already", name)
	} else if KindOf(err) != NotFound {
		return err
	}
	if partitions == 0 {
		return s.config.Group.Propose(ctx, metadata.CreateTopic{Name: string(name), Properties: properties})
	}
	if _, err := ParseName(metadata.PartitionName(string(name), metadata.MaxPartitions)); err != nil {
		return err
	}
	return s.createPartitioned(ctx, name, partitions, properties)
}

// createPartitioned fails if the topic exists by then, where a bare SetPartitions would grow it.
func (s *Service) createPartitioned(ctx context.Context, name Name, count int, properties map[string]string) error {
	absent := metadata.Pin{Kind: metadata.TopicPin, Name: string(name)}
	return s.proposePinned(ctx, absent,
		metadata.SetPartitions{Name: string(name), Partitions: count, Properties: properties})
}

func (s *Service) proposePinned(ctx context.Context, pin metadata.Pin, c metadata.Command) error {
	return s.config.Group.Propose(ctx, metadata.Pinned{Pins: []metadata.Pin{pin}, Command: c})
}

// RegisterSchema returns the version that a schema has for a topic, and gives it one if it is new.
func (s *Service) RegisterSchema(ctx context.Context, name Name, schema metadata.Schema) (version int64, err error) {
	for {
		versions := s.state.Schemas(string(name))
		if i := slices.IndexFunc(versions, schema.Matches); i >= 0 {
			return versions[i].Version, nil
		}
		if err := s.config.Group.Propose(ctx, metadata.AddSchema{Topic: string(name), Schema: schema}); err != nil {
			return 0, err
		}
	}
}

// LatestSchema asks Schema for the newest version.
const LatestSchema = -1

// Schema returns one version of a topic's schema.
func (s *Service) Schema(ctx context.Context, name Name, version int64) (metadata.Schema, error) {
	if version == LatestSchema {
		if err := s.config.Group.Sync(ctx); err != nil {
			return metadata.Schema{}, err
		}
		if versions := s.state.Schemas(string(name)); len(versions) > 0 {
			return versions[len(versions)-1], nil
		}
		return metadata.Schema{}, errorf(NotFound, "topic %s has no schema", name)
	}
	schema, err := lookUp(ctx, s, func() *metadata.Schema {
		versions := s.state.Schemas(string(name))
		if i := slices.IndexFunc(versions, func(v metadata.Schema) bool { return v.Version == version }); i >= 0 {
			return &versions[i]
		}
		return nil
	})
	if err == nil && schema == nil {
		err = errorf(NotFound, "topic %s has no schema of version %d", name, version)
	}
	return valueOr(schema, metadata.Schema{}), err
}

func valueOr[T any](value *T, fallback T) T {
	if value == nil {
		return fallback
	}
	return *value
}
