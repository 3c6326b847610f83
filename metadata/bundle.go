package metadata

import (
	"fmt"
	"hash/crc32"
	"maps"
	"math"
	"slices"
	"sort"
)

const (
	// MaxBundles is the most bundles that a namespace can have.
	MaxBundles     = 128
	defaultBundles = 4
)

// Bundle is the topics of a namespace whose hashes lie in one range. One node serves them all.
type Bundle struct {
	// Lower is the first hash. Upper is the first hash of the next bundle; the last bundle
	// includes its Upper.
	Lower uint32 `json:"lower"`
	Upper uint32 `json:"upper"`
	// Owner is a node's name, or empty until the bundle is first used.
	Owner string `json:"owner,omitempty"`
	// Epoch rises at each assignment, and at each restart of the owner.
	Epoch uint64 `json:"epoch,omitempty"`
}

// Hash returns the number that places a topic, given by its full name, in a bundle.
func Hash(topic string) uint32 { return crc32.ChecksumIEEE([]byte(topic)) }

// Contains reports whether a hash lies in the bundle.
func (b Bundle) Contains(hash uint32) bool {
	return hash >= b.Lower && (hash < b.Upper || b.Upper == math.MaxUint32)
}

// String returns the bundle's range as Pulsar writes it.
func (b Bundle) String() string { return fmt.Sprintf("0x%08x_0x%08x", b.Lower, b.Upper) }

// BundleOf returns the bundle of a topic, which need not exist, if its namespace does.
func (s *State) BundleOf(topic string) (Bundle, bool) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.bundleOf(topic)
}

func (s *State) bundleOf(topic string) (Bundle, bool) {
	namespace := s.namespaces[NamespaceOf(topic)]
	if namespace == nil {
		return Bundle{}, false
	}
	return namespace.BundleAt(Hash(topic)), true
}

// BundleAt returns the bundle in which a hash lies.
func (n *Namespace) BundleAt(hash uint32) Bundle { return n.Bundles[n.bundleIndex(hash)] }

// TopicHashes returns the hashes of all topics by namespace, in ascending order.
func (s *State) TopicHashes() map[string][]uint32 {
	s.mu.RLock()
	names := slices.AppendSeq(make([]string, 0, len(s.topics)), maps.Keys(s.topics))
	s.mu.RUnlock()
	s.listed.Add(uint64(len(names)))
	hashes := map[string][]uint32{}
	for _, name := range names {
		namespace := NamespaceOf(name)
		hashes[namespace] = append(hashes[namespace], Hash(name))
	}
	for _, list := range hashes {
		slices.Sort(list)
	}
	return hashes
}

func (n *Namespace) bundleIndex(hash uint32) int {
	return sort.Search(len(n.Bundles), func(i int) bool { return n.Bundles[i].Lower > hash }) - 1
}

func newNamespace(name string, count int) *Namespace {
	width := (1 << 32) / uint64(count)
	bundles := make([]Bundle, count)
	for i := range bundles {
		bundles[i] = Bundle{Lower: uint32(uint64(i) * width), Upper: uint32(uint64(i+1) * width)}
	}
	bundles[count-1].Upper = math.MaxUint32
	return &Namespace{Name: name, Bundles: bundles}
}

// assign gives one bundle an owner and a new epoch.
func (s *State) assign(namespace string, index int, owner string) {
	n := s.editNamespace(namespace)
	n.Bundles = slices.Clone(n.Bundles)
	s.cluster.Epoch++
	n.Bundles[index].Owner, n.Bundles[index].Epoch = owner, s.cluster.Epoch
	s.revisions.Bundles++
}

// reassignAll gives every bundle of one node to another, or to none, under new epochs.
func (s *State) reassignAll(from, to string) {
	for _, namespace := range sortedValues(s.namespaces) {
		for i, bundle := range namespace.Bundles {
			if bundle.Owner == from {
				s.assign(namespace.Name, i, to)
			}
		}
	}
}

// Assignment gives a bundle to a node, provided that the bundle's epoch is still that of Bundle and
// the node is active. If the bundle has been split meanwhile, all its parts go.
type Assignment struct {
	Namespace string `json:"namespace"`
	Bundle    Bundle `json:"bundle"`
	To        string `json:"to"`
}

// AssignBundles carries out each assignment that still applies, and skips the others.
// The proposer reads the outcome from the state.
type AssignBundles struct {
	Assignments []Assignment `json:"assignments"`
}

func (c AssignBundles) apply(s *State) error {
	for _, a := range c.Assignments {
		namespace, node := s.namespaces[a.Namespace], s.nodes[a.To]
		if namespace == nil || node == nil || node.State != Active {
			continue
		}
		for i, part := range namespace.Bundles {
			if part.Epoch == a.Bundle.Epoch && a.Bundle.Contains(part.Lower) {
				s.assign(a.Namespace, i, a.To)
			}
		}
	}
	return nil
}

// SplitBundle makes At the first hash of a bundle. Both halves keep the owner and the epoch.
type SplitBundle struct {
	Namespace string `json:"namespace"`
	At        uint32 `json:"at"`
}

func (c SplitBundle) apply(s *State) error {
	namespace := s.namespaces[c.Namespace]
	if namespace == nil {
		return reject(NotFound, "namespace %q does not exist", c.Namespace)
	}
	i := namespace.bundleIndex(c.At)
	lower, upper := namespace.Bundles[i], namespace.Bundles[i]
	switch {
	case c.At == lower.Lower:
		return nil
	case c.At == math.MaxUint32:
		return reject(Invalid, "a bundle can't be split at its end")
	case len(namespace.Bundles) >= MaxBundles:
		return reject(Conflict, "namespace %q has the most bundles allowed, %d", c.Namespace, MaxBundles)
	}
	lower.Upper, upper.Lower = c.At, c.At
	s.editNamespace(c.Namespace).Bundles = slices.Replace(slices.Clone(namespace.Bundles), i, i+1, lower, upper)
	return nil
}
