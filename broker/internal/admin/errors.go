package admin

import (
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/weir/weir/broker/internal/errkind"
)

// statusError is a failure with its HTTP status, and also the body that reports one.
type statusError struct {
	status int
	Reason string `json:"reason"`
}

func (e *statusError) Error() string { return e.Reason }

func failure(status int, format string, args ...any) error {
	return &statusError{status, fmt.Sprintf(format, args...)}
}

func badRequest(format string, args ...any) error {
	return failure(http.StatusBadRequest, format, args...)
}

func notFound(what string, name any) error {
	return failure(http.StatusNotFound, "%s %s does not exist", what, name)
}

func exists(what string, name any) error {
	return failure(http.StatusConflict, "%s %s exists already", what, name)
}

func statusOf(err error) int {
	if e, ok := errors.AsType[*statusError](err); ok {
		return e.status
	}
	switch errkind.Of(err) {
	case errkind.Unavailable:
		return http.StatusServiceUnavailable
	case errkind.NotOwner:
		return http.StatusMisdirectedRequest
	case errkind.InvalidName, errkind.InvalidRequest:
		return http.StatusBadRequest
	case errkind.NotFound, errkind.SubscriptionNotFound:
		return http.StatusNotFound
	default:
		return http.StatusConflict
	}
}

const geoReplication = "geo-replication"

// missingFeatures maps the start of a path's segment to the part of Pulsar that it belongs to.
var missingFeatures = [][2]string{
	{"transactions", "transactions"},
	{"compaction", "compaction"},
	{"offload", "tiered storage"},
	{"replicat", geoReplication}, {"peers", geoReplication},
	{"functions", "functions"}, {"worker", "functions"}, {"packages", "functions"},
	{"sinks", "connectors"}, {"sources", "connectors"},
	{"schemaCompatibility", "schema compatibility checks"}, {"compatibility", "schema compatibility checks"},
}

// unsupported is not a 404, which clients take to mean that a policy is unset or a topic absent.
func unsupported(feature string) error {
	return failure(http.StatusMethodNotAllowed, "Weir does not support %s", feature)
}

func errNoRoute(req *http.Request) error {
	name := fmt.Sprintf("%s %.300s", req.Method, req.URL.EscapedPath())
	// The segments in between are names, which may be anything.
	if segments := strings.Split(req.URL.EscapedPath(), "/"); len(segments) > 3 && segments[1] == "admin" {
		for _, feature := range missingFeatures {
			if strings.HasPrefix(segments[3], feature[0]) || strings.HasPrefix(segments[len(segments)-1], feature[0]) {
				return fmt.Errorf("%s: %w", name, unsupported(feature[1]))
			}
		}
	}
	return failure(http.StatusNotFound, "Weir has no route %s", name)
}
