package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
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

// suggest names the flag that overrides a deletion's refusal of something that is in use.
func suggest(err error, flag string) error {
	if refusal, ok := errors.AsType[*endpoint.StatusError](err); ok && refusal.Code == http.StatusConflict {
		return fmt.Errorf("%w (see %s)", err, flag)
	}
	return err
}
