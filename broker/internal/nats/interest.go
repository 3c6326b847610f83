package nats

import (
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/weir/weir/broker/internal/subject"
)

type interestKey struct{ filter, queue string }

// interest is all subscriptions with one filter and queue. While clients of this node are among
// them, the node holds one subscription on every route, with id as its sid.
type interest struct {
	interestKey
	id      string
	members map[*subscription]struct{}
	clients int
}

func (i *interest) subLine() []byte {
	return fmt.Appendf(nil, "SUB %s %s %s\r\n", i.filter, i.queue, i.id)
}

// interests holds the core subscriptions of clients and routes.
type interests struct {
	// version rises with each change, so that readers can keep what they have matched.
	version atomic.Uint64

	mu     sync.RWMutex
	tree   subject.Tree[*interest]
	byKey  map[interestKey]*interest
	byID   map[string]*interest
	routes map[*conn]struct{}
}

func newInterests() interests {
	return interests{byKey: map[interestKey]*interest{}, byID: map[string]*interest{}, routes: map[*conn]struct{}{}}
}

func (t *interests) add(s *subscription) {
	t.mu.Lock()
	defer t.mu.Unlock()
	version := t.version.Add(1)
	i := t.byKey[s.interestKey]
	if i == nil {
		i = &interest{
			interestKey: s.interestKey, id: strconv.FormatUint(version, 36), members: map[*subscription]struct{}{},
		}
		t.byKey[i.interestKey], t.byID[i.id] = i, i
		t.tree.Add(i.filter, i)
	}
	i.members[s] = struct{}{}
	if s.conn.role == client {
		i.clients++
		if i.clients == 1 {
			t.tellRoutes(i.subLine())
		}
	}
}

func (t *interests) remove(s *subscription) {
	t.mu.Lock()
	defer t.mu.Unlock()
	i := t.byKey[s.interestKey]
	if i == nil {
		return
	}
	if _, member := i.members[s]; !member {
		return
	}
	t.version.Add(1)
	delete(i.members, s)
	if s.conn.role == client {
		i.clients--
		if i.clients == 0 {
			t.tellRoutes([]byte("UNSUB " + i.id + "\r\n"))
		}
	}
	if len(i.members) == 0 {
		delete(t.byKey, i.interestKey)
		delete(t.byID, i.id)
		t.tree.Remove(i.filter, i)
	}
}

func (t *interests) tellRoutes(line []byte) {
	for c := range t.routes {
		c.push(line)
	}
}

func (t *interests) addRoute(c *conn) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.routes[c] = struct{}{}
	for _, i := range t.byKey {
		if i.clients > 0 {
			c.out.Deliver(0, i.subLine())
		}
	}
}

func (t *interests) removeRoute(c *conn) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.routes, c)
}
