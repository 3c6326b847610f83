package idtable

import "math"

// Gap is the sequences from From up to To, for which a log has no messages.
type Gap struct{ From, To int64 }

// SetGaps gives the table the gaps that its log has now, in order. It returns the lowest sequence
// in them that was in no gap before, or the highest int64.
func (t *Table) SetGaps(gaps []Gap) (lostFrom int64) {
	known := t.gaps
	lostFrom = math.MaxInt64
	t.gaps = nil
	for _, g := range gaps {
		if g.From >= g.To {
			continue
		}
		firstNew := g.From
		if i, found := known.find(g.From); found {
			firstNew = known[i].last + 1
		}
		if firstNew < g.To {
			lostFrom = min(lostFrom, firstNew)
		}
		if n := len(t.gaps); n > 0 && g.From <= t.gaps[n-1].last+1 {
			t.gaps[n-1].last = max(t.gaps[n-1].last, g.To-1)
		} else {
			t.gaps = append(t.gaps, run{g.From, g.To - 1})
		}
	}
	return lostFrom
}

// ForgetFrom is for a log that has lost messages from a sequence on. Nothing says whose they were,
// so it forgets the ids of every name that has published since, and returns the number of those
// names. New clients still go on from the highest id.
func (t *Table) ForgetFrom(sequence int64) (forgot int) {
	for _, n := range t.names {
		if n.seen < sequence {
			continue
		}
		forgot++
		t.items -= n.items()
		n.loaded.keepLast(0)
		for _, p := range n.roles {
			p.ids, p.batches, p.chunks = idSet{}, nil, nil
			p.contents.keepLast(0)
		}
	}
	return forgot
}
