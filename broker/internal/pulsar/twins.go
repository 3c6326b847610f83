package pulsar

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/metadata"
)

const (
	// twinWindow outlasts the Go client's longest pause between two tries.
	twinWindow = 90 * time.Second
	twinPoll   = 250 * time.Millisecond
	// soleGrace is how long a consumer that its twin would replace may be silent over what it holds.
	soleGrace = 5 * time.Second
	// maxRevivals ends the contest between the consumers of two clients that look the same.
	maxRevivals = 3
)

// twins keeps a relayed consumer that has subscribed twice from stranding messages.
//
// If a connection breaks during a SUBSCRIBE, the Go client reconnects, and then at once does so
// again, dropping what it had queued. Under relay it goes through its addresses in turn, so the
// second SUBSCRIBE may come on another connection, while the first attachment lives on with nobody
// to speak for it. Closing that would make the client subscribe a third time. So it is shelved:
// detached without a word. Another client's consumer can have the same name and id, so a shelved
// one is told to reconnect if it ever speaks, or if its twin leaves.
type twins struct {
	mu    sync.Mutex
	byKey map[twinKey]*lineage
}

type twinKey struct {
	topic              naming.Topic
	subscription, name string
	consumer           uint64
}

// lineage is the consumers that have attached under one key. It lasts for twinWindow after the
// last of them came or was watched. twins.mu guards it.
type lineage struct {
	latest   *consumer
	revivals int
	expiry   *time.Timer
}

// twinState is a consumer's part in this.
type twinState struct {
	lastHeard        atomic.Int64 // Unix nanoseconds of its attaching or its last command
	watched, shelved atomic.Bool
}

func (s *twinState) hear() { s.lastHeard.Store(time.Now().UnixNano()) }

// note remembers that a consumer has attached.
func (t *twins) note(key twinKey, con *consumer) {
	con.twin.hear()
	t.mu.Lock()
	defer t.mu.Unlock()
	if l := t.byKey[key]; l != nil && l.expiry.Stop() {
		if l.latest.left() {
			l.revivals = 0
		}
		l.latest = con
		l.expiry.Reset(twinWindow)
		return
	}
	if t.byKey == nil {
		t.byKey = map[twinKey]*lineage{}
	}
	l := &lineage{latest: con}
	t.byKey[key] = l
	l.expiry = time.AfterFunc(twinWindow, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.byKey[key] == l {
			delete(t.byKey, key)
		}
	})
}

// latest returns the last consumer under that key if it is still attached, and keeps the lineage alive.
func (t *twins) latest(key twinKey) (con *consumer, revivals int) {
	t.mu.Lock()
	if l := t.byKey[key]; l != nil {
		con, revivals = l.latest, l.revivals
		l.expiry.Reset(twinWindow)
	}
	t.mu.Unlock()
	if con == nil || con.left() || con.twin.shelved.Load() {
		return nil, revivals
	}
	return con, revivals
}

// meet makes way for a consumer that is about to subscribe on c, and reports whether it has a twin
// on another connection. sole says that the subscription can't hold both.
func (t *twins) meet(key twinKey, c *conn, sole bool) bool {
	first, revivals := t.latest(key)
	if first == nil || first.conn == c || revivals >= maxRevivals {
		return false
	}
	heard := first.twin.lastHeard.Load()
	if first.owes() && (!sole || time.Since(time.Unix(0, heard)) >= soleGrace) {
		first.shelve()
	}
	if (!sole || first.twin.shelved.Load()) && !first.twin.watched.Swap(true) {
		c.server.workers.Go(func() { t.watch(key, first, heard) })
	}
	return true
}

// watch follows a consumer that has got a twin, until it speaks or leaves.
func (t *twins) watch(key twinKey, first *consumer, heard int64) {
	defer first.twin.watched.Store(false)
	poll := time.NewTicker(twinPoll)
	defer poll.Stop()
	for !first.left() {
		select {
		case <-first.conn.ctx.Done():
			return
		case <-poll.C:
		}
		twin, _ := t.latest(key)
		spoke, shelved := first.twin.lastHeard.Load() != heard, first.twin.shelved.Load()
		switch {
		case shelved && (spoke || twin == nil):
			t.revive(key, first, spoke)
		case spoke || twin == first:
			return
		case !shelved && first.owes():
			first.shelve()
		}
	}
}

func (t *twins) revive(key twinKey, first *consumer, spoke bool) {
	t.mu.Lock()
	if l := t.byKey[key]; l != nil && spoke {
		l.revivals++
	}
	t.mu.Unlock()
	first.Closed(metadata.Node{})
}

// owes reports whether a consumer that lives is bound to speak: with an ack, or with permits.
func (con *consumer) owes() bool {
	stats, _ := con.handle.Stats()
	return stats.Unacked > 0 || stats.Permits <= 0
}

func (con *consumer) shelve() {
	con.twin.shelved.Store(true)
	con.detach(nil)
}

func (con *consumer) left() bool {
	con.conn.mu.Lock()
	defer con.conn.mu.Unlock()
	return con.gone()
}
