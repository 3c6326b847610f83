package idtable

import "math"

// Gap is the sequences from From up to To, for which a log has no messages.
type Gap struct{ From, To int64 }

// SetGaps gives the table the gaps that its log has now, in order. It returns the lowest sequence that is in a
// gap now and was not before, or math.MaxInt64 if there is none.
func (t *Table) SetGaps(gaps []Gap) (lostFrom int64) {
	known := t.gaps
	lostFrom = math.MaxInt64
	t.gaps = nil
	for _, gap := range gaps {
		if gap.From >= gap.To {
			continue
		}
		firstNew := gap.From
		if i, found := known.find(gap.From); found {
			firstNew = known[i].last + 1
		}
		if firstNew < gap.To {
			lostFrom = min(lostFrom, firstNew)
		}
		if n := len(t.gaps); n > 0 && gap.From <= t.gaps[n-1].last+1 {
			t.gaps[n-1].last = max(t.gaps[n-1].last, gap.To-1)
		} else {
			t.gaps = append(t.gaps, run{gap.From, gap.To - 1})
		}
	}
	return lostFrom
}

// ForgetFrom is called when the log has lost messages from a sequence on. The table can't tell whose they were,
// so it forgets the ids of every name that has published since, and returns the number of those names. New
// clients still go on from the highest id.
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
