package metadata

import (
	"maps"
	"slices"
)

// Action is something that a role may be allowed to do in a namespace.
type Action string

// The actions that can be granted.
const (
	Produce    Action = "produce"
	Consume    Action = "consume"
	Administer Action = "admin"
)

const (
	maxGrants     = 1000
	maxRoleLength = 1024
)

func validateGrants(grants map[string][]Action) error {
	if len(grants) > maxGrants {
		return reject(Invalid, "a namespace can have grants for up to %d roles", maxGrants)
	}
	for _, role := range slices.Sorted(maps.Keys(grants)) {
		if role == "" || len(role) > maxRoleLength {
			return reject(Invalid, "the name of a role has 1 to %d bytes", maxRoleLength)
		}
		for i, action := range grants[role] {
			known := action == Produce || action == Consume || action == Administer
			if !known || slices.Contains(grants[role][:i], action) {
				return reject(Invalid,
					"can't grant %.100q: the actions are produce, consume and admin, each at most once", action)
			}
		}
	}
	return nil
}

// withGrant returns a copy of some grants in which a role has the given actions, or is absent if there are none.
func withGrant(old map[string][]Action, role string, actions []Action) map[string][]Action {
	grants := map[string][]Action{}
	maps.Copy(grants, old)
	grants[role] = actions
	if len(actions) == 0 {
		delete(grants, role)
	}
	return grants
}

// SetGrant replaces what a role may do in a namespace. With no actions it removes the role.
type SetGrant struct {
	Namespace string   `json:"namespace"`
	Role      string   `json:"role"`
	Actions   []Action `json:"actions,omitempty"`
}

func (c SetGrant) apply(s *State) error {
	namespace := s.namespaces[c.Namespace]
	if namespace == nil {
		return reject(NotFound, "namespace %q does not exist", c.Namespace)
	}
	grants := withGrant(namespace.Grants, c.Role, c.Actions)
	if err := validateGrants(grants); err != nil {
		return err
	}
	changed := *namespace
	changed.Grants = grants
	s.setNamespace(c.Namespace, &changed)
	s.revisions.Settings++
	return nil
}
