package main

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
)

type tenantCommand struct {
	List   tenantListCommand   `cmd:"" help:"List the tenants."`
	Create tenantCreateCommand `cmd:"" help:"Create a tenant."`
	Delete tenantDeleteCommand `cmd:"" help:"Delete a tenant that has no namespaces."`
}

const tenantsPath = "/admin/v2/tenants"

type tenantListCommand struct{ adminFlags }

func (c *tenantListCommand) Run(ctx context.Context) error {
	return showNames(ctx, c.adminFlags, tenantsPath, "TENANT")
}

type tenantCreateCommand struct {
	Tenant    pathName `arg:"" help:"The tenant."`
	AdminRole []string `placeholder:"ROLE" help:"Let this role administer the tenant's namespaces."`
	adminFlags
}

func (c *tenantCreateCommand) Run(ctx context.Context) error {
	body := map[string]any{"adminRoles": c.AdminRole}
	return c.call(ctx, http.MethodPut, tenantsPath+"/"+c.Tenant.segment(), body, nil)
}

type tenantDeleteCommand struct {
	Tenant pathName `arg:"" help:"The tenant."`
	destructiveFlags
}

func (c *tenantDeleteCommand) Run(ctx context.Context) error {
	path := tenantsPath + "/" + c.Tenant.segment()
	return c.confirmAndCall(ctx, "Delete tenant "+string(c.Tenant), http.MethodDelete, path, nil)
}

type namespaceCommand struct {
	List     namespaceListCommand     `cmd:"" help:"List a tenant's namespaces."`
	Create   namespaceCreateCommand   `cmd:"" help:"Create a namespace."`
	Delete   namespaceDeleteCommand   `cmd:"" help:"Delete a namespace."`
	Policies namespacePoliciesCommand `cmd:"" help:"Show the policies that a namespace sets."`
	Set      namespaceSetCommand      `cmd:"" help:"Set a policy of a namespace."`
	Unset    namespaceUnsetCommand    `cmd:"" help:"Return a policy of a namespace to its default."`
	Grants   namespaceGrantsCommand   `cmd:"" help:"Show what each role may do in a namespace."`
	Grant    namespaceGrantCommand    `cmd:"" help:"Set what a role may do in a namespace, in place of what it could."`
	Revoke   namespaceRevokeCommand   `cmd:"" help:"Take a role's rights in a namespace away, on open connections too."`
	Bundles  namespaceBundlesCommand  `cmd:"" help:"Show a namespace's bundles with their owners and load."`
	Split    namespaceSplitCommand    `cmd:"" help:"Split a bundle where that evens its topics. No client notices."`
	Unload   namespaceUnloadCommand   `cmd:"" help:"Move a bundle, or all of a namespace's, to another node."`
}

type namespaceOperand struct {
	Namespace namespaceArg `arg:"" help:"The namespace, as tenant/namespace."`
}

type namespaceListCommand struct {
	Tenant pathName `arg:"" optional:"" default:"public" help:"The tenant."`
	adminFlags
}

func (c *namespaceListCommand) Run(ctx context.Context) error {
	return showNames(ctx, c.adminFlags, "/admin/v2/namespaces/"+c.Tenant.segment(), "NAMESPACE")
}

type namespaceCreateCommand struct {
	namespaceOperand
	Bundles int `default:"4" help:"Start with this many bundles."`
	adminFlags
}

func (c *namespaceCreateCommand) Run(ctx context.Context) error {
	body := map[string]any{"bundles": map[string]int{"numBundles": c.Bundles}}
	return c.call(ctx, http.MethodPut, c.Namespace.path(), body, nil)
}

type namespaceDeleteCommand struct {
	namespaceOperand
	WithTopics bool `env:"-" help:"Delete its topics and all their messages too."`
	destructiveFlags
}

func (c *namespaceDeleteCommand) Run(ctx context.Context) error {
	action := "Delete namespace " + c.Namespace.String()
	if c.WithTopics {
		action += " with all its topics and their messages"
	}
	path := fmt.Sprint(c.Namespace.path(), "?force=", c.WithTopics)
	return suggest(c.confirmAndCall(ctx, action, http.MethodDelete, path, nil), "--with-topics")
}

type namespaceBundlesCommand struct {
	Namespace namespaceArg `arg:"" optional:"" default:"public/default" help:"The namespace."`
	adminFlags
}

func (c *namespaceBundlesCommand) Run(ctx context.Context) error {
	type bundle struct {
		Range, Owner          string
		Topics, Sessions      int
		MessageRate, ByteRate float64
	}
	path := "/weir/v1/namespaces/" + c.Namespace.segments() + "/bundles"
	return show(ctx, c.adminFlags, http.MethodGet, path, func(t *table, bundles []bundle) {
		t.row("BUNDLE", "OWNER", "TOPICS", "CLIENTS", "MESSAGES", "BYTES")
		for _, b := range bundles {
			t.row(b.Range, b.Owner, b.Topics, b.Sessions, perSecond(b.MessageRate), byteSize(b.ByteRate).String()+"/s")
		}
	})
}

type namespaceSplitCommand struct {
	namespaceOperand
	Bundle pathName `arg:"" help:"The bundle, such as 0x00000000_0x40000000."`
	adminFlags
}

func (c *namespaceSplitCommand) Run(ctx context.Context) error {
	return c.call(ctx, http.MethodPut, c.Namespace.path()+"/"+c.Bundle.segment()+"/split", nil, nil)
}

type namespaceUnloadCommand struct {
	namespaceOperand
	Bundle pathName `arg:"" optional:"" help:"The bundle, such as 0x00000000_0x40000000. Default: all."`
	To     string   `placeholder:"NODE" env:"-" help:"The new owner. Default: the node with most room."`
	adminFlags
}

func (c *namespaceUnloadCommand) Run(ctx context.Context) error {
	path := c.Namespace.path()
	if c.Bundle != "" {
		path += "/" + c.Bundle.segment()
	}
	return c.call(ctx, http.MethodPut, path+"/unload?destinationBroker="+url.QueryEscape(c.To), nil, nil)
}
