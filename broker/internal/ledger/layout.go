package ledger

import (
	"math/bits"
	"slices"
	"sort"

	"github.com/weir/weir/metadata"
)

// slotSet is a set of slots. A slot is a store's index in a ledger's ensemble.
type slotSet uint64

func (s slotSet) has(slot int) bool { return s&(1<<slot) != 0 }
func (s slotSet) count() int        { return bits.OnesCount64(uint64(s)) }

// layout says which stores hold which entries of a ledger.
type layout struct {
	stores                 []*member
	writeQuorum, ackQuorum int
}

// writeSet returns the slots that the entry at index is sent to.
func (l layout) writeSet(index int64) slotSet {
	size := len(l.stores)
	set := slotSet(1<<l.writeQuorum-1) << (index % int64(size))
	return (set | set>>size) & l.all()
}

func (l layout) all() slotSet { return 1<<len(l.stores) - 1 }

// nextAt returns the first index from the one given that is sent to a slot.
func (l layout) nextAt(slot int, index int64) int64 {
	for !l.writeSet(index).has(slot) {
		index++
	}
	return index
}

// blockingQuorum is Qw-Qa+1. If that many stores of a write set refuse an entry, the rest can't confirm it.
func (l layout) blockingQuorum() int { return l.writeQuorum - l.ackQuorum + 1 }

// covers reports whether every write set has at least n of the slots in s.
func (l layout) covers(s slotSet, n int) bool {
	for i := range l.stores {
		if (l.writeSet(int64(i)) & s).count() < n {
			return false
		}
	}
	return true
}

func (l layout) identities() []string {
	identities := make([]string, len(l.stores))
	for i, s := range l.stores {
		identities[i] = s.identity
	}
	return identities
}

func (l layout) opening(firstTime int64) metadata.Opening {
	return metadata.Opening{Stores: l.identities(), WriteQuorum: l.writeQuorum, AckQuorum: l.ackQuorum,
		FirstTime: firstTime}
}

// keptIndex returns the first index from the one given that wasn't given up as lost.
func keptIndex(ledger *metadata.Ledger, index int64) int64 {
	i := sort.Search(len(ledger.Lost), func(i int) bool { return ledger.Lost[i].ToIndex > index })
	if i < len(ledger.Lost) && ledger.Lost[i].FromIndex <= index {
		return ledger.Lost[i].ToIndex
	}
	return index
}

// lastKeptIndex returns the last index that wasn't given up as lost, or -1.
func lastKeptIndex(ledger *metadata.Ledger) int64 {
	end := ledger.Entries
	for _, gap := range slices.Backward(ledger.Lost) {
		if gap.ToIndex < end {
			break
		}
		end = gap.FromIndex
	}
	return end - 1
}

// keptSequence is keptIndex for sequences.
func keptSequence(ledger *metadata.Ledger, sequence int64) int64 {
	i := sort.Search(len(ledger.Lost), func(i int) bool { return ledger.Lost[i].ToSequence > sequence })
	if i < len(ledger.Lost) && ledger.Lost[i].FromSequence <= sequence {
		return ledger.Lost[i].ToSequence
	}
	return sequence
}
