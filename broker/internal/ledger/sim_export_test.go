package ledger

import (
	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/metadata"
)

// The simulation is outside this package, since its world imports it. It takes single steps, with callbacks, where
// other users call the methods that wait and retry.
var (
	Attach        = (*Manager).attach
	SealAbandoned = (*Manager).sealAbandoned
	StartTrim     = (*Log).trim
	StartClose    = (*Log).close
	StartFindTime = (*Log).findTime
	FirstOf       = firstOf
)

func (l *Log) Epoch() uint64        { return l.epoch }
func (l *Log) ForgetCachedBlocks()  { l.blocks.spans = nil }
func (f *Follower) Position() int64 { return f.position }

func (l *Log) StartRead(from int64, maxEntries, maxBytes int, done func([]entry.Entry, error)) {
	limits := readLimits{entries: maxEntries, bytes: maxBytes}
	if entries, ok := l.readCached(from, limits); ok {
		done(entries, nil)
	} else {
		l.readStored(from, limits, done)
	}
}

// CountsLag reports whether any store is thought to owe answers.
func (m *Manager) CountsLag() bool {
	for _, s := range m.tracker.members {
		for _, lag := range s.lag {
			if lag.Load() != 0 {
				return true
			}
		}
	}
	return false
}

// FirstLacking returns the first entry that a place of a ledger's ensemble should hold and doesn't, if there is one.
func (m *Manager) FirstLacking(ledger *metadata.Ledger, slot int, held []store.Range) (index int64, found bool) {
	layout := m.tracker.layoutOf(ledger)
	index = layout.nextAt(slot, 0)
	for holds(held, index) {
		index = layout.nextAt(slot, index+1)
	}
	return index, index < ledger.Entries
}
