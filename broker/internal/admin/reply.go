package admin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/broker/internal/topic"
)

// reply is an encoded answer.
type reply struct {
	status int
	header http.Header
	body   []byte
}

func newReply(status int, contentType string, body []byte) *reply {
	return &reply{status, http.Header{"Content-Type": {contentType}}, body}
}

func text(status int, body string) *reply {
	return newReply(status, "text/plain; charset=utf-8", []byte(body))
}

// encode turns a handler's result into a reply: nil into 204, and any other value into JSON.
func encode(value any, err error) *reply {
	status := http.StatusOK
	if err != nil {
		reason := err.Error()
		if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled) {
			reason = "gave up waiting, so a change may or may not have been made: " + reason
		}
		status, value = statusOf(err), statusError{Reason: reason}
	}
	switch value := value.(type) {
	case nil:
		return &reply{status: http.StatusNoContent}
	case *reply:
		return value
	}
	body, err := json.Marshal(value)
	if err != nil {
		return encode(nil, failure(http.StatusInternalServerError, "can't encode the answer: %v", err))
	}
	return newReply(status, "application/json", body)
}

func (a *reply) write(w http.ResponseWriter) {
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(transferTimeout)) // a dead socket fails the write too
	maps.Copy(w.Header(), a.header)
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Content-Length", strconv.Itoa(len(a.body)))
	w.WriteHeader(a.status)
	_, _ = w.Write(a.body) // nobody is left to tell
}

// statusError is a failure with its HTTP status, and also the body that reports one.
type statusError struct {
	status int
	Reason string `json:"reason"`
}

func (e *statusError) Error() string { return e.Reason }

func failure(status int, format string, args ...any) error {
	return &statusError{status, fmt.Sprintf(format, args...)}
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
	switch topic.KindOf(err) {
	case topic.Unavailable:
		return http.StatusServiceUnavailable
	case topic.NotOwner:
		return http.StatusMisdirectedRequest
	case topic.InvalidName, topic.InvalidRequest:
		return http.StatusBadRequest
	case topic.NotFound, topic.SubscriptionNotFound:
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

// collect maps a slice. The result is never nil, which JSON would show as null.
func collect[In, Out any](items []In, convert func(In) Out) []Out {
	result := make([]Out, len(items))
	for i, item := range items {
		result[i] = convert(item)
	}
	return result
}

func orEmpty[K comparable, V any](m map[K]V) map[K]V {
	if m == nil {
		return map[K]V{}
	}
	return m
}
