package metadata

import (
	"cmp"
	"slices"
)

// These bound what clients can put into the state, which every node keeps in memory and writes
// as one snapshot of at most 2 GiB. The rest of that is left for ledger lists.
//
// The proposer checks them, so replicas agree whatever their settings, and a state that is over a
// bound still opens. Only a command that adds to what a bound counts is refused.
const (
	maxCatalogBytes         = 512 << 20
	maxNamespaceSchemaBytes = 128 << 20
	maxTenants              = 10_000
	maxNamespaces           = 10_000
	maxAdminRoles           = 1000
)

// growth is what commands would add to the state. No field is negative.
type growth struct {
	tenants, namespaces int
	// topics also counts the schema histories that have no topic.
	topics             int
	bytes, schemaBytes int64
}

func (g growth) plus(h growth) growth {
	return growth{
		g.tenants + h.tenants, g.namespaces + h.namespaces, g.topics + h.topics,
		g.bytes + h.bytes, g.schemaBytes + h.schemaBytes,
	}
}

// vet makes the checks that fall to a command's proposer, as if the state had also grown by
// pending. It returns what the command would add. A maxTopics of 0 is no bound.
func (s *State) vet(p Pinned, pending growth, maxTopics int) (growth, error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	err := s.checkPins(p.Pins)
	var schemaNamespace string
	switch c := p.Command.(type) {
	case PutTenant:
		err = cmp.Or(err, checkAdminRoles(c.Tenant.AdminRoles, s.tenants[c.Tenant.Name]))
	case CreateTopic:
		err = cmp.Or(err, s.checkParent(c.Name, s.tombstones), s.checkParent(c.Name, s.localTombstones))
	case CreateStream:
		err = cmp.Or(err, s.checkParent(c.Topic, s.tombstones), s.checkParent(c.Topic, s.localTombstones))
	case DeleteTopic:
		err = cmp.Or(err, c.checkNoPartition(s))
	case AddSchema:
		schemaNamespace = NamespaceOf(c.Topic)
	}
	if err != nil {
		return growth{}, err
	}
	g := s.growthBy(p.Command)
	all, withoutTopic := g.plus(pending), len(s.usage.schemasWithoutTopic)
	switch {
	case g.topics > 0 && maxTopics > 0 && len(s.topics)+withoutTopic+all.topics > maxTopics:
		err = reject(Invalid, "the cluster would pass its limit of %d topics and partitions, "+
			"in which a schema without a topic counts as one (there are %d); delete some or raise --max-topics",
			maxTopics, withoutTopic)
	case g.tenants > 0 && len(s.tenants)+all.tenants > maxTenants:
		err = reject(Invalid, "the cluster would pass its limit of %d tenants; delete some", maxTenants)
	case g.namespaces > 0 && len(s.namespaces)+all.namespaces > maxNamespaces:
		err = reject(Invalid, "the cluster would pass its limit of %d namespaces; delete some", maxNamespaces)
	case g.schemaBytes > 0 && s.usage.schemaBytes[schemaNamespace]+all.schemaBytes > maxNamespaceSchemaBytes:
		err = reject(Invalid, "the schemas of namespace %s would pass their limit of %d MiB; delete some",
			schemaNamespace, maxNamespaceSchemaBytes>>20)
	case g.bytes > 0 && s.usage.bytes+all.bytes > maxCatalogBytes:
		err = reject(Invalid, "the cluster's metadata would pass its limit of %d MiB; "+
			"delete some schemas, topics, streams, grants or namespaces", maxCatalogBytes>>20)
	}
	return g, err
}

// checkAdminRoles lets a tenant keep the roles that it had before they were bounded.
func checkAdminRoles(roles []string, old *Tenant) error {
	had := cmp.Or(old, new(Tenant)).AdminRoles
	if len(roles) > max(maxAdminRoles, len(had)) {
		return reject(Invalid, "a tenant can have up to %d admin roles, not %d", maxAdminRoles, len(roles))
	}
	for _, role := range roles {
		if len(role) > maxRoleLength && !slices.Contains(had, role) {
			return reject(Invalid, "the name of a role has up to %d bytes, not %d", maxRoleLength, len(role))
		}
	}
	return nil
}

// growthBy returns what a command would add if it succeeded now. The broker's own commands, and
// all deletions, add nothing.
func (s *State) growthBy(c Command) (g growth) {
	switch c := c.(type) {
	case PutTenant:
		old := s.tenants[c.Tenant.Name]
		g.bytes = c.Tenant.size() - old.size()
		if old == nil {
			g.tenants = 1
		}
	case CreateNamespace:
		if s.namespaces[c.Name] == nil {
			g.namespaces, g.bytes = 1, (&Namespace{Name: c.Name, Grants: c.Grants}).size()
		}
	case SetGrant:
		if namespace := s.namespaces[c.Namespace]; namespace != nil && len(c.Actions) > 0 {
			old, granted := namespace.Grants[c.Role]
			g.bytes = listSize(c.Actions...) - listSize(old...)
			if !granted {
				g.bytes += listSize(c.Role)
			}
		}
	case UpdatePolicies:
		if p := s.partitioned[c.Target]; p != nil {
			g.bytes = c.Set.size() - p.Policies.size()
		} else if t := s.topics[c.Target]; t != nil {
			g.bytes = c.Set.size() - t.Policies.size()
		}
	case CreateTopic:
		g = s.growthByTopics(c.Properties, c.Name)
	case SetPartitions:
		var names []string
		for i := range min(c.Partitions, MaxPartitions) {
			names = append(names, PartitionName(c.Name, i))
		}
		g = s.growthByTopics(nil, names...)
		if s.partitioned[c.Name] == nil {
			g.bytes += (&PartitionedTopic{Name: c.Name, Properties: c.Properties}).size()
		}
	case CreateStream:
		g = s.growthByTopics(nil, c.Topic)
		if t := s.topics[c.Topic]; t == nil || t.Stream == nil {
			g.bytes += (&Stream{StreamConfig: c.Config}).size()
		}
	case UpdateStream:
		if t := s.topics[c.Topic]; t != nil {
			g.bytes = (&Stream{StreamConfig: c.Config}).size() - t.Stream.size()
		}
	case AddSchema:
		g = s.growthBySchema(c)
	}
	g.bytes = max(g.bytes, 0)
	return g
}

// growthByTopics takes one topic, or partitions of one.
func (s *State) growthByTopics(properties map[string]string, names ...string) (g growth) {
	for _, name := range names {
		if s.topics[name] == nil {
			g.topics++
			g.bytes += (&Topic{Name: name, Properties: properties}).size()
		}
	}
	if g.topics > 0 {
		parent, _ := SplitPartition(names[0])
		if _, counted := s.usage.schemasWithoutTopic[parent]; counted {
			g.topics-- // it takes the place of its schemas
		}
	}
	return g
}

func (s *State) growthBySchema(c AddSchema) (g growth) {
	topic, _ := SplitPartition(c.Topic)
	g.bytes = c.Schema.size()
	if history := s.schemas[topic]; history == nil {
		g.bytes += (&schemaHistory{Topic: topic}).size()
		if !s.usesSchemas(topic) {
			g.topics = 1
		}
	} else if slices.ContainsFunc(history.Versions, c.Schema.Matches) {
		return growth{}
	}
	g.schemaBytes = g.bytes
	return g
}
