package metadata

import (
	"cmp"
	"maps"
	"slices"
)

// keptTombstones is how many of the latest tombstones are always kept. There are at most twice as many.
const keptTombstones = 10_000

// tombstone records that a partitioned topic was deleted. Its clients go on asking for its
// partitions, which would otherwise be created as plain topics that nobody reads. A name that only
// looks like a partition has no tombstone, and is a topic like any other.
type tombstone struct {
	Name string `json:"name"`
	// Order is the incarnation counter at the time of the deletion.
	Order uint64 `json:"order"`
}

// addTombstone records the deletion of a partitioned topic. At version 1 a snapshot must not hold tombstones, so
// they are kept outside the tables.
func (s *State) addTombstone(name string) {
	if s.cluster.Version >= 2 {
		addBounded(s.tombstones, &tombstone{name, s.cluster.Incarnation})
	} else {
		addBounded(s.localTombstones, &tombstone{name, s.cluster.Incarnation})
	}
}

func addBounded(tombstones map[string]*tombstone, t *tombstone) {
	tombstones[t.Name] = t
	if len(tombstones) <= 2*keptTombstones {
		return
	}
	oldestFirst := slices.SortedFunc(maps.Values(tombstones), func(a, b *tombstone) int {
		return cmp.Or(cmp.Compare(a.Order, b.Order), cmp.Compare(a.Name, b.Name))
	})
	for _, old := range oldestFirst[:len(oldestFirst)-keptTombstones] {
		delete(tombstones, old.Name)
	}
}

// checkParent refuses to create a partition of a deleted topic.
func (s *State) checkParent(topic string, tombstones map[string]*tombstone) error {
	parent, index := SplitPartition(topic)
	if index < 0 || tombstones[parent] == nil || s.partitioned[parent] != nil || s.topics[topic] != nil {
		return nil
	}
	return reject(NotFound, "%s is a partition of %s, which was deleted; "+
		"create that partitioned topic again, or use another name", topic, parent)
}

// deletionWatch collects the topics that are deleted while it is registered.
type deletionWatch struct{ topics []*Topic }

// WatchDeletions collects every topic that this replica sees deleted, as it was at that moment, until stop is
// called. If the deletion arrives in a snapshot, the topic is collected as this replica last saw it.
func (s *State) WatchDeletions() (stop func() []*Topic) {
	s.mu.Lock()
	defer s.mu.Unlock()
	w := new(deletionWatch)
	s.watches[w] = struct{}{}
	return func() []*Topic {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.watches, w)
		return w.topics
	}
}

func (s *State) reportDeletion(t *Topic) {
	for w := range s.watches {
		w.topics = append(w.topics, t)
	}
}

// noteDeletions records the deletions that a snapshot implies, as their commands would have done.
func (s *State) noteDeletions(next tables) {
	for name := range s.partitioned {
		if next.partitioned[name] == nil && next.tombstones[name] == nil {
			addBounded(s.localTombstones, &tombstone{name, next.cluster.Incarnation})
		}
	}
	for name, t := range s.topics {
		if now := next.topics[name]; now == nil || now.Incarnation != t.Incarnation {
			s.reportDeletion(t)
		}
	}
}
