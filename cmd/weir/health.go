package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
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
	// This flag lets a health check in a node's container find the node through the same WEIR_HTTP_ADDR.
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
	ask := func(path string, answer any) error {
		err := probe(ctx, node, path, answer)
		if own && errors.Is(err, endpoint.ErrNeedsTLS) {
			return probe(ctx, node.Unverified(), path, answer) // A certificate seldom names loopback.
		}
		return err
	}
	path, state := "/readyz", "ready"
	if c.Live {
		path, state = "/healthz", "live"
	}
	deadline := time.Now().Add(c.Wait)
	err = ask(path, nil)
	for err != nil && ctx.Err() == nil && time.Now().Before(deadline) {
		time.Sleep(probeInterval)
		err = ask(path, nil)
	}
	if err == nil {
		result := map[string]any{state: true}
		// A node of the first release reports no versions, but it is still ready.
		var v versions
		if !c.Live && ask("/readyz?verbose=true", &v) == nil {
			result["version"], result["nodes"] = v.Version, v.Nodes
			if !c.JSON {
				defer notef("%s", printable(v.String())) // scripts compare standard output with "ready"
			}
		}
		return c.print(result, func(t *table) { t.row(state) })
	}
	_ = c.print(map[string]any{state: false, "reason": err.Error()}, func(*table) {})
	return fmt.Errorf("not %s: %w", state, err)
}

// versions are the cluster's version, and the highest that each node understands.
type versions struct {
	Version int `json:"version"`
	Nodes   []struct {
		Name       string `json:"name"`
		MaxVersion int    `json:"maxVersion"`
	} `json:"nodes"`
}

func (v versions) String() string {
	var understood []int
	var nodes []string
	for _, n := range v.Nodes {
		understood = append(understood, n.MaxVersion)
		nodes = append(nodes, fmt.Sprintf("%d on %s", n.MaxVersion, n.Name))
	}
	return describeVersion(v.Version, understood) + " The highest version is " + strings.Join(nodes, ", ") + "."
}

func probe(ctx context.Context, node endpoint.Endpoint, path string, answer any) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	return callAPI(ctx, node, http.MethodGet, path, nil, answer)
}
