package pulsar

import (
	"sync"
	"time"

	"github.com/weir/weir/broker/internal/pulsar/wire"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/metadata"
)

const (
	twinWindow = 10 * time.Second
	// maxBounces is several rounds of a client's addresses.
	maxBounces = 12
)

// twins keeps one relayed consumer from being attached twice.
//
// If a connection breaks during a SUBSCRIBE, the Go client reconnects, and then at once does so
// again. Under relay it goes through its addresses in turn, so the second SUBSCRIBE may come on
// another connection, while the first attachment lives on with nobody to give it permits.
// Another client's consumer can have the same name and id, so the first is never evicted: the
// newcomer is sent round again, a few times, to give it the chance to land on the first connection.
type twins struct {
	mu     sync.Mutex
	recent map[twinKey]*twin
	// bounced leads from a newcomer to the first attachment.
	bounced map[newcomer]*session
}

type newcomer struct {
	conn     *conn
	consumer uint64
}

type twinKey struct {
	topic              topic.Name
	subscription, name string
	consumer           uint64
}

type twin struct {
	*session
	bounces []newcomer
}

// note remembers for a while that a consumer has attached.
func (t *twins) note(key twinKey, s *session) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.recent == nil {
		t.recent, t.bounced = map[twinKey]*twin{}, map[newcomer]*session{}
	}
	noted := &twin{session: s}
	t.recent[key] = noted
	time.AfterFunc(twinWindow, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.recent[key] == noted {
			delete(t.recent, key)
		}
		for _, n := range noted.bounces {
			if t.bounced[n] == s {
				delete(t.bounced, n)
			}
		}
	})
}

// shouldBounce reports whether a consumer that looks the same has just attached on another connection.
func (t *twins) shouldBounce(key twinKey, c *conn) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	first := t.recent[key]
	if first == nil || first.conn == c || len(first.bounces) == maxBounces || first.conn.attached(first.table, first.id) == nil {
		return false
	}
	n := newcomer{c, key.consumer}
	first.bounces, t.bounced[n] = append(first.bounces, n), first.session
	return true
}

// closed follows a client's closing of a consumer that isn't attached. If that was a newcomer, the
// first attachment may have been left behind. It is asked to reconnect, which only a live one does.
func (t *twins) closed(c *conn, id uint64) {
	t.mu.Lock()
	first := t.bounced[newcomer{c, id}]
	delete(t.bounced, newcomer{c, id})
	t.mu.Unlock()
	if first == nil {
		return
	}
	if con, ok := first.conn.attached(first.table, first.id).(*consumer); ok && con.session == first {
		con.detach(nil)
		con.Closed(metadata.Node{})
	}
}

// bounce is a consumer that is closed as it opens. A refusal would not do, since the Go client
// doesn't repeat a first SUBSCRIBE.
type bounce struct{ *session }

func (b bounce) opened(request uint64) []byte {
	b.leave()
	return append(wire.Encode(wire.TypeSuccess, &wire.Success{Request: &request}),
		wire.Encode(b.table.closeType, &wire.Close{Id: &b.id, Request: new(noRequest)})...)
}

func (bounce) detach(done func()) {
	if done != nil {
		done()
	}
}
