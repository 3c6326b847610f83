package simulation

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/broker/internal/simulation/world"
	"github.com/weir/weir/broker/internal/topic/reclaim"
	"github.com/weir/weir/broker/internal/topic/reclaim/plan"
	"github.com/weir/weir/metadata"
)

// This file checks that rewrites drop only what is removed for good, and that they hold a topic to its bounds.

var rewriteEvents = []string{"merge", "rewrite that drops messages", "stripped batch", "within the bounds"}

// drawReclaiming scales the sizes and times down to those of a seed.
func (s *simulation) drawReclaiming() {
	s.reclaiming = reclaim.Config{
		Slack:    world.Pick[int64](s.World, 100, 100, 1000),
		Tiny:     world.Pick[int64](s.World, 200, 1000),
		Patience: world.Pick(s.World, time.Millisecond, time.Second),
	}
}

// checkRewrite runs after each commit. A rewrite must keep at least as many messages as subscriptions are owed, and
// as a crash would bring back.
func (s *simulation) checkRewrite(command metadata.Command, err error) {
	c, isRewrite := command.(metadata.CommitRewrite)
	if !isRewrite || err != nil {
		return
	}
	m := s.logs[slices.IndexFunc(s.logs, func(m *logModel) bool { return string(m.name) == c.Log.Topic })]
	l := s.Truth.Topic(c.Log.Topic).Messages.Ledger(c.Ledger)
	messages, owed := m.between(l.FirstSequence, l.EndSequence), int64(0)
	for _, message := range messages {
		if slices.ContainsFunc(m.subscriptions, func(sub *subscriptionModel) bool { return sub.owes(message) }) {
			owed++
		}
	}
	if m.newest.topic.Epoch() == c.Epoch {
		owed = max(owed, m.newest.durablyRemoved.Count(l.FirstSequence, l.EndSequence))
	}
	if l.Messages < owed {
		m.failf("a rewrite keeps %d messages of [%d, %d), and %d are needed",
			l.Messages, l.FirstSequence, l.EndSequence, owed)
	}
	if len(c.Old) > 1 {
		s.Reached["merge"]++
	}
	if l.Messages < int64(len(messages)) {
		s.Reached["rewrite that drops messages"]++
	}
}

// isStrippedCopy reports whether an entry is one that was stored, less some of its messages.
func (m *logModel) isStrippedCopy(e entry.Entry) bool {
	original := m.at(e.First()).entry
	if e.First() != original.First() || e.End() != original.End() || !e.Time().Equal(original.Time()) {
		return false
	}
	left := m.payloadsIn(e.Body())
	for _, message := range m.between(e.First(), e.End()) {
		if len(left) > 0 && left[0] == message.payload {
			left = left[1:]
		}
	}
	m.sim.Reached["stripped batch"]++
	return len(left) == 0 && len(e) < len(original)
}

// checkContent fails if a message is handed out in an entry from which it was stripped.
func (m *logModel) checkContent(e entry.Entry, message *stored) {
	if !bytes.Contains(e, message.data) {
		m.failf("sequence %d is delivered without its content", message.sequence)
	}
}

// checkRewritten reads the rewritten ledgers of a topic that was just loaded. They must have every message that the
// load doesn't know to be removed, or a rewrite has relied on a removal that wasn't durable.
func (l *load) checkRewritten(ctx context.Context) {
	m, set := l.model, l.topic.Removed()
	for _, rewritten := range l.topic.Stored().Ledgers() {
		if !rewritten.Rewritten {
			continue
		}
		found := map[*stored]bool{}
		err := l.topic.Stored().Scan(ctx, rewritten.FirstSequence, rewritten.EndSequence, func(e entry.Entry) {
			for _, message := range m.checkEntry(e) {
				found[message] = bytes.Contains(e, message.data)
			}
		})
		if bundle, _ := m.sim.Truth.BundleOf(string(m.name)); err != nil || bundle.Epoch != l.topic.Epoch() {
			return // Another owner may have removed more meanwhile.
		}
		for _, message := range m.between(rewritten.FirstSequence, rewritten.EndSequence) {
			if !found[message] && !set.Has(message.sequence) {
				m.failf("a rewrite has dropped sequence %d, which is not removed", message.sequence)
			}
		}
	}
}

// checkBounds demands that each topic comes within its bounds on bytes and ledgers, once the clients have stopped.
func (s *simulation) checkBounds() {
	if s.Truth.Version() < 2 {
		return
	}
	for _, m := range s.logs {
		s.visit(m, func(*node, *load) {}, func() {}) // Only a load knows what is removed.
	}
	s.expect(30*time.Second, "a topic stays over its bounds", func() string {
		for _, m := range s.logs {
			if excess := m.excess(); excess != "" {
				return fmt.Sprintf("%s has %s", m.name, excess)
			}
		}
		return ""
	})
	s.Reached["within the bounds"]++
}

func (m *logModel) excess() string {
	s, record := m.sim, m.sim.Truth.Topic(string(m.name))
	ledgers := ledger.List(record.Messages.Ledgers)
	if m.newest != nil && m.newest.topic.Serving() && s.nodes[m.newest.node.Process] != nil {
		ledgers = m.newest.topic.Stored().Ledgers() // This has the size of the open one.
	}
	size := ledgers.BytesFrom(0)
	if live := m.liveBytes(); size > 2*live+s.reclaiming.Slack {
		return fmt.Sprintf("%d bytes for %d live ones", size, live)
	}
	most := 1 + 6 // the open one, and the tiny ones
	for tier := s.reclaiming.Tiny; tier <= min(size, s.Ledger.MaxLedgerBytes); tier *= plan.FanOut {
		most += 6
	}
	if full := int(size / s.Ledger.MaxLedgerBytes); full > 0 {
		most += full + 8
	}
	if len(ledgers) > most || len(record.State.Ledgers) > 6 {
		return fmt.Sprintf("%d bytes in %d ledgers, and %d for its state",
			size, len(ledgers), len(record.State.Ledgers))
	}
	return ""
}

// liveBytes adds up the entries that hold a message which is not removed or is replayed, less the other payloads.
func (m *logModel) liveBytes() (live int64) {
	if m.newest == nil {
		return 0
	}
	t := m.newest.topic.Lock()
	replayFrom := t.ReplayFrom(false)
	t.Unlock()
	for rest := m.from(m.trimmed); len(rest) > 0; {
		e := rest[0].entry
		size, isLive := int64(len(e)), false
		for _, message := range rest[:e.Count()] {
			if message.sequence < replayFrom && m.newest.topic.Removed().Has(message.sequence) {
				size -= int64(len(message.data))
			} else {
				isLive = true
			}
		}
		if isLive {
			live += size
		}
		rest = rest[e.Count():]
	}
	return live
}
