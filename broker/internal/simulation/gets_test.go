package simulation

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/weir/weir/broker/internal/jetstream"
	"github.com/weir/weir/broker/internal/simulation/world"
	"github.com/weir/weir/metadata"
)

// This file has a client that gets the last message of a subject from any node that takes itself for the owner.

var getEvents = []string{"get", "direct get", "cached get", "get refused by a stale owner"}

// CatchUp implements jetstream.Replica.
func (g group) CatchUp(ctx context.Context) error { return g.Sync(ctx) }

// Alone implements jetstream.Replica.
func (group) Alone() bool { return false }

type getter struct {
	stream *stream
	// direct has the stream allow direct gets, once the cluster's version does.
	direct, owed bool
}

func addGetter(st *stream) {
	if s := st.log.sim; s.Chance(0.5) {
		s.workloads = append(s.workloads, &getter{stream: st, direct: s.Chance(0.7)})
	}
}

func (g *getter) start() {
	st, s, name := g.stream, g.stream.log.sim, string(g.stream.log.name)
	if g.direct && !st.config.AllowDirect && s.Truth.Version() >= 2 {
		st.config.AllowDirect = true
		s.MustCommit(metadata.UpdateStream{Topic: name, ID: s.Truth.Topic(name).Stream.ID, Config: st.config})
	}
	g.owed = true
	s.startClient(st.log, 100*time.Millisecond, finishing, g.visit)
}

func (g *getter) unfinished() string {
	if g.owed {
		return "no get is answered by " + string(g.stream.log.name)
	}
	return ""
}

func (g *getter) visit(n *node, l *load) {
	s, m, h := n.sim, g.stream.log, g.stream.open(n, l)
	if h != nil && s.phase == working && s.Chance(0.2) {
		n.sleep(s.UpTo(time.Second)) // The stream may go on at another node meanwhile.
	}
	if h == nil || n.Quiet {
		return
	}
	subject, end, newest := g.stream.config.Name+world.Pick(s.World, ".a", ".b"), m.end, int64(-1)
	for _, message := range slices.Backward(m.messages) {
		if message.subject == subject {
			newest = message.sequence
			break
		}
	}
	ctx, cancel := n.timeout()
	defer cancel()
	err := h.AwaitCurrent(ctx)
	switch _, own := l.topic.View().Kept(); {
	case own < end && err == nil:
		m.failf("%s takes itself for current at %d, though the stream had reached %d", n.Name, own, end)
	case own < end:
		s.Reached["get refused by a stale owner"]++
	}
	if err != nil {
		return
	}
	got, err := g.get(ctx, h, subject)
	switch {
	case errors.Is(err, jetstream.ErrNoMessage):
		got.Sequence = -1
	case err != nil:
		return
	case string(got.Subject) != subject || !bytes.Equal(got.Payload, m.at(got.Sequence).data):
		m.failf("a get of %s gives %q on %s for sequence %d", subject, got.Payload, got.Subject, got.Sequence)
	}
	isKept := g.stream.config.Retention == metadata.KeepWithinLimits && !l.topic.Removed().Has(newest)
	if got.Sequence < newest && isKept {
		m.failf("a get of %s gives sequence %d, though %d was stored before", subject, got.Sequence, newest)
	}
	g.owed = g.owed && s.phase == working
}

func (g *getter) get(ctx context.Context, h *jetstream.Stream, subject string) (m jetstream.StoredMessage, err error) {
	reached := g.stream.log.sim.Reached
	if !g.stream.config.AllowDirect {
		reached["get"]++
		return h.LastMessage(ctx, subject)
	}
	get := jetstream.Get{Last: []byte(subject)}
	if cached, err := h.GetCached(get); err != nil {
		return m, err
	} else if cached != nil {
		reached["cached get"]++
		return *cached, nil
	}
	reached["direct get"]++
	anyTime := func(context.Context) (func(), error) { return func() {}, nil }
	err = h.Get(ctx, get, anyTime, func(found *jetstream.StoredMessage) { m = *found })
	return m, err
}
