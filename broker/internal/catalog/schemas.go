package catalog

import (
	"cmp"
	"context"
	"slices"

	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/internal/schema"
	"github.com/weir/weir/metadata"
)

// maxSchemaChecks is how many requests parse schemas at once. It bounds their memory and their share of the CPU.
const maxSchemaChecks = 2

// schemaState is the metadata that decides whether a topic accepts a schema.
type schemaState struct {
	topic    metadata.Pin
	versions []metadata.Schema
	// strategy is empty if nothing is checked.
	strategy             metadata.SchemaStrategy
	autoUpdate, required bool
}

func (c *Catalog) schemaStateOf(name naming.Topic) schemaState {
	parent, _ := metadata.SplitPartition(string(name))
	s := schemaState{topic: c.state.Pin(metadata.TopicPin, parent), versions: c.state.Schemas(parent)}
	p := c.state.PoliciesOf(string(name))
	s.strategy = *cmp.Or(p.SchemaStrategy, p.OldSchemaStrategy, new(c.state.DefaultSchemaStrategy()))
	s.autoUpdate, s.required = *cmp.Or(p.SchemaAutoUpdate, new(true)), *cmp.Or(p.SchemaRequired, new(false))
	return s
}

func (s schemaState) latest() int64 {
	if len(s.versions) == 0 {
		return metadata.NoSchema
	}
	return s.versions[len(s.versions)-1].Version
}

func (s schemaState) checkVersion(given metadata.Schema) error {
	if s.strategy == "" {
		return nil
	}
	return schema.CheckVersion(s.strategy, s.versions, given)
}

func (s schemaState) checkAutoUpdate(name naming.Topic) error {
	if s.autoUpdate {
		return nil
	}
	return errkind.IncompatibleSchema.Errorf("topic %s doesn't have this schema, and its namespace lets no client "+
		"add one; upload it with `weir schema upload`", name)
}

// SchemaStrategy returns the strategy that is in force for a topic.
func (c *Catalog) SchemaStrategy(name naming.Topic) metadata.SchemaStrategy {
	return cmp.Or(c.schemaStateOf(name).strategy, metadata.SchemaAlwaysCompatible)
}

// parsing runs work that parses schemas, once fewer than maxSchemaChecks other requests are doing so.
func (c *Catalog) parsing(ctx context.Context, work func() error) error {
	select {
	case c.schemaChecks <- struct{}{}:
		defer func() { <-c.schemaChecks }()
		return work()
	case <-ctx.Done():
		return ctx.Err()
	}
}

// A schemaJudge refuses a request, accepts it, or asks for its schema to be added.
type schemaJudge func(schemaState) (add bool, err error)

// settle asks the judge until it accepts or refuses. Clients take a refusal as final, so it stands only once the
// replica has caught up. A schema is added only if the versions are still those that the judge saw, which makes the
// check and the addition one step.
func (c *Catalog) settle(ctx context.Context, name naming.Topic, given metadata.Schema, judge schemaJudge) error {
	for synced := false; ; {
		s := c.schemaStateOf(name)
		add, err := judge(s)
		switch {
		case err == nil && !add, err != nil && synced:
			return err
		case !synced:
			err, synced = c.group.Sync(ctx), true
		default:
			err = c.addSchema(ctx, name, s, given)
		}
		if err != nil {
			return err
		}
	}
}

// addSchema adds a version after the latest of s. If someone else has added one meanwhile, it adds nothing and returns
// nil, and settle judges again.
func (c *Catalog) addSchema(ctx context.Context, name naming.Topic, s schemaState, given metadata.Schema) error {
	command := metadata.AddSchema{Topic: string(name), Schema: given}
	if c.state.Version() < 2 {
		return c.group.Propose(ctx, command)
	}
	command.After = new(s.latest())
	var pins []metadata.Pin
	if s.topic.Exists {
		pins = append(pins, s.topic) // A new topic of that name numbers its versions from 0 again.
	}
	err := c.group.Propose(ctx, metadata.Pinned{Pins: pins, Command: command})
	if metadata.Rejected(err, metadata.Conflict) && c.schemaStateOf(name).latest() != s.latest() {
		return nil
	}
	return err
}

func (c *Catalog) find(
	ctx context.Context, s schemaState, given metadata.Schema,
) (version int64, found bool, err error) {
	if version, found = schema.FindExactly(s.versions, given); found || len(s.versions) == 0 {
		return version, found, nil
	}
	// At version 1 the metadata tells no two schemas apart by their properties.
	if i := slices.IndexFunc(s.versions, given.Matches); i >= 0 && c.state.Version() < 2 {
		return s.versions[i].Version, true, nil
	}
	err = c.parsing(ctx, func() error {
		version, found = schema.Find(s.versions, given)
		return nil
	})
	return version, found, err
}

func (c *Catalog) register(
	ctx context.Context, name naming.Topic, given metadata.Schema, byClient bool,
) (version int64, err error) {
	err = c.settle(ctx, name, given, func(s schemaState) (add bool, err error) {
		var found bool
		if version, found, err = c.find(ctx, s, given); found || err != nil {
			return false, err
		}
		if err := s.checkAutoUpdate(name); err != nil && byClient {
			return false, err
		}
		return true, c.parsing(ctx, func() error { return s.checkVersion(given) })
	})
	return version, err
}

// RegisterSchema returns the version that a schema has for a topic. A new schema is added as the next version, if the
// topic's strategy allows it.
func (c *Catalog) RegisterSchema(ctx context.Context, name naming.Topic, given metadata.Schema) (int64, error) {
	return c.register(ctx, name, given, false)
}

// AdmitProducer is RegisterSchema for a producer. One that has no schema gets metadata.NoSchema.
func (c *Catalog) AdmitProducer(ctx context.Context, name naming.Topic, given *metadata.Schema) (int64, error) {
	if given != nil && !schema.Type(given.Type).Untyped() {
		return c.register(ctx, name, *given, true)
	}
	// The Go client declares bytes as a schema of type NONE, and can't decode its messages without that version. So
	// it may be a topic's first, but never follows another.
	declaresBytes := given != nil && schema.Type(given.Type) == schema.None
	bytes, version := *cmp.Or(given, new(metadata.Schema)), int64(metadata.NoSchema)
	err := c.settle(ctx, name, bytes, func(s schemaState) (add bool, err error) {
		stored, found := schema.FindExactly(s.versions, bytes)
		switch {
		case declaresBytes && found:
			version = stored
		case len(s.versions) == 0:
			return declaresBytes && s.autoUpdate, nil
		case s.required:
			err = errkind.IncompatibleSchema.Errorf(
				"topic %s has a schema and enforces its use, and this producer has none", name)
		}
		return false, err
	})
	return version, err
}

// AdmitConsumer checks a consumer's schema. If the topic has none and isn't in use, that becomes its first.
func (c *Catalog) AdmitConsumer(
	ctx context.Context, name naming.Topic, given *metadata.Schema, inUse func() bool,
) error {
	if given == nil || schema.Type(given.Type).Untyped() {
		return nil
	}
	var last schemaState
	err := c.settle(ctx, name, *given, func(s schemaState) (add bool, err error) {
		last = s
		switch {
		case len(s.versions) > 0 && s.strategy == "":
			return false, nil
		case len(s.versions) > 0:
			return false, c.parsing(ctx, func() error { return schema.CheckConsumer(s.strategy, s.versions, *given) })
		case !inUse():
			return true, cmp.Or(s.checkAutoUpdate(name), c.parsing(ctx, func() error {
				_, err := schema.Parse(*given)
				return err
			}))
		case s.strategy == "" || s.strategy == metadata.SchemaAlwaysCompatible:
			return false, nil
		}
		return false, errkind.IncompatibleSchema.Errorf("topic %s is in use without a schema, so the strategy %s has "+
			"nothing to check this consumer's against; consume bytes, or upload a schema", name, s.strategy)
	})
	if last.strategy == "" && last.autoUpdate && errkind.Of(err) != errkind.Unavailable {
		return nil // The first release refused no consumer for its schema, nor for lack of room for it.
	}
	return err
}

// TestSchema returns an error if a schema is malformed, or if the topic's strategy refuses it. It stores nothing.
func (c *Catalog) TestSchema(ctx context.Context, name naming.Topic, given metadata.Schema) error {
	s := c.schemaStateOf(name)
	if _, found, err := c.find(ctx, s, given); found || err != nil {
		return err
	}
	return c.parsing(ctx, func() error { return s.checkVersion(given) })
}

// SchemaVersion returns the version that a schema has for a topic, or metadata.NoSchema.
func (c *Catalog) SchemaVersion(ctx context.Context, name naming.Topic, given metadata.Schema) (int64, error) {
	version, found, err := c.find(ctx, c.schemaStateOf(name), given)
	if !found {
		version = metadata.NoSchema
	}
	return version, err
}

// LatestSchema asks Schema for the newest version.
const LatestSchema = -1

// Schema returns one version of a topic's schema.
func (c *Catalog) Schema(ctx context.Context, name naming.Topic, version int64) (metadata.Schema, error) {
	if version == LatestSchema {
		if err := c.group.Sync(ctx); err != nil {
			return metadata.Schema{}, err
		}
		if versions := c.state.Schemas(string(name)); len(versions) > 0 {
			return versions[len(versions)-1], nil
		}
		return metadata.Schema{}, errkind.NotFound.Errorf("topic %s has no schema", name)
	}
	found, err := LookUp(ctx, c, func() *metadata.Schema {
		versions := c.state.Schemas(string(name))
		if i := slices.IndexFunc(versions, func(v metadata.Schema) bool { return v.Version == version }); i >= 0 {
			return &versions[i]
		}
		return nil
	})
	if err == nil && found == nil {
		err = errkind.NotFound.Errorf("topic %s has no schema of version %d", name, version)
	}
	return *cmp.Or(found, &metadata.Schema{}), err
}

// DeleteSchemas deletes every version of a topic's schema, and returns the number of the last, or metadata.NoSchema.
func (c *Catalog) DeleteSchemas(ctx context.Context, name naming.Topic) (int64, error) {
	latest := c.schemaStateOf(name).latest()
	if _, err := c.Namespace(name.Namespace()); err != nil || latest == metadata.NoSchema {
		return latest, err
	}
	return latest, c.group.Propose(ctx, metadata.DeleteSchemas{Topic: string(name)})
}
