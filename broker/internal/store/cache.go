package store

import (
	"cmp"
	"slices"

	"github.com/weir/weir/broker/internal/entry"
)

// table is the part of the write cache that one generation of the journal filled.
type table struct {
	// ledgers holds entries in index order. A slice only ever grows in place, so readers may keep it.
	ledgers map[uint64][]Stored
	bytes   int64

	// These are set when the table is frozen: the last generation that it covers, and the count of the journal's
	// records up to the end of that generation.
	generation, records uint64
}

func newTable() *table { return &table{ledgers: map[uint64][]Stored{}} }

// cacheCharge is the memory that an entry takes in a table.
func cacheCharge(e entry.Entry) int64 { return int64(len(e)) + 64 }

func (t *table) add(ledger uint64, e Stored) {
	held := t.ledgers[ledger]
	if n := len(held); n == 0 || held[n-1].Index < e.Index {
		t.ledgers[ledger] = append(held, e)
	} else if i, found := searchIndex(held, e.Index); !found {
		t.ledgers[ledger] = slices.Insert(slices.Clip(held), i, e)
	} else {
		return
	}
	t.bytes += cacheCharge(e.Entry)
}

func (t *table) drop(ledger uint64) {
	for _, e := range t.ledgers[ledger] {
		t.bytes -= cacheCharge(e.Entry)
	}
	delete(t.ledgers, ledger)
}

func searchIndex(entries []Stored, index int64) (int, bool) {
	compare := func(e Stored, index int64) int { return cmp.Compare(e.Index, index) }
	return slices.BinarySearchFunc(entries, index, compare)
}

// between returns the entries with indexes from from up to, but not including, to.
func between(entries []Stored, from, to int64) []Stored {
	i, _ := searchIndex(entries, from)
	n, _ := searchIndex(entries[i:], to)
	return entries[i : i+n]
}

// cached returns a ledger's entries in the frozen table and in the active one.
func (s *Store) cached(ledger uint64) (tables [2][]Stored) {
	if s.frozen != nil {
		tables[0] = s.frozen.ledgers[ledger]
	}
	tables[1] = s.active.ledgers[ledger]
	return tables
}

func (s *Store) cachedBytes() int64 {
	if s.frozen != nil {
		return s.active.bytes + s.frozen.bytes
	}
	return s.active.bytes
}
