package pulsar

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/metadata"
)

const (
	// duplicateWindow is longer than the Go client's longest pause between two attempts.
	duplicateWindow = 90 * time.Second
	duplicatePoll   = 250 * time.Millisecond
	// exclusiveGrace is how long a consumer that is expected to send a command may stay silent before a duplicate
	// takes its exclusive place.
	exclusiveGrace = 5 * time.Second
	// maxFalseDuplicates stops two real clients with the same key from detaching each other for ever.
	maxFalseDuplicates = 3
)

// duplicateTracker finds duplicate attachments: a relayed consumer that has subscribed twice. Without it, the
// messages that were delivered to the abandoned attachment would never be acknowledged or redelivered.
//
// If a connection breaks during a SUBSCRIBE, the Go client reconnects, and then at once reconnects again and
// drops the messages that it had queued. Under relay it tries its addresses in turn, so the second SUBSCRIBE may
// come on another connection. The first attachment then stays open, but the client no longer uses it.
//
// The server can't close the first attachment, because the client would subscribe a third time. So it detaches it
// from the topic without telling the client. But the key is only a guess, since another client's consumer can
// have the same name and id. That is safe because a detached consumer is told to reconnect if it ever sends a
// command, or if the later consumer leaves.
type duplicateTracker struct {
	mu    sync.Mutex
	byKey map[duplicateKey]*attachHistory
}

type duplicateKey struct {
	topic              naming.Topic
	subscription, name string
	consumer           uint64
}

// attachHistory describes the consumers that have attached under one key. It expires duplicateWindow after its
// last use. duplicateTracker.mu guards it.
type attachHistory struct {
	latest          *consumer
	falseDuplicates int // how often a detached consumer turned out to be in use
	expiry          *time.Timer
}

// duplicateState is what the duplicateTracker knows of one consumer.
type duplicateState struct {
	lastHeard         atomic.Int64 // when it attached or last sent a command, in Unix nanoseconds
	watched, detached atomic.Bool
}

func (s *duplicateState) markHeard() { s.lastHeard.Store(time.Now().UnixNano()) }

// record remembers that a consumer has attached.
func (t *duplicateTracker) record(key duplicateKey, con *consumer) {
	con.duplicate.markHeard()
	t.mu.Lock()
	defer t.mu.Unlock()
	if history := t.byKey[key]; history != nil && history.expiry.Stop() {
		if history.latest.left() {
			history.falseDuplicates = 0
		}
		history.latest = con
		history.expiry.Reset(duplicateWindow)
		return
	}
	if t.byKey == nil {
		t.byKey = map[duplicateKey]*attachHistory{}
	}
	history := &attachHistory{latest: con}
	t.byKey[key] = history
	history.expiry = time.AfterFunc(duplicateWindow, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.byKey[key] == history {
			delete(t.byKey, key)
		}
	})
}

// latest returns the last consumer under that key if it is still attached, and keeps the attachHistory alive.
func (t *duplicateTracker) latest(key duplicateKey) (con *consumer, falseDuplicates int) {
	t.mu.Lock()
	if history := t.byKey[key]; history != nil {
		con, falseDuplicates = history.latest, history.falseDuplicates
		history.expiry.Reset(duplicateWindow)
	}
	t.mu.Unlock()
	if con == nil || con.left() || con.duplicate.detached.Load() {
		return nil, falseDuplicates
	}
	return con, falseDuplicates
}

// makeWay is called before a consumer subscribes on c. It reports whether a consumer with the same key is
// attached on another connection, and detaches or watches that one. exclusive says that the subscription can't
// hold both.
func (t *duplicateTracker) makeWay(key duplicateKey, c *conn, exclusive bool) bool {
	first, falseDuplicates := t.latest(key)
	if first == nil || first.conn == c || falseDuplicates >= maxFalseDuplicates {
		return false
	}
	heard := first.duplicate.lastHeard.Load()
	if first.expectsCommand() && (!exclusive || time.Since(time.Unix(0, heard)) >= exclusiveGrace) {
		first.detachSilently()
	}
	if (!exclusive || first.duplicate.detached.Load()) && !first.duplicate.watched.Swap(true) {
		c.server.workers.Go(func() { t.watch(key, first, heard) })
	}
	return true
}

// watch follows a consumer that may have been abandoned, until it sends a command or leaves.
func (t *duplicateTracker) watch(key duplicateKey, first *consumer, heard int64) {
	defer first.duplicate.watched.Store(false)
	poll := time.NewTicker(duplicatePoll)
	defer poll.Stop()
	for !first.left() {
		select {
		case <-first.conn.ctx.Done():
			return
		case <-poll.C:
		}
		latest, _ := t.latest(key)
		spoke, detached := first.duplicate.lastHeard.Load() != heard, first.duplicate.detached.Load()
		switch {
		case detached && (spoke || latest == nil):
			t.reconnect(key, first, spoke)
		case spoke || latest == first:
			return
		case !detached && first.expectsCommand():
			first.detachSilently()
		}
	}
}

// reconnect tells the client of a detached consumer to subscribe again.
func (t *duplicateTracker) reconnect(key duplicateKey, first *consumer, spoke bool) {
	t.mu.Lock()
	if history := t.byKey[key]; history != nil && spoke {
		history.falseDuplicates++
	}
	t.mu.Unlock()
	first.Closed(metadata.Node{})
}

// expectsCommand reports whether a live client must soon send ACK or FLOW.
func (con *consumer) expectsCommand() bool {
	stats, _ := con.handle.Stats()
	return stats.Unacked > 0 || stats.Permits <= 0
}

func (con *consumer) detachSilently() {
	con.duplicate.detached.Store(true)
	con.detach(nil)
}

func (con *consumer) left() bool {
	con.conn.mu.Lock()
	defer con.conn.mu.Unlock()
	return con.gone()
}
