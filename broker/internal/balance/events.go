package balance

import (
	"cmp"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/metadata"
)

// maxEvents is how many splits and moves are remembered.
const maxEvents = 200

// Event is a split or a move of a bundle.
type Event struct {
	Time      time.Time `json:"time"`
	Kind      string    `json:"kind"` // "split" or "move"
	Namespace string    `json:"namespace"`
	Bundle    string    `json:"bundle"`       // its range before the event
	At        string    `json:"at,omitempty"` // where it was split
	From      string    `json:"from,omitempty"`
	To        string    `json:"to,omitempty"`
	Reason    string    `json:"reason"`
}

func moveEvent(a metadata.Assignment, reason string) Event {
	return Event{Time: time.Now(), Kind: "move", Namespace: a.Namespace, Bundle: a.Bundle.String(),
		From: a.Bundle.Owner, To: a.To, Reason: reason}
}

// eventLog holds the latest events of the whole cluster, newest first. Nodes exchange and merge their logs in
// heartbeats, so the log survives as long as one node is up. Events is replaced, never modified.
type eventLog struct {
	Version uint64  `json:"version"`
	Events  []Event `json:"events"`
}

// merge adds events to the log, and reports whether that changed it.
func (l *eventLog) merge(events []Event) bool {
	order := func(a, b Event) int {
		return cmp.Or(b.Time.Compare(a.Time), cmp.Compare(a.Namespace, b.Namespace),
			cmp.Compare(a.Bundle, b.Bundle), cmp.Compare(a.Kind, b.Kind))
	}
	same := func(a, b Event) bool { return order(a, b) == 0 }
	merged := slices.Concat(l.Events, events)
	for i := range merged {
		merged[i].Time = merged[i].Time.UTC() // UTC drops the monotonic reading, which other nodes lack
	}
	slices.SortFunc(merged, order)
	merged = slices.CompactFunc(merged, same)
	merged = merged[:min(len(merged), maxEvents)]
	if slices.EqualFunc(merged, l.Events, same) {
		return false
	}
	l.Events = merged
	l.Version++
	return true
}

// record logs what this node has done, and tells the others.
func (b *Balancer) record(events ...Event) {
	for _, e := range events {
		message, where := "moved a bundle", []zap.Field{zap.String("from", e.From), zap.String("to", e.To)}
		if e.Kind == "split" {
			message, where = "split a bundle", []zap.Field{zap.String("at", e.At)}
		}
		b.config.Log.Info(message, append(where,
			zap.String("namespace", e.Namespace), zap.String("bundle", e.Bundle), zap.String("reason", e.Reason))...)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.history.merge(events) {
		b.answerParked()
	}
}

// Events returns the cluster's latest splits and moves, newest first.
func (b *Balancer) Events() []Event {
	b.mu.RLock()
	defer b.mu.RUnlock()
	return slices.Clone(b.history.Events)
}
