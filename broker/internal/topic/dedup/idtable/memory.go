package idtable

const (
	// itemBytes is what a run or a checksum takes, with the spare room of its list.
	itemBytes = 20
	// producerBytes is what a producer takes besides its lists, its name and its role.
	producerBytes = 640

	// Shrink leaves a table this many runs and checksums, and this many more for each producer.
	guaranteedItems       = 2000
	guaranteedPerProducer = 4
)

// Bytes estimates the memory that the table takes.
func (t *Table) Bytes() int64 {
	return int64(t.items*itemBytes + t.producers*producerBytes + t.textBytes)
}

// CanShrink reports whether Shrink would forget anything.
func (t *Table) CanShrink() bool { return t.items > t.guaranteed() }

// Shrink forgets about a quarter of the runs and checksums, from the longest lists.
func (t *Table) Shrink() { t.shortenTo(max(t.items*3/4, t.guaranteed())) }

func (t *Table) guaranteed() int { return guaranteedItems + guaranteedPerProducer*t.producers }
