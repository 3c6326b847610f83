package admin

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/metadata"
)

type tenantJSON struct {
	AdminRoles []string `json:"adminRoles"`
	Clusters   []string `json:"allowedClusters"`
}

func listTenants(r *request) (any, error) {
	err := r.Group.Sync(r.ctx)
	return collect(r.state.Tenants(), func(t *metadata.Tenant) string { return t.Name }), err
}

func (r *request) findTenant() (*metadata.Tenant, error) {
	if tenant := r.state.Tenant(r.tenant); tenant != nil {
		return tenant, nil
	}
	return nil, notFound("tenant", r.tenant)
}

func getTenant(r *request) (any, error) {
	tenant, err := r.findTenant()
	if err != nil {
		return nil, err
	}
	return tenantJSON{append([]string{}, tenant.AdminRoles...), []string{clusterName}}, nil
}

// putTenant creates a tenant for PUT, and replaces one for POST.
func putTenant(r *request) (any, error) {
	var body tenantJSON
	pin := r.state.Pin(metadata.TenantPin, r.tenant)
	_, err := r.findTenant()
	switch {
	case r.http.Method == http.MethodPost:
		err = cmp.Or(err, decode(r.body, &body))
	case err == nil:
		err = exists("tenant", r.tenant)
	default:
		err = decodeOptional(r.body, &body)
	}
	if err := cmp.Or(err, checkClusters(body.Clusters)); err != nil {
		return nil, err
	}
	return r.syncPeers(r.proposePinned(pin, metadata.PutTenant{Tenant: metadata.Tenant{Name: r.tenant, AdminRoles: body.AdminRoles}}))
}

func deleteTenant(r *request) (any, error) {
	if _, err := r.findTenant(); err != nil {
		return nil, err
	}
	return nil, r.Group.Propose(r.ctx, metadata.DeleteTenant{Name: r.tenant})
}

func listNamespaces(r *request) (any, error) {
	names := collect(r.state.Namespaces(), func(n *metadata.Namespace) string { return n.Name })
	_, err := r.findTenant()
	return slices.DeleteFunc(names, func(name string) bool { return !strings.HasPrefix(name, r.tenant+"/") }), err
}

func (r *request) findNamespace() (*metadata.Namespace, error) {
	if namespace := r.state.Namespace(r.namespace); namespace != nil {
		return namespace, nil
	}
	return nil, notFound("namespace", r.namespace)
}

type grantsJSON struct {
	Namespace     map[string][]metadata.Action `json:"namespace_auth"`
	Topics        map[string]any               `json:"destination_auth,omitempty"`
	Subscriptions map[string]any               `json:"subscription_auth_roles,omitempty"`
}

func getNamespace(r *request) (any, error) {
	namespace, err := r.findNamespace()
	if err != nil {
		return nil, err
	}
	document := map[string]any{
		"bundles":              bundlesOf(namespace),
		"auth_policies":        grantsJSON{Namespace: orEmpty(namespace.Grants)},
		"replication_clusters": []string{clusterName},
	}
	describePolicies(namespace.Policies, document)
	return document, nil
}

func createNamespace(r *request) (any, error) {
	command, err := decodeNamespace(r.body)
	if err != nil {
		return nil, err
	}
	if r.state.Namespace(r.namespace) != nil {
		return nil, exists("namespace", r.namespace)
	}
	if err := r.Catalog.CheckPolicies("", command.Policies); err != nil {
		return nil, err
	}
	command.Name = r.namespace
	return r.syncPeers(r.Group.Propose(r.ctx, command))
}

// decodeNamespace reads Pulsar's document of all that a namespace has.
func decodeNamespace(data []byte) (command metadata.CreateNamespace, err error) {
	var document map[string]json.RawMessage
	if err := decodeOptional(data, &document); err != nil {
		return command, err
	}
	var bundles bundlesJSON
	var grants grantsJSON
	for _, key := range slices.Sorted(maps.Keys(document)) {
		switch value := document[key]; key {
		case "bundles":
			err = cmp.Or(decodeOptional(value, &bundles), bundles.check())
		case "auth_policies":
			if err = decodeOptional(value, &grants); len(grants.Topics)+len(grants.Subscriptions) > 0 {
				err = unsupported("grants on topics or subscriptions")
			}
		case "replication_clusters", "allowed_clusters":
			var clusters []string
			err = cmp.Or(decodeOptional(value, &clusters), checkClusters(clusters))
		default:
			err = decodeDocumentPolicy(key, value, &command.Policies)
		}
		if err != nil {
			return command, fmt.Errorf("%.100s: %w", key, err)
		}
	}
	command.Bundles, command.Grants = bundles.Count, grants.Namespace
	return command, nil
}

func deleteNamespace(r *request) (any, error) {
	if _, err := r.findNamespace(); err != nil {
		return nil, err
	}
	return r.syncPeers(r.Catalog.DeleteNamespace(r.ctx, r.namespace, r.flag("force")))
}

func listGrants(r *request) (any, error) {
	namespace, err := r.findNamespace()
	if err != nil {
		return nil, err
	}
	return orEmpty(namespace.Grants), nil
}

// setGrant replaces a role's actions for POST, and takes them away for DELETE.
func setGrant(r *request) (any, error) {
	command := metadata.SetGrant{Namespace: r.namespace, Role: r.http.PathValue("role")}
	if r.http.Method == http.MethodPost {
		if err := decode(r.body, &command.Actions); err != nil {
			return nil, err
		}
	}
	return r.syncPeers(r.Group.Propose(r.ctx, command))
}

func listNamespaceTopics(r *request) (any, error) {
	switch mode := cmp.Or(r.query.Get("mode"), "PERSISTENT"); mode {
	case "PERSISTENT", "NON_PERSISTENT", "ALL":
		return r.topicsWhere(func(name naming.Topic) bool { return mode == "ALL" || name.Persistent() == (mode == "PERSISTENT") })
	default:
		return nil, badRequest("mode is %.100q; it must be PERSISTENT, NON_PERSISTENT or ALL", mode)
	}
}
