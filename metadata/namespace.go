package metadata

import (
	"cmp"
	"maps"
	"strings"
)

const (
	// DefaultNamespace exists from the start, and holds the topics that are named without one.
	DefaultNamespace = "public/default"
	defaultTenant    = "public"
)

// Tenant groups namespaces.
type Tenant struct {
	Name string `json:"name"`
	// AdminRoles may administer every namespace of the tenant.
	AdminRoles []string `json:"adminRoles,omitempty"`
}

// Namespace holds topics, their policies and the bundles that divide them among nodes.
type Namespace struct {
	// Name is tenant/namespace.
	Name     string   `json:"name"`
	Policies Policies `json:"policies,omitzero"`
	// Grants says what each role may do.
	Grants map[string][]Action `json:"grants,omitempty"`
	// Bundles cover all hashes, in order.
	Bundles []Bundle `json:"bundles"`
}

// Tenant returns the tenant of that name, or nil.
func (s *State) Tenant(name string) *Tenant { return find(s, &s.tenants, name) }

// Tenants returns the tenants in the order of their names.
func (s *State) Tenants() []*Tenant { return list(s, &s.tenants) }

// Namespace returns the namespace of that name, or nil.
func (s *State) Namespace(name string) *Namespace { return find(s, &s.namespaces, name) }

// Namespaces returns the namespaces in the order of their names.
func (s *State) Namespaces() []*Namespace { return list(s, &s.namespaces) }

// NamespaceOf returns the tenant/namespace of a full topic name, such as
// persistent://public/default/orders, or "" if it isn't one.
func NamespaceOf(topic string) string {
	_, path, _ := strings.Cut(topic, "://")
	tenant, rest, _ := strings.Cut(path, "/")
	namespace, _, ok := strings.Cut(rest, "/")
	if !ok {
		return ""
	}
	return path[:len(tenant)+1+len(namespace)]
}

// PutTenant creates or replaces a tenant.
type PutTenant struct {
	Tenant Tenant `json:"tenant"`
}

func (c PutTenant) apply(s *State) error {
	s.tenants[c.Tenant.Name] = &c.Tenant
	s.revisions.Settings++
	return nil
}

// DeleteTenant deletes a tenant that has no namespaces.
type DeleteTenant struct {
	Name string `json:"name"`
}

func (c DeleteTenant) apply(s *State) error {
	for name := range s.namespaces {
		if strings.HasPrefix(name, c.Name+"/") {
			return reject(Conflict, "tenant %q still has namespaces", c.Name)
		}
	}
	delete(s.tenants, c.Name)
	s.revisions.Settings++
	return nil
}

// CreateNamespace creates a namespace unless it exists.
type CreateNamespace struct {
	Name string `json:"name"`
	// Bundles is the number of bundles to start with; 0 means 4.
	Bundles  int                 `json:"bundles,omitempty"`
	Policies Policies            `json:"policies,omitzero"`
	Grants   map[string][]Action `json:"grants,omitempty"`
}

func (c CreateNamespace) apply(s *State) error {
	tenant, _, _ := strings.Cut(c.Name, "/")
	switch {
	case s.namespaces[c.Name] != nil:
		return nil
	case s.tenants[tenant] == nil:
		return reject(NotFound, "tenant %q does not exist", tenant)
	case c.Bundles < 0 || c.Bundles > MaxBundles:
		return reject(Invalid, "a namespace has 1 to %d bundles, not %d", MaxBundles, c.Bundles)
	case c.Bundles == 0:
		c.Bundles = defaultBundles
	}
	if err := cmp.Or(c.Policies.validate(), validateGrants(c.Grants)); err != nil {
		return err
	}
	namespace := newNamespace(c.Name, c.Bundles)
	namespace.Policies, namespace.Grants = c.Policies, c.Grants
	s.namespaces[c.Name] = namespace
	return nil
}

// DeleteNamespace deletes a namespace.
type DeleteNamespace struct {
	Name string `json:"name"`
	// WithTopics deletes its topics too. Otherwise it must have none.
	WithTopics bool `json:"withTopics,omitempty"`
}

func (c DeleteNamespace) apply(s *State) error {
	if c.WithTopics {
		dropNamespace(s.topics, c.Name)
		dropNamespace(s.partitioned, c.Name)
		s.revisions.Catalog++
	}
	if holdsNamespace(s.topics, c.Name) || holdsNamespace(s.partitioned, c.Name) {
		return reject(Conflict, "namespace %q still has topics", c.Name)
	}
	delete(s.namespaces, c.Name)
	dropNamespace(s.schemas, c.Name)
	s.revisions.Bundles++
	s.revisions.Settings++
	return nil
}

func dropNamespace[T any](byTopic map[string]*T, namespace string) {
	maps.DeleteFunc(byTopic, func(topic string, _ *T) bool { return NamespaceOf(topic) == namespace })
}

func holdsNamespace[T any](byTopic map[string]*T, namespace string) bool {
	for topic := range byTopic {
		if NamespaceOf(topic) == namespace {
			return true
		}
	}
	return false
}

func (s *State) requireNamespaceOf(topic string) error {
	if namespace := NamespaceOf(topic); s.namespaces[namespace] == nil {
		return reject(NotFound, "namespace %q does not exist", namespace)
	}
	return nil
}
