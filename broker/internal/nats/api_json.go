package nats

import (
	"bytes"
	"encoding/json"
	"errors"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/weir/weir/broker/internal/jetstream"
	"github.com/weir/weir/metadata"
)

// apiError is an error as JetStream has it. Clients go by ErrCode.
type apiError struct {
	Code        int    `json:"code"`
	ErrCode     int    `json:"err_code"`
	Description string `json:"description"`
}

func (e *apiError) Error() string { return e.Description }

var errNameMismatch = &apiError{400, 10056, "stream name in subject does not match request"}

// The codes of each error: like an HTTP status, and JetStream's own.
var (
	unavailableCodes = [2]int{503, 10008}
	rejectionCodes   = map[metadata.Reason][2]int{
		metadata.NotFound: {404, 10059},
		metadata.Conflict: {400, 10058},
		metadata.Overlap:  {400, 10065},
		metadata.Invalid:  {400, 10003},
	}
	ruleCodes = map[jetstream.Rule][2]int{
		jetstream.Unsupported:        {400, 10003},
		jetstream.BadRequest:         {400, 10003},
		jetstream.NoStream:           {404, 10059},
		jetstream.BadStreamConfig:    {500, 10052},
		jetstream.TooFewReplicas:     {500, 10074},
		jetstream.PurgeDenied:        {500, 10110},
		jetstream.NoMessage:          {404, 10037},
		jetstream.MessageTooLarge:    {400, 10054},
		jetstream.StreamFull:         {503, 10077},
		jetstream.WrongStream:        {400, 10060},
		jetstream.WrongLastSequence:  {400, 10071},
		jetstream.NoConsumer:         {404, 10014},
		jetstream.BadConsumerConfig:  {500, 10012},
		jetstream.ConsumerExists:     {400, 10148},
		jetstream.NoConsumerToUpdate: {400, 10149},
		jetstream.TooManyConsumers:   {400, 10026},
		jetstream.TwoFilterForms:     {400, 10136},
		jetstream.OverlappingFilters: {400, 10138},
		jetstream.EmptyFilter:        {400, 10139},
		jetstream.QueueNeedsAcks:     {400, 10098},
		jetstream.QueueHasConsumer:   {400, 10099},
		jetstream.QueueFilterTaken:   {400, 10100},
		jetstream.QueueNeedsAll:      {400, 10101},
	}
)

func asAPIError(err error) *apiError {
	codes := unavailableCodes
	if e, ok := errors.AsType[*apiError](err); ok {
		return e
	} else if r, ok := errors.AsType[*jetstream.Refusal](err); ok {
		codes = ruleCodes[r.Rule]
	} else if r, ok := errors.AsType[*metadata.Rejection](err); ok && r.Reason != metadata.Superseded {
		codes = rejectionCodes[r.Reason]
	}
	return &apiError{codes[0], codes[1], err.Error()}
}

type failure struct {
	Error *apiError `json:"error"`
}

func errorJSON(err error) []byte { return mustJSON(failure{asAPIError(err)}) }

// responseJSON returns the result, which must have fields, or the error, under the name of its schema.
func responseJSON(schema string, result any, err error) []byte {
	if err != nil {
		result = failure{asAPIError(err)}
	}
	return append([]byte(`{"type":"io.nats.jetstream.api.v1.`+schema+`_response",`), mustJSON(result)[1:]...)
}

// featureOf names the feature behind a setting, where the setting's own name doesn't.
var featureOf = map[string]string{"deliver_subject": "push consumers", "deliver_group": "push consumers"}

// decode reads a request, which may be empty, into a struct. A setting that the struct lacks is
// refused, unless it has its default value or is tolerated.
func decode(body []byte, into any, tolerated ...string) error {
	if len(bytes.TrimSpace(body)) == 0 {
		return nil
	}
	strict := json.NewDecoder(bytes.NewReader(body))
	strict.DisallowUnknownFields()
	if strict.Decode(into) == nil && json.Valid(body) {
		return nil
	}
	var given map[string]any
	if err := errors.Join(json.Unmarshal(body, into), json.Unmarshal(body, &given)); err != nil {
		return &apiError{400, 10025, "invalid JSON: " + err.Error()}
	}
	for field := range reflect.TypeOf(into).Elem().Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		delete(given, name)
	}
	for _, name := range slices.Sorted(maps.Keys(given)) {
		switch {
		case isDefault(given[name]) || slices.Contains(tolerated, name):
		case featureOf[name] != "":
			return jetstream.Refusef(jetstream.Unsupported, "%s (%s) are not supported", featureOf[name], name)
		default:
			return jetstream.Refusef(jetstream.Unsupported, "the setting %.100s is not supported", name)
		}
	}
	return nil
}

// isDefault reports whether a JSON value is one of the ways in which clients say "not set".
func isDefault(value any) bool {
	switch v := value.(type) {
	case map[string]any:
		return !slices.ContainsFunc(slices.Collect(maps.Values(v)), func(inner any) bool { return !isDefault(inner) })
	case []any:
		return len(v) == 0
	}
	return slices.Contains([]any{nil, false, 0.0, -1.0, "", "none", "default", "0001-01-01T00:00:00Z"}, value)
}

// page is the part of a list that one answer holds.
type page struct {
	Total  int `json:"total"`
	Offset int `json:"offset"`
	Limit  int `json:"limit"`
}

const namesPerPage, infosPerPage = 1024, 256

// cutPage never returns nil, since tools refuse a list that is null.
func cutPage[T any](all []T, offset, limit int) (page, []T) {
	offset = min(max(offset, 0), len(all))
	return page{len(all), offset, limit}, append([]T{}, all[offset:min(offset+limit, len(all))]...)
}

type success struct {
	Success bool `json:"success"`
}

// clusterInfo names the node that serves a stream.
type clusterInfo struct {
	Name   string `json:"name"`
	Leader string `json:"leader"`
}

// clusterInfo is nil for a node on its own.
func (d *Door) clusterInfo() *clusterInfo {
	if len(d.config.Group.State().Nodes()) < 2 {
		return nil
	}
	return &clusterInfo{clusterName, d.config.Self.Name}
}
