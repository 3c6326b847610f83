package admin

import (
	"math"
	"slices"
	"strconv"

	"github.com/weir/weir/broker/internal/catalog"
	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/metadata"
)

// schemaTypes holds the REST name of each type at the number that the binary protocol gives it.
var schemaTypes = []string{
	"NONE", "STRING", "JSON", "PROTOBUF", "AVRO", "BOOLEAN", "INT8", "INT16", "INT32", "INT64", "FLOAT", "DOUBLE",
	"DATE", "TIME", "TIMESTAMP", "KEY_VALUE", "INSTANT", "LOCAL_DATE", "LOCAL_TIME", "LOCAL_DATE_TIME",
	"PROTOBUF_NATIVE",
}

type schemaJSON struct {
	Version    int64             `json:"version"`
	Type       string            `json:"type"`
	Data       string            `json:"data"`
	Properties map[string]string `json:"properties"`
}

type versionJSON struct {
	Version int64 `json:"version"`
}

func encodeSchema(s metadata.Schema) schemaJSON {
	name := strconv.Itoa(int(s.Type))
	if s.Type >= 0 && int(s.Type) < len(schemaTypes) {
		name = schemaTypes[s.Type]
	}
	return schemaJSON{s.Version, name, string(s.Data), orEmpty(s.Properties)}
}

func decodeSchema(data []byte) (metadata.Schema, error) {
	var body struct {
		Type       string            `json:"type"`
		Schema     string            `json:"schema"`
		Properties map[string]string `json:"properties"`
	}
	if err := decode(data, &body); err != nil {
		return metadata.Schema{}, err
	}
	number := slices.Index(schemaTypes, body.Type)
	switch {
	case body.Type == "BYTES":
		number = 0
	case body.Type == "KEY_VALUE":
		// REST and the binary protocol lay this type out differently, and Weir doesn't interpret schemas.
		return metadata.Schema{}, badRequest("a KEY_VALUE schema can be registered only by a producer")
	case number < 0:
		return metadata.Schema{}, badRequest("%.100q is not a type of schema, such as AVRO or JSON", body.Type)
	}
	return metadata.Schema{Type: int32(number), Data: []byte(body.Schema), Properties: body.Properties}, nil
}

func getSchema(r *request) (any, error) {
	version := int64(catalog.LatestSchema)
	if r.http.PathValue("version") != "" {
		var err error
		if version, err = r.pathNumber("version", 0, math.MaxInt64); err != nil {
			return nil, err
		}
	}
	schema, err := r.Catalog.Schema(r.ctx, r.topic, version)
	return encodeSchema(schema), err
}

func listSchemas(r *request) (any, error) {
	_, err := r.Catalog.Namespace(r.namespace)
	return map[string]any{"getSchemaResponses": collect(r.state.Schemas(string(r.topic)), encodeSchema)}, err
}

func addSchema(r *request) (any, error) {
	schema, err := decodeSchema(r.body)
	if err != nil {
		return nil, err
	}
	version, err := r.Catalog.RegisterSchema(r.ctx, r.topic, schema)
	return map[string]versionJSON{"version": {version}}, err
}

func findSchema(r *request) (any, error) {
	schema, err := decodeSchema(r.body)
	if err != nil {
		return nil, err
	}
	versions := r.state.Schemas(string(r.topic))
	if i := slices.IndexFunc(versions, schema.Matches); i >= 0 {
		return versionJSON{versions[i].Version}, nil
	}
	return nil, errkind.NotFound.Errorf("no version of the schema of topic %s matches", r.topic)
}

func deleteSchemas(r *request) (any, error) {
	last, err := r.Catalog.DeleteSchemas(r.ctx, r.topic)
	_, err = r.syncPeers(err)
	return versionJSON{last}, err
}
