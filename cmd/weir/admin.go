package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/weir/weir/cmd/internal/endpoint"
)

// adminFlags belongs to every command that uses the admin API.
type adminFlags struct {
	nodeFlags
	outputFlags
}

func (f adminFlags) call(ctx context.Context, method, path string, in, out any) error {
	api, err := f.api(ctx)
	if err != nil {
		return err
	}
	defer api.Close()
	return api.Do(ctx, method, path, in, out)
}

// show prints what a route answers: untouched as JSON, or else as the table that fill makes of it.
func show[T any](ctx context.Context, f adminFlags, method, path string, fill func(*table, T)) error {
	var raw json.RawMessage
	if err := f.call(ctx, method, path, nil, &raw); err != nil {
		return err
	}
	var value T
	if err := json.Unmarshal(raw, &value); err != nil {
		return fmt.Errorf("%s didn't answer as a Weir node does: %w", path, err)
	}
	return f.print(raw, func(t *table) { fill(t, value) })
}

func showNames(ctx context.Context, f adminFlags, path, heading string) error {
	return show(ctx, f, http.MethodGet, path, func(t *table, names []string) {
		t.row(heading)
		for _, name := range names {
			t.row(name)
		}
	})
}

// destructiveFlags belongs to every admin command that asks first.
type destructiveFlags struct {
	adminFlags
	forceFlag
}

func (f destructiveFlags) confirmAndCall(ctx context.Context, action, method, path string, in any) error {
	if err := f.confirm(ctx, action); err != nil {
		return err
	}
	return f.call(ctx, method, path, in, nil)
}

// timeoutFlag belongs to the commands that wait for data to be read or moved.
type timeoutFlag struct {
	Timeout time.Duration `default:"1h" help:"Stop waiting after this long."`
}

// patiently has the node give up first, so that the error says what it was waiting for.
func (f timeoutFlag) patiently(ctx context.Context, path string, call func(ctx context.Context, path string) error) error {
	ctx, cancel := context.WithTimeout(ctx, f.Timeout+10*time.Second)
	defer cancel()
	return call(ctx, fmt.Sprintf("%s?timeout=%.0f", path, max(f.Timeout.Seconds(), 1)))
}

// segment escapes a name for a path, so that not even ".." means anything there.
func segment(name string) string {
	if strings.Trim(name, ".") == "" {
		return strings.Repeat("%2E", len(name))
	}
	return url.PathEscape(name)
}

// pathName is a name that is one segment of a path. An empty one would name the parent.
type pathName string

func (n *pathName) UnmarshalText(text []byte) error {
	if *n = pathName(text); len(text) == 0 {
		return errors.New("the name is empty")
	}
	return nil
}

func (n pathName) segment() string { return segment(string(n)) }

// namespaceArg is tenant/namespace.
type namespaceArg struct{ tenant, name string }

func (n *namespaceArg) UnmarshalText(text []byte) error {
	if n.tenant, n.name, _ = strings.Cut(string(text), "/"); n.tenant == "" || n.name == "" {
		return fmt.Errorf("%q is not tenant/namespace, as in public/default", text)
	}
	return nil
}

func (n namespaceArg) String() string   { return n.tenant + "/" + n.name }
func (n namespaceArg) segments() string { return segment(n.tenant) + "/" + segment(n.name) }
func (n namespaceArg) path() string     { return "/admin/v2/namespaces/" + n.segments() }

// topicArg is a topic in any of the forms that clients take.
type topicArg struct {
	domain    string
	namespace namespaceArg
	name      string
}

func (t *topicArg) UnmarshalText(text []byte) error {
	domain, rest, full := strings.Cut(string(text), "://")
	if !full {
		domain, rest = "persistent", domain
	}
	parts := strings.Split(rest, "/")
	if len(parts) == 1 && !full {
		parts = []string{"public", "default", rest}
	}
	if len(parts) != 3 || parts[0] == "" || parts[1] == "" || parts[2] == "" || domain != "persistent" && domain != "non-persistent" {
		return fmt.Errorf("%q is not topic, tenant/namespace/topic, or the latter behind persistent:// or non-persistent://", text)
	}
	*t = topicArg{domain, namespaceArg{parts[0], parts[1]}, parts[2]}
	return nil
}

func (t topicArg) String() string { return t.domain + "://" + t.namespace.String() + "/" + t.name }

func (t topicArg) segments() string {
	return t.domain + "/" + t.namespace.segments() + "/" + segment(t.name)
}

func (t topicArg) path() string     { return "/admin/v2/" + t.segments() }
func (t topicArg) weirPath() string { return "/weir/v1/topics/" + t.segments() }

// partitions returns 0 for a topic that isn't partitioned.
func (f adminFlags) partitions(ctx context.Context, topic topicArg) (int, error) {
	var answer struct{ Partitions int }
	err := f.call(ctx, http.MethodGet, topic.path()+"/partitions", nil, &answer)
	return answer.Partitions, err
}

func perSecond(rate float64) string { return fmt.Sprintf("%.0f/s", rate) }

// suggest names the flag that overrides a deletion's refusal of something that is in use.
func suggest(err error, flag string) error {
	if refusal, ok := errors.AsType[*endpoint.StatusError](err); ok && refusal.Code == http.StatusConflict {
		return fmt.Errorf("%w (see %s)", err, flag)
	}
	return err
}
