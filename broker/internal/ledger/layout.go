package ledger

import (
	"math/bits"
	"sort"

	"github.com/weir/weir/metadata"
)

// slots is a set of places in an ensemble.
type slots uint64

func (s slots) has(slot int) bool { return s&(1<<slot) != 0 }
func (s slots) count() int        { return bits.OnesCount64(uint64(s)) }

// layout says which stores hold which entries of a ledger.
type layout struct {
	stores                 []*member
	writeQuorum, ackQuorum int
}

// writeSet returns the places that the entry at index is sent to.
func (y layout) writeSet(index int64) slots {
	size := len(y.stores)
	set := slots(1<<y.writeQuorum-1) << (index % int64(size))
	return (set | set>>size) & y.all()
}

func (y layout) all() slots { return 1<<len(y.stores) - 1 }

// nextAt returns the first index from the one given that is sent to a place.
func (y layout) nextAt(slot int, index int64) int64 {
	for !y.writeSet(index).has(slot) {
		index++
	}
	return index
}

// veto is the number of stores of a write set without which no entry can be confirmed.
func (y layout) veto() int { return y.writeQuorum - y.ackQuorum + 1 }

// covers reports whether every write set has at least n of the places in s.
func (y layout) covers(s slots, n int) bool {
	for i := range y.stores {
		if (y.writeSet(int64(i)) & s).count() < n {
			return false
		}
	}
	return true
}

func (y layout) identities() []string {
	identities := make([]string, len(y.stores))
	for i, s := range y.stores {
		identities[i] = s.identity
	}
	return identities
}

func (y layout) opening(firstTime int64) metadata.Opening {
	return metadata.Opening{Stores: y.identities(), WriteQuorum: y.writeQuorum, AckQuorum: y.ackQuorum, FirstTime: firstTime}
}

// keptIndex returns the first index from the one given that wasn't given up as lost.
func keptIndex(g *metadata.Ledger, index int64) int64 {
	i := sort.Search(len(g.Lost), func(i int) bool { return g.Lost[i].ToIndex > index })
	if i < len(g.Lost) && g.Lost[i].FromIndex <= index {
		return g.Lost[i].ToIndex
	}
	return index
}

// keptSequence is keptIndex for sequences.
func keptSequence(g *metadata.Ledger, sequence int64) int64 {
	i := sort.Search(len(g.Lost), func(i int) bool { return g.Lost[i].ToSequence > sequence })
	if i < len(g.Lost) && g.Lost[i].FromSequence <= sequence {
		return g.Lost[i].ToSequence
	}
	return sequence
}
