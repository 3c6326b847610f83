package ledger

import (
	"reflect"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/weir/weir/metadata"
)

// ledgerIndex is what the sweep knows of the cluster's ledgers. It follows a feed of metadata, so a topic whose
// ledgers are sealed and complete costs nothing until it changes. Only the sweep uses it.
type ledgerIndex struct {
	feed *metadata.Feed
	// Stores must keep the ids that are live or reserved. Any other below next will never be in use again.
	live     *roaring64.Bitmap
	reserved []uint64
	next     uint64
	// ledgers counts those that the topics list.
	ledgers int
	// watched names the topics that the next scan looks at: those that have changed, or have a ledger that is open or
	// needs work. If watchAll is set, any other may need work too.
	watched  map[string]struct{}
	watchAll bool
}

// follow brings the index up to date with metadata, and ends the logs whose epoch has passed or whose topic is gone.
func (x *ledgerIndex) follow(m *Manager) {
	changes := x.feed.Take()
	x.next, x.reserved = changes.NextLedger, changes.Reserved
	if changes.Reset {
		x.live, x.ledgers, x.watched, x.watchAll = roaring64.New(), 0, map[string]struct{}{}, true
		x.add(changes.All...)
	}
	for _, c := range changes.Topics {
		x.replace(m, c)
	}
	reassigned := changes.Reset
	for _, c := range changes.Namespaces {
		reassigned = reassigned || len(metadata.Reassigned(c)) > 0
		if c.Old != nil && c.New != nil && !reflect.DeepEqual(c.Old.Policies.Replication, c.New.Policies.Replication) {
			x.watchAll = true
		}
	}
	if reassigned {
		for _, l := range m.openLogs() {
			m.endIfSuperseded(l)
		}
	}
}

func (x *ledgerIndex) add(topics ...*metadata.Topic) {
	for id := range liveLedgers(topics) {
		x.live.Add(id)
	}
	for _, t := range topics {
		x.ledgers += ledgerCount(t)
	}
}

func ledgerCount(t *metadata.Topic) int { return len(t.Messages.Ledgers) + len(t.State.Ledgers) }

func (x *ledgerIndex) replace(m *Manager, c metadata.Change[metadata.Topic]) {
	delete(x.watched, c.Name)
	if c.Old != nil {
		for id := range liveLedgers([]*metadata.Topic{c.Old}) {
			x.live.Remove(id)
		}
		x.ledgers -= ledgerCount(c.Old)
		for _, kind := range [...]metadata.LogKind{metadata.MessageLog, metadata.StateLog} {
			if l := m.loaded(metadata.LogRef{Topic: c.Name, Incarnation: c.Old.Incarnation, Kind: kind}); l != nil {
				m.endIfSuperseded(l)
			}
		}
	}
	if c.New != nil {
		x.add(c.New)
		if ledgerCount(c.New) > 0 {
			x.watched[c.Name] = struct{}{}
		}
	}
}

func (m *Manager) endIfSuperseded(l *Log) {
	if _, _, err := m.logAt(l.ref, l.epoch); err != nil {
		l.fail(err)
	}
}

// dead returns how many ledger ids will never be in use again.
func (x *ledgerIndex) dead() uint64 {
	return x.next - x.live.GetCardinality() - uint64(len(x.reserved))
}

// inUse returns the ids that stores must keep.
func (x *ledgerIndex) inUse() *roaring64.Bitmap {
	return roaring64.Or(x.live, roaring64.BitmapOf(x.reserved...))
}

// takeWatched returns the topics that a scan must look at, in no order, and stops watching them.
func (x *ledgerIndex) takeWatched(state *metadata.State, all bool) (topics []*metadata.Topic) {
	watched := x.watched
	x.watched = map[string]struct{}{}
	if all {
		x.watchAll = false
		topics, _ = state.LedgerHolders()
		return topics
	}
	for name := range watched {
		if t := state.Topic(name); t != nil {
			topics = append(topics, t)
		}
	}
	return topics
}
