package catalog

import (
	"cmp"
	"context"
	"slices"

	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/metadata"
)

// RegisterSchema returns the version that a schema has for a topic, and gives it one if it is new.
func (c *Catalog) RegisterSchema(ctx context.Context, name naming.Topic, schema metadata.Schema) (int64, error) {
	for {
		versions := c.state.Schemas(string(name))
		if i := slices.IndexFunc(versions, schema.Matches); i >= 0 {
			return versions[i].Version, nil
		}
		if err := c.group.Propose(ctx, metadata.AddSchema{Topic: string(name), Schema: schema}); err != nil {
			return 0, err
		}
	}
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
	schema, err := LookUp(ctx, c, func() *metadata.Schema {
		versions := c.state.Schemas(string(name))
		if i := slices.IndexFunc(versions, func(v metadata.Schema) bool { return v.Version == version }); i >= 0 {
			return &versions[i]
		}
		return nil
	})
	if err == nil && schema == nil {
		err = errkind.NotFound.Errorf("topic %s has no schema of version %d", name, version)
	}
	return *cmp.Or(schema, &metadata.Schema{}), err
}

// DeleteSchemas deletes every version of a topic's schema, and returns the number of the last.
func (c *Catalog) DeleteSchemas(ctx context.Context, name naming.Topic) (int64, error) {
	latest, err := c.Schema(ctx, name, LatestSchema)
	if err != nil {
		return 0, err
	}
	return latest.Version, c.group.Propose(ctx, metadata.DeleteSchemas{Topic: string(name)})
}
