package ledger

import (
	"slices"

	"github.com/weir/weir/metadata"
)

// MaxLedgerBytes returns the size at which a message log's ledger is sealed.
func (m *Manager) MaxLedgerBytes() int64 { return m.cfg.MaxLedgerBytes }

// List is the ledgers of a log, which tell its size without a read.
type List []metadata.Ledger

// BytesFrom estimates the size of the log from a sequence on. It is exact but within the one
// ledger that holds the sequence, whose messages it takes to be of one size.
func (ledgers List) BytesFrom(sequence int64) (bytes int64) {
	for _, l := range ledgers {
		if start, end := filledStart(l), FilledEnd(l); sequence <= start {
			bytes += l.Bytes
		} else if sequence < end {
			bytes += int64(float64(l.Bytes) * float64(end-sequence) / float64(end-start))
		}
	}
	return bytes
}

// StartOfLast is the inverse of BytesFrom: it returns the sequence from which the log has the given size.
func (ledgers List) StartOfLast(bytes int64) (sequence int64) {
	for _, l := range slices.Backward(ledgers) {
		if end := FilledEnd(l); l.Bytes > bytes {
			return end - int64(float64(end-filledStart(l))*float64(bytes)/float64(l.Bytes))
		}
		bytes, sequence = bytes-l.Bytes, l.FirstSequence
	}
	return sequence
}

// StoredMessages returns how many messages a ledger has the content of. Metadata doesn't know that of an open
// ledger, so that one must come from [Log.Ledgers]. It is an upper bound after a loss in a ledger that
// skips sequences, and after the takeover of a ledger of copies.
func StoredMessages(l metadata.Ledger) int64 {
	messages := max(l.EndSequence-l.FirstSequence, 0)
	for _, gap := range l.Lost {
		messages -= gap.ToSequence - gap.FromSequence
	}
	if l.Rewritten || l.Messages > 0 {
		return min(messages, l.Messages)
	}
	return messages
}

// filledStart is where a ledger's bytes are taken to start. As a rule a rewrite has dropped the oldest messages.
func filledStart(l metadata.Ledger) int64 {
	if l.Rewritten || l.Messages > 0 {
		return max(l.FirstSequence, FilledEnd(l)-l.Messages)
	}
	return l.FirstSequence
}

// FilledEnd is where a ledger's bytes end. Sequences that were skipped after them take no room.
func FilledEnd(l metadata.Ledger) int64 {
	if n := len(l.Lost); n > 0 && l.Lost[n-1].ToSequence == l.EndSequence {
		return l.Lost[n-1].FromSequence
	}
	return l.EndSequence
}
