package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/weir/weir/cmd/internal/endpoint"
)

const (
	probeTimeout  = 5 * time.Second
	probeInterval = 100 * time.Millisecond
)

type healthCommand struct {
	Live bool          `help:"Ask only whether the process lives (/healthz), not whether it is ready (/readyz)."`
	Wait time.Duration `placeholder:"DURATION" help:"Keep asking for up to this long, such as 30s."`
	// In a node's own container, WEIR_HTTP_ADDR then serves both the node and its health check.
	HTTPAddr string `hidden:""`
	nodeFlags
	outputFlags
}

func (c *healthCommand) Run(ctx context.Context) error {
	own := c.URL == ""
	if own {
		c.nodeFlags = nodeFlags{URL: "http://" + dialable(cmp.Or(c.HTTPAddr, "127.0.0.1:8080"))}
	}
	node, err := c.endpoint(endpoint.HTTP)
	if err != nil {
		return err
	}
	ask := func(path string) error {
		err := probe(ctx, node, path)
		if own && errors.Is(err, endpoint.ErrNeedsTLS) {
			return probe(ctx, node.Unverified(), path) // A certificate seldom names loopback.
		}
		return err
	}
	path, state := "/readyz", "ready"
	if c.Live {
		path, state = "/healthz", "live"
	}
	deadline := time.Now().Add(c.Wait)
	for err = ask(path); err != nil && ctx.Err() == nil && time.Now().Before(deadline); {
		time.Sleep(probeInterval)
		err = ask(path)
	}
	if err == nil {
		return c.print(map[string]any{state: true}, func(t *table) { t.row(state) })
	}
	_ = c.print(map[string]any{state: false, "reason": err.Error()}, func(*table) {})
	return fmt.Errorf("not %s: %w", state, err)
}

func probe(ctx context.Context, node endpoint.Endpoint, path string) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	api, err := node.API(ctx)
	if err != nil {
		return err
	}
	defer api.Close()
	return api.Do(ctx, http.MethodGet, path, nil, nil)
}
