package plan

const (
	// FanOut is how many ledgers of one tier make one of the next. A log with fewer ledgers is never merged.
	FanOut = 4
	// spareLedgers is how many more ledgers than their bytes call for may lie among the full ones.
	spareLedgers = 8
)

// tier is 0 for a tiny ledger, and rises by one each time that the size grows by FanOut.
func (limits Limits) tier(l Ledger) (tier int) {
	for size := limits.Tiny; size <= l.Bytes; size *= FanOut {
		tier++
	}
	return tier
}

// merge returns a run of small neighbours that should become one ledger. All the ledgers are sealed.
func (limits Limits) merge(ledgers []Ledger) Step {
	if len(ledgers) < FanOut {
		return Step{}
	}
	// Only what follows the last full ledger can still gain neighbours.
	from := 0
	for i, l := range ledgers {
		if l.Bytes >= limits.Full {
			from = i + 1
		}
	}
	if step := limits.mergeAmongFull(ledgers[:from]); step.Action != Nothing {
		return step
	}
	// Each round takes the ledgers up to the last of the highest tier that is left.
	for from < len(ledgers) {
		top, count, to := -1, 0, from
		for i := from; i < len(ledgers); i++ {
			if tier := limits.tier(ledgers[i]); tier > top {
				top, count, to = tier, 1, i+1
			} else if tier == top {
				count, to = count+1, i+1
			}
		}
		if count >= FanOut {
			return limits.upToFull(ledgers, from, to)
		}
		// Smaller ledgers before the last of this tier would otherwise wait for it, however many they are.
		isLower := func(l Ledger) bool { return limits.tier(l) < top }
		if step := limits.firstRun(ledgers[:to], from, isLower); step.Action != Nothing {
			return step
		}
		from = to
	}
	return Step{}
}

// mergeAmongFull joins the ledgers that lie between full ones. A single one costs the copy of a full neighbour, so
// it stays until there are too many.
func (limits Limits) mergeAmongFull(ledgers []Ledger) Step {
	isSmall := func(l Ledger) bool { return l.Bytes < limits.Full }
	if step := limits.firstRun(ledgers, 0, isSmall); step.Action != Nothing {
		return step
	}
	pair := func(i int) int64 { return ledgers[i].Bytes + ledgers[i+1].Bytes }
	var bytes int64
	smallest := 0
	for i, l := range ledgers {
		bytes += l.Bytes
		if i+1 < len(ledgers) && pair(i) < pair(smallest) {
			smallest = i
		}
	}
	if int64(len(ledgers)) <= bytes/limits.Full+spareLedgers {
		return Step{}
	}
	return Step{Rewrite, smallest, smallest + 2}
}

// firstRun merges the first two or more neighbours, from an index on, that all pass a test.
func (limits Limits) firstRun(ledgers []Ledger, from int, test func(Ledger) bool) Step {
	for from < len(ledgers) {
		to := from
		for to < len(ledgers) && test(ledgers[to]) {
			to++
		}
		if to-from >= 2 {
			return limits.upToFull(ledgers, from, to)
		}
		from = to + 1
	}
	return Step{}
}

// maxRun bounds the ledgers that one rewrite names, and so the size of its commands.
const maxRun = 1024

// upToFull merges as many of the ledgers [from, to) as make a full one. None of them is full itself.
func (limits Limits) upToFull(ledgers []Ledger, from, to int) Step {
	step := Step{Rewrite, from, from}
	for bytes := int64(0); step.To < min(to, from+maxRun) && bytes < limits.Full; step.To++ {
		bytes += ledgers[step.To].Bytes
	}
	return step
}
