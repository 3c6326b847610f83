package main

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"strings"
)

type namespaceGrantsCommand struct {
	Namespace namespaceArg `arg:"" optional:"" default:"public/default" help:"The namespace."`
	adminFlags
}

func (c *namespaceGrantsCommand) Run(ctx context.Context) error {
	path := c.Namespace.path() + "/permissions"
	return show(ctx, c.adminFlags, http.MethodGet, path, func(t *table, grants map[string][]string) {
		t.row("ROLE", "RIGHTS")
		for _, role := range slices.Sorted(maps.Keys(grants)) {
			t.row(role, strings.Join(grants[role], ","))
		}
	})
}

type grantOperands struct {
	namespaceOperand
	Role pathName `arg:"" help:"The role, as its token names it."`
}

func (g grantOperands) path() string { return g.Namespace.path() + "/permissions/" + g.Role.segment() }

type namespaceGrantCommand struct {
	grantOperands
	Rights []string `arg:"" help:"Any of produce, consume and admin."`
	adminFlags
}

func (c *namespaceGrantCommand) Run(ctx context.Context) error {
	return c.call(ctx, http.MethodPost, c.path(), strings.Split(strings.Join(c.Rights, ","), ","), nil)
}

type namespaceRevokeCommand struct {
	grantOperands
	adminFlags
}

func (c *namespaceRevokeCommand) Run(ctx context.Context) error {
	return c.call(ctx, http.MethodDelete, c.path(), nil, nil)
}
