package metadata

import "fmt"

// latestVersion is the highest cluster version that this build understands.
const latestVersion = 2

// Version returns the cluster version: the newest commands and formats that nodes may use.
func (s *State) Version() int {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.cluster.Version
}

// RequireVersion returns a *[Rejection] that says how to upgrade if the cluster is below a version.
// The feature is named as the subject of a sentence, such as "releasing a hold".
func (s *State) RequireVersion(version int, feature string) error {
	return requireVersion(s.Version(), version, feature)
}

func requireVersion(cluster, needed int, feature string) error {
	if cluster >= needed {
		return nil
	}
	return reject(Conflict, "%s needs cluster version %d, and the cluster is at version %d; "+
		"once every node runs this release, run `weir cluster upgrade`", feature, needed, cluster)
}

// gated is implemented by each command that is newer than version 1, or has a field that is.
type gated interface {
	// since returns the cluster version that the command needs, given the fields that are set, and
	// the feature that needs it.
	since() (version int, feature string)
}

// checkGate keeps a command out of the log of a cluster in which some node may not understand it.
// The first release ignores the fields that it doesn't know, so its replica would silently diverge.
func checkGate(c Command, cluster int) error {
	if c, ok := c.(gated); ok {
		needed, feature := c.since()
		return requireVersion(cluster, needed, feature)
	}
	return nil
}

// checkVersion fails if a node that understands versions up to understood can't be part of the cluster.
func checkVersion(cluster, understood int) error {
	if cluster > understood {
		return fmt.Errorf("the cluster is at version %d and this node understands versions up to %d; upgrade it",
			cluster, understood)
	}
	return nil
}

// RaiseVersion raises the cluster version, provided that every registered node understands it.
// [Group.Propose] refuses it, since a running cluster needs the further checks of [Group.Upgrade].
//
// The first release replays this command too, so its fields and its rule must never change.
type RaiseVersion struct {
	Version int `json:"version"`
}

func (c RaiseVersion) apply(s *State) error {
	for _, node := range sortedValues(s.nodes) {
		if node.MaxVersion < c.Version {
			return reject(Conflict, "node %q understands versions up to %d, not %d",
				node.Name, node.MaxVersion, c.Version)
		}
	}
	s.cluster.Version = max(s.cluster.Version, c.Version)
	return nil
}
