package dispatcher

import "math"

const (
	// initialAverage keeps the first read small until the size of entries is known.
	initialAverage = 1000
	// sampleWeight is the share of the newest sample in the average.
	sampleWeight = 0.1
	// maxReplayGap is the number of unwanted entries that a read for redelivery steps over
	// to reach the next wanted one. Past it, a second read is cheaper.
	maxReplayGap = 8
)

// average is a moving average of messages per entry. Each Dispatch gives it one sample.
type average struct {
	value             float64 // 0 until the first sample
	messages, entries int64   // the sample being gathered
}

func (a *average) get() float64 {
	if a.value == 0 {
		return initialAverage
	}
	return a.value
}

func (a *average) note(messages int64) {
	a.messages += messages
	a.entries++
}

func (a *average) fold() {
	if a.entries == 0 {
		return
	}
	sample := float64(a.messages) / float64(a.entries)
	if a.value == 0 {
		a.value = sample
	}
	a.value += sampleWeight * (sample - a.value)
	a.messages, a.entries = 0, 0
}

// entriesFor estimates how many entries hold the given number of messages.
func (d *Dispatcher) entriesFor(messages int64, a *average) int {
	entries := float64(messages)
	if !d.config.ImpreciseReads {
		entries = math.Ceil(entries / a.get())
	}
	return int(min(entries, float64(d.config.maxReadEntries)))
}

// freshRead returns a read of about the given number of entries that were never handed out.
func (d *Dispatcher) freshRead(entries int, end int64) (Read, bool) {
	from := d.Position()
	if entries <= 0 || from >= end {
		return Read{}, false
	}
	// An entry takes at least one sequence.
	entries = int(min(int64(max(entries, d.minReadEntries)), end-from))
	return Read{From: from, MaxEntries: min(entries, d.config.maxReadEntries)}, true
}

// replayRead returns a read that starts at the head of a queue of sequences. It covers at most the given number of
// the entries that hold those sequences.
func (d *Dispatcher) replayRead(queue *seqSet, entries int) Read {
	from, _ := queue.next(0)
	read := Read{From: from, MaxEntries: 1}
	for seq := from; entries > 1; entries-- {
		end, known := d.bounds.endOf(seq)
		next, ok := queue.next(end)
		if !known || !ok {
			break
		}
		step := max(d.bounds.countUpTo(end, next+1, maxReplayGap+1), 1)
		if step > maxReplayGap+1 || read.MaxEntries+int(step) > d.config.maxReadEntries {
			break
		}
		read.MaxEntries += int(step)
		seq = next
	}
	return read
}
