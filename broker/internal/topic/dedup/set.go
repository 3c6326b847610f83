package dedup

import (
	"cmp"
	"slices"
	"sort"
)

// run is the ids from first to last, both included.
type run struct{ first, last int64 }

// idSet is a set of ids that are not negative.
type idSet struct {
	// floor is the lowest id that doesn't count as a member merely for being low.
	floor int64
	// runs ascend, and no two touch.
	runs []run
	// unordered says that an id came very far behind higher ones, as hashes do. Low ids may then
	// still be to come, so the floor must not rise.
	unordered bool
}

// find returns the index of the first run that ends at or after id.
func (s *idSet) find(id int64) int {
	n := len(s.runs)
	if n == 0 || s.runs[n-1].last < id {
		return n
	}
	return sort.Search(n, func(i int) bool { return s.runs[i].last >= id })
}

func (s *idSet) has(id int64) bool {
	i := s.find(id)
	return id < s.floor || i < len(s.runs) && s.runs[i].first <= id
}

// add puts an id in the set. It returns how many runs are above the id.
func (s *idSet) add(id int64) (depth int) {
	i := s.find(id)
	depth = len(s.runs) - i
	if id < s.floor || depth > 0 && s.runs[i].first <= id {
		return 0
	}
	joinsLower, joinsHigher := i > 0 && s.runs[i-1].last == id-1, depth > 0 && s.runs[i].first-1 == id
	switch {
	case joinsLower && joinsHigher:
		s.runs[i-1].last = s.runs[i].last
		s.runs = slices.Delete(s.runs, i, i+1)
		if cap(s.runs) > 4*len(s.runs)+16 {
			s.runs = slices.Clone(s.runs)
		}
	case joinsLower:
		s.runs[i-1].last = id
	case joinsHigher:
		s.runs[i].first = id
	default:
		s.runs = slices.Insert(s.runs, i, run{id, id})
	}
	return depth
}

// mark identifies a message, a batch or a chunk by its id and its content.
type mark struct {
	id       int64
	checksum uint32
	// published is the low bits of the frame's publish time where that matters, and otherwise 0.
	published uint32
}

// marks ascend by id.
type marks []mark

// of returns the marks that have an id, and where they start.
func (m marks) of(id int64) (same marks, start int) {
	if len(m) == 0 || m[len(m)-1].id < id {
		return nil, len(m)
	}
	start, _ = slices.BinarySearchFunc(m, id, func(m mark, id int64) int { return cmp.Compare(m.id, id) })
	end := start + sort.Search(len(m)-start, func(i int) bool { return m[start+i].id > id })
	return m[start:end], start
}

func (m marks) has(wanted mark) bool {
	same, _ := m.of(wanted.id)
	return slices.Contains(same, wanted)
}

func (m *marks) add(added mark) {
	if same, start := m.of(added.id); !slices.Contains(same, added) {
		*m = slices.Insert(*m, start+len(same), added)
	}
}

func (m *marks) remove(id int64) {
	if same, start := m.of(id); len(same) == len(*m) {
		*m = nil
	} else {
		*m = slices.Delete(*m, start, start+len(same))
	}
}

// keepLast cuts a list down to its last n items, and frees the memory of the others.
func keepLast[S ~[]E, E any](list *S, n int) (dropped int) {
	if dropped = max(len(*list)-n, 0); dropped > 0 {
		*list = slices.Clone((*list)[dropped:])
	}
	return dropped
}
