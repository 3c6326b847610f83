package pulsar

import (
	"context"
	"encoding/binary"
	"maps"
	"slices"

	"github.com/weir/weir/broker/internal/auth"
	"github.com/weir/weir/broker/internal/catalog"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/pulsar/wire"
	"github.com/weir/weir/metadata"
)

const (
	// autoConsume is the kind of schema that stands for whichever the topic has.
	autoConsume = 21
	versionSize = 8
)

func encodeVersion(version int64) []byte { return binary.BigEndian.AppendUint64(nil, uint64(version)) }

// registerSchema returns the version of a schema, or an empty one if there is none to register.
func (c *conn) registerSchema(ctx context.Context, name naming.Topic, schema *wire.Schema) ([]byte, error) {
	if schema == nil || schema.GetKind() == autoConsume {
		return []byte{}, nil
	}
	version, err := c.server.config.Catalog.RegisterSchema(ctx, name, metadata.Schema{
		Type: schema.GetKind(), Name: schema.GetName(), Data: schema.Definition, Properties: toMap(schema.Properties),
	})
	if err != nil {
		return nil, err
	}
	return encodeVersion(version), nil
}

func (c *conn) addSchema(r *wire.AddSchema, size int) {
	c.background(size, requestTimeout, func(ctx context.Context) {
		answer := &wire.AddSchemaAnswer{Request: r.Request}
		name, err := c.topicName(ctx, r.GetTopic(), auth.Produce)
		if err == nil {
			answer.Version, err = c.registerSchema(ctx, name, r.Schema)
		}
		if err != nil {
			answer.Code, answer.Text = explain(err)
		}
		c.send(wire.TypeAddSchemaAnswer, answer)
	})
}

func (c *conn) getSchema(r *wire.GetSchema, size int) {
	c.background(size, requestTimeout, func(ctx context.Context) {
		answer := &wire.GetSchemaAnswer{Request: r.Request}
		if schema, err := c.findSchema(ctx, r); err != nil {
			answer.Code, answer.Text = explain(err)
		} else {
			answer.Version = encodeVersion(schema.Version)
			answer.Schema = &wire.Schema{Name: &schema.Name, Kind: &schema.Type, Definition: append([]byte{}, schema.Data...)}
			for _, name := range slices.Sorted(maps.Keys(schema.Properties)) {
				answer.Schema.Properties = append(answer.Schema.Properties, &wire.Pair{Name: &name, Value: new(schema.Properties[name])})
			}
		}
		c.send(wire.TypeGetSchemaAnswer, answer)
	})
}

func (c *conn) findSchema(ctx context.Context, r *wire.GetSchema) (metadata.Schema, error) {
	name, err := c.topicName(ctx, r.GetTopic(), auth.Lookup)
	if err != nil {
		return metadata.Schema{}, err
	}
	switch len(r.Version) {
	case 0:
		return c.server.config.Catalog.Schema(ctx, name, catalog.LatestSchema)
	case versionSize:
		return c.server.config.Catalog.Schema(ctx, name, int64(binary.BigEndian.Uint64(r.Version)))
	}
	return metadata.Schema{}, refuse(wire.Code_NoSuchTopic, "a schema version has %d bytes, not %d", versionSize, len(r.Version))
}
