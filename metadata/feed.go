package metadata

import (
	"maps"
	"reflect"
	"slices"
)

// Interest says which changes of topics a [Feed] reports. Every feed reports the changes of namespaces.
type Interest uint8

// The interests of a feed. They may be combined.
const (
	// TopicSettings is a topic's creation, its deletion, and a change of its stream, of its own policies or of those
	// of its partitioned topic.
	TopicSettings Interest = 1 << iota
	// TopicStreams is the creation, a change or the deletion of a stream.
	TopicStreams
	// TopicLogs is any change of a topic's logs.
	TopicLogs
)

// A Feed tells one follower what has changed in a [State], so that it need not go through all topics. It holds at
// most one record for each topic and namespace that has changed since the last Take.
type Feed struct {
	state    *State
	interest Interest

	// The state's lock guards the rest. The maps hold the records as they were before their first change.
	reset      bool
	topics     map[string]*Topic
	namespaces map[string]*Namespace
}

// Changes are the differences between two moments of a [State].
type Changes struct {
	// Reset says that anything may have changed, and so the follower must start afresh from All. It is set in a
	// feed's first Changes, and after a snapshot has replaced the state. Topics and Namespaces are then empty.
	Reset bool
	// All has every topic in no order, if Reset is set.
	All []*Topic

	// Topics and Namespaces are in the order of their names.
	Topics     []Change[Topic]
	Namespaces []Change[Namespace]
	// NextLedger is the id that the next ledger will get, and Reserved has all the ids that rewrites are filling.
	NextLedger uint64
	Reserved   []uint64
}

// Change is a record before and after. Old is nil if it was created, and New if it was deleted. They may be of
// different incarnations, and they may be equal.
type Change[T Topic | Namespace] struct {
	Name     string
	Old, New *T
}

// Follow returns a feed, which the caller must close. [Group.Changed] says when there may be something to take.
func (s *State) Follow(interest Interest) *Feed {
	s.mu.Lock()
	defer s.mu.Unlock()
	f := &Feed{state: s, interest: interest, reset: true}
	s.feeds = append(s.feeds, f)
	return f
}

// Close ends the feed.
func (f *Feed) Close() {
	s := f.state
	s.mu.Lock()
	defer s.mu.Unlock()
	s.feeds = slices.DeleteFunc(s.feeds, func(other *Feed) bool { return other == f })
}

// Take returns what has changed since its last call. Two calls must not run at once.
func (f *Feed) Take() Changes {
	s := f.state
	s.mu.RLock() // This keeps commands out, and no other reader touches the feed.
	defer s.mu.RUnlock()
	c := Changes{
		Reset: f.reset, NextLedger: s.cluster.Ledger + 1, Reserved: s.reservedLedgers(),
		Topics: changesOf(f.topics, s.topics), Namespaces: changesOf(f.namespaces, s.namespaces),
	}
	if f.reset {
		c.All = s.topicsWhere(func(*Topic) bool { return true })
	}
	f.reset, f.topics, f.namespaces = false, nil, nil
	return c
}

func changesOf[T Topic | Namespace](old, current map[string]*T) (changes []Change[T]) {
	for _, name := range slices.Sorted(maps.Keys(old)) {
		changes = append(changes, Change[T]{name, old[name], current[name]})
	}
	return changes
}

// noteChange keeps the first old record of a name. It forgets a name that has come and gone.
func noteChange[T any](noted *map[string]*T, name string, old, next *T) {
	switch first, found := (*noted)[name]; {
	case found && first == nil && next == nil:
		delete(*noted, name)
	case found, old == nil && next == nil:
	case *noted == nil:
		*noted = map[string]*T{name: old}
	default:
		(*noted)[name] = old
	}
}

// reportTopic is called before a topic's record is replaced.
func (s *State) reportTopic(what Interest, name string, next *Topic) {
	for _, f := range s.feeds {
		if !f.reset && f.interest&what != 0 {
			noteChange(&f.topics, name, s.topics[name], next)
		}
	}
}

// reportNamespace is called before a namespace's record is replaced.
func (s *State) reportNamespace(name string, next *Namespace) {
	for _, f := range s.feeds {
		if !f.reset {
			noteChange(&f.namespaces, name, s.namespaces[name], next)
		}
	}
}

func (s *State) resetFeeds() {
	for _, f := range s.feeds {
		f.reset, f.topics, f.namespaces = true, nil, nil
	}
}

// Reassigned returns the bundles of a namespace whose owner or epoch is not what it was. A split changes neither.
func Reassigned(c Change[Namespace]) (bundles []Bundle) {
	if c.New == nil {
		return nil
	}
	for _, now := range c.New.Bundles {
		var was Bundle
		if c.Old != nil {
			was = c.Old.BundleAt(now.Lower)
		}
		if now.Owner != was.Owner || now.Epoch != was.Epoch {
			bundles = append(bundles, now)
		}
	}
	return bundles
}

// PoliciesChanged reports whether a namespace exists, and has other policies than before.
func PoliciesChanged(c Change[Namespace]) bool {
	return c.New != nil && (c.Old == nil || !reflect.DeepEqual(c.Old.Policies, c.New.Policies))
}
