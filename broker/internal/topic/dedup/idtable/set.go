package idtable

import (
	"cmp"
	"slices"
	"sort"
)

// run is the ids from first to last, both included.
type run struct{ first, last int64 }

// runs ascend, and no two touch.
type runs []run

// find returns the index of the first run that ends at or after id, and whether that holds the id.
func (r runs) find(id int64) (i int, found bool) {
	if len(r) == 0 || r[len(r)-1].last < id {
		return len(r), false
	}
	i = sort.Search(len(r), func(i int) bool { return r[i].last >= id })
	return i, r[i].first <= id
}

// insert adds an id that find didn't find at i.
func (r runs) insert(i int, id int64) runs {
	joinsLower, joinsHigher := i > 0 && r[i-1].last == id-1, i < len(r) && r[i].first-1 == id
	switch {
	case joinsLower && joinsHigher:
		r[i-1].last = r[i].last
		r = slices.Delete(r, i, i+1)
		if cap(r) > 2*len(r)+16 {
			r = slices.Clone(r)
		}
	case joinsLower:
		r[i-1].last = id
	case joinsHigher:
		r[i].first = id
	default:
		r = slices.Insert(r, i, run{id, id})
	}
	return r
}

// idSet is a set of ids that are not negative.
type idSet struct {
	// floor makes every id below it count as a member.
	floor int64
	runs  runs
	// older are earlier lists of runs, oldest first. A set has them only if its ids come in no order, as hashes
	// do. Starting a new list keeps insertion cheap, and lets the set forget its oldest ids first instead of its
	// lowest.
	older []runs
	// unordered is set once a second list has been started. Low ids may then still come, so the floor must not
	// rise.
	unordered bool
}

func (s *idSet) has(id int64) bool {
	_, found := s.runs.find(id)
	for i := 0; i < len(s.older) && !found; i++ {
		_, found = s.older[i].find(id)
	}
	return found || id < s.floor
}

// extend adds an id if it follows the highest run, as most ids do, and reports whether it did.
func (s *idSet) extend(id int64) bool {
	n := len(s.runs)
	if n == 0 || s.runs[n-1].last != id-1 {
		return false
	}
	s.runs[n-1].last = id
	return true
}

// add puts an id in the set. It starts a new list rather than move more than maxDepth runs.
func (s *idSet) add(id int64, maxDepth int) {
	i, found := s.runs.find(id)
	if found || id < s.floor {
		return
	}
	if len(s.runs)-i > maxDepth {
		s.older, s.runs, s.unordered, i = append(s.older, s.runs), nil, true, 0
	}
	s.runs = s.runs.insert(i, id)
}

func (s *idSet) len() int {
	n := len(s.runs)
	for _, list := range s.older {
		n += len(list)
	}
	return n
}

// keepLast forgets all but n runs: first the oldest lists, and within a list the lowest runs.
func (s *idSet) keepLast(n int) (dropped int) {
	excess := max(s.len()-n, 0)
	for len(s.older) > 0 && dropped < excess {
		dropped += keepLast(&s.older[0], max(len(s.older[0])-(excess-dropped), 0))
		if len(s.older[0]) == 0 {
			s.older = slices.Delete(s.older, 0, 1)
		}
	}
	return dropped + keepLast(&s.runs, n)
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
	dropped = max(len(*list)-n, 0)
	if dropped > 0 {
		*list = append(S(nil), (*list)[dropped:]...)
	}
	return dropped
}
