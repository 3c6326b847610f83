package gate

import (
	"fmt"
	"sync/atomic"
)

// Sockets counts the descriptors that clients cause: their own connections, and those between nodes that carry their
// traffic. A nil Sockets counts nothing.
type Sockets struct {
	Limit int64
	open  atomic.Int64
}

// Take counts one more socket, unless the limit is reached.
func (s *Sockets) Take() error {
	if s == nil || s.open.Add(1) <= s.Limit {
		return nil
	}
	s.open.Add(-1)
	return fmt.Errorf("the node has its limit of %d sockets for clients and their links to other nodes; "+
		"raise its limit on open files", s.Limit)
}

// Force counts one more socket, even past the limit.
func (s *Sockets) Force() {
	if s != nil {
		s.open.Add(1)
	}
}

// Release undoes Take or Force.
func (s *Sockets) Release() {
	if s != nil {
		s.open.Add(-1)
	}
}

// Open returns how many sockets are counted.
func (s *Sockets) Open() int64 { return s.open.Load() }
