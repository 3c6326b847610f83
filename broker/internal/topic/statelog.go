package topic

import (
	"context"
	"time"

	"github.com/weir/weir/broker/internal/ledger"
)

const (
	// ackDelay is how long a plain ack may wait for company. With the write, it stays under 200 ms.
	ackDelay = 100 * time.Millisecond
	// stateLedgerBytes keeps state ledgers small, because loading reads all that isn't trimmed.
	stateLedgerBytes = 4 << 20
	// A snapshot is due once the deltas outweigh both the last snapshot and minDeltaBytes, or
	// have spread over maxDeltaLedgers.
	minDeltaBytes   = 1 << 20
	maxDeltaLedgers = 3
	// maxStateWaiters bounds the requests of one topic that wait for its state log.
	maxStateWaiters = 100_000
)

// stateLog writes what has changed in a topic to its second log, one commit at a time, so that
// whatever changes during a write shares the next. It is guarded by the topic's lock.
type stateLog struct {
	topic  *Topic
	log    *ledger.Log // nil for a non-persistent topic, which keeps no state
	layout stateLayout

	changes stateChanges
	waiters []func(error)
	timer   *time.Timer
	writing bool
	// removals counts the subscriptions that are gone from memory but could return after a crash.
	removals int
	err      error
}

type stateChanges struct {
	snapshot      bool
	facts, dedup  bool
	claims        []claim
	subscriptions []*subscription
	removed       []string
}

func (c stateChanges) empty() bool {
	return !c.snapshot && !c.facts && !c.dedup && len(c.claims)+len(c.subscriptions)+len(c.removed) == 0
}

// requestSnapshot makes the next commit a snapshot.
func (l *stateLog) requestSnapshot() {
	l.changes.snapshot = true
	l.schedule()
}

func (l *stateLog) factsChanged() {
	l.changes.facts = true
	l.schedule()
}

func (l *stateLog) dedupChanged() {
	l.changes.dedup = true
	l.schedule()
}

func (l *stateLog) nameClaimed(c claim) {
	l.changes.claims = append(l.changes.claims, c)
	l.schedule()
}

func (l *stateLog) subscriptionChanged(s *subscription) {
	if s.durable && !s.changed {
		s.changed = true
		l.changes.subscriptions = append(l.changes.subscriptions, s)
		l.schedule()
	}
}

func (l *stateLog) subscriptionRemoved(s *subscription) {
	if s.durable {
		l.removals++
		l.changes.removed = append(l.changes.removed, s.name)
		l.schedule()
	}
}

func (l *stateLog) schedule() {
	if l.timer != nil || l.err != nil || l.log == nil {
		return
	}
	l.timer = time.AfterFunc(ackDelay, func() {
		l.topic.mu.Lock()
		defer l.topic.mu.Unlock()
		l.whenDurable(func(error) {})
	})
}

func (l *stateLog) stopTimer() {
	if l.timer != nil {
		l.timer.Stop()
		l.timer = nil
	}
}

// whenDurable calls answer, with the lock held, once every change so far is confirmed.
func (l *stateLog) whenDurable(answer func(error)) {
	switch {
	case l.err != nil, l.log == nil, !l.writing && l.changes.empty():
		answer(l.err)
	case len(l.waiters) >= maxStateWaiters:
		answer(errorf(Unavailable, "%d requests are waiting for the state log of topic %s", maxStateWaiters, l.topic.name))
	default:
		l.waiters = append(l.waiters, answer)
		if !l.writing {
			l.writing = true
			go l.writeWhileAwaited()
		}
	}
}

func (l *stateLog) writeWhileAwaited() {
	t := l.topic
	t.mu.Lock()
	defer t.mu.Unlock()
	for len(l.waiters) > 0 {
		waiters := l.waiters
		l.waiters = nil
		l.stopTimer()
		var err error
		if !l.changes.empty() {
			err = l.commit()
		}
		for _, answer := range waiters {
			answer(err)
		}
		if err != nil {
			// The deltas that were taken are lost, so nothing may be written on top of them.
			l.fail(err)
			go t.fail(err)
		}
	}
	l.writing = false
}

// commit writes the changes. It lets go of the lock while it waits.
func (l *stateLog) commit() error {
	t, changes, snapshot := l.topic, l.changes, l.changes.snapshot || l.snapshotDue()
	l.changes = stateChanges{}
	if snapshot {
		changes.facts, changes.dedup, changes.subscriptions = true, true, nil
		for _, s := range t.subscriptions {
			if s.durable {
				s.saved = false
				changes.subscriptions = append(changes.subscriptions, s)
			}
		}
	}
	commit, onDurable := l.encode(changes)
	if len(commit) == 0 {
		return nil
	}
	t.mu.Unlock()
	start, end, err := l.write(commit, snapshot)
	t.mu.Lock()
	if err == nil {
		l.layout.note(start, end, len(commit), snapshot)
		onDurable()
	}
	return err
}

// encode returns a commit, and what to do once it is durable: let trimming go up to what it says.
func (l *stateLog) encode(changes stateChanges) (commit []byte, onDurable func()) {
	t := l.topic
	// Removals come first, since a name may have been taken again.
	for _, name := range changes.removed {
		commit = appendRecord(commit, removalRecord, name, nil)
	}
	if changes.facts {
		commit = appendRecord(commit, factsRecord, "", mustJSON(t.facts))
	}
	dedup, through, start := t.dedup, int64(0), t.facts.Start
	if changes.dedup {
		commit, through = dedup.appendRecords(commit)
	} else {
		commit = appendClaims(commit, changes.claims)
	}
	floors := make([]int64, len(changes.subscriptions))
	for i, s := range changes.subscriptions {
		floors[i], s.changed = s.cursor.Floor(), false
		switch delta := s.cursor.TakeDelta(); {
		case t.subscriptions[s.name] != s:
		case !s.saved:
			commit = appendRecord(commit, subscriptionRecord, s.name, mustJSON(s.settings))
			commit = appendRecord(commit, cursorRecord, s.name, s.cursor.Snapshot())
			s.saved = true
		case delta != nil:
			commit = appendRecord(commit, cursorRecord, s.name, delta)
		}
	}
	return commit, func() {
		l.removals -= len(changes.removed)
		t.durableStart = start
		if dedup != nil {
			dedup.durable = max(dedup.durable, through)
		}
		for i, s := range changes.subscriptions {
			s.durableFloor = floors[i]
		}
	}
}

// write appends a commit, and returns the sequences that it took.
func (l *stateLog) write(commit []byte, snapshot bool) (start, end int64, err error) {
	pieces := cutCommit(commit, snapshot)
	results := make(chan error, len(pieces))
	for _, piece := range pieces {
		if err := l.topic.service.config.Memory.State.Acquire(l.topic.ctx, int64(len(piece))); err != nil {
			return 0, 0, errMoving(l.topic.name)
		}
		l.log.Append(piece, func(err error) { results <- err })
	}
	for range pieces {
		if err := <-results; err != nil {
			return 0, 0, errorf(NotOwner, "write the state log of topic %s: %v", l.topic.name, err)
		}
	}
	return pieces[0].First(), pieces[len(pieces)-1].End(), nil
}

func (l *stateLog) snapshotDue() bool {
	if l.layout.deltaBytes > max(minDeltaBytes, l.layout.snapshotBytes) {
		return true
	}
	// A topic that is used now and then gets a new ledger each time, however little it writes.
	record := l.topic.service.state.Topic(string(l.topic.name))
	if record == nil || len(record.State.Ledgers) < maxDeltaLedgers {
		return false
	}
	return record.State.Ledgers[len(record.State.Ledgers)-maxDeltaLedgers].FirstSequence >= l.layout.snapshotEnd
}

// fail refuses all further writes, and ends the waits for those not begun.
func (l *stateLog) fail(cause error) {
	if l.err == nil {
		l.err = cause
	}
	l.stopTimer()
	waiters := l.waiters
	l.waiters = nil // first, since close's waiter calls fail in turn
	for _, answer := range waiters {
		answer(l.err)
	}
}

// close writes what is left and seals the log. It is called without the lock.
func (l *stateLog) close(ctx context.Context) error {
	t := l.topic
	err := t.await(ctx, func(answer func(error)) {
		if t.dedup != nil && t.dedup.end > t.dedup.record.through {
			t.snapshotDedup()
		}
		l.whenDurable(func(err error) {
			l.fail(errMoving(t.name))
			answer(err)
		})
	})
	if err != nil || l.log == nil {
		return err
	}
	return l.log.Close(ctx)
}
