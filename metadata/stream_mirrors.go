package metadata

import (
	"maps"
	"slices"
)

// mirrorIndex has the names of the streams that mirror each stream.
type mirrorIndex map[mirrored]map[string]bool

type mirrored struct{ namespace, stream string }

func (x mirrorIndex) replace(topic string, old, next *Stream) {
	if old == next {
		return
	}
	if old != nil && old.Mirror != nil {
		origin := mirrored{NamespaceOf(topic), old.Mirror.Name}
		if delete(x[origin], old.Name); len(x[origin]) == 0 {
			delete(x, origin)
		}
	}
	if next != nil && next.Mirror != nil && next.Mirror.External == nil {
		origin := mirrored{NamespaceOf(topic), next.Mirror.Name}
		if x[origin] == nil {
			x[origin] = map[string]bool{}
		}
		x[origin][next.Name] = true
	}
}

// IsMirror reports whether a log has the messages of a mirror. Its sequences must stay those of its origin. So where
// another log would skip sequences after a possible loss, a mirror skips none, and copies the lost messages again.
func (s *State) IsMirror(ref LogRef) bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.isMirror(ref)
}

func (s *State) isMirror(ref LogRef) bool {
	stream := s.topics[ref.Topic].stream()
	return ref.Kind == MessageLog && stream != nil && stream.Mirror != nil
}

// MirrorsOf returns the names of the streams of a namespace that mirror one, in order.
func (s *State) MirrorsOf(namespace, stream string) []string {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.Sorted(maps.Keys(s.index.mirrors[mirrored{namespace, stream}]))
}
