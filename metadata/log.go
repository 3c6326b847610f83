package metadata

import (
	"cmp"
	"slices"
)

// LogKind tells a topic's two logs apart.
type LogKind string

// The logs of a topic.
const (
	MessageLog LogKind = "messages"
	StateLog   LogKind = "state"
)

// LogRef names one log of one incarnation of a topic.
type LogRef struct {
	Topic       string  `json:"topic"`
	Incarnation uint64  `json:"incarnation"`
	Kind        LogKind `json:"kind"`
}

func (r LogRef) String() string { return "the " + string(r.Kind) + " log of " + r.Topic }

// Log is a list of ledgers whose sequences follow on from each other. Only the last may be open.
type Log struct {
	Ledgers []Ledger `json:"ledgers,omitempty"`
	// Next is the sequence after the last sealed ledger, and LastTime the time of the last
	// sealed entry. They stay when every ledger has been trimmed.
	Next     int64 `json:"next,omitempty"`
	LastTime int64 `json:"lastTime,omitempty"`
	// Version rises whenever a ledger is opened or sealed.
	Version uint64 `json:"version,omitempty"`
	// Token is the token of the last roll or reservation. Its proposer recognises its own command by it.
	Token uint64 `json:"token,omitempty"`
	// Pending is the ledger that a takeover is filling, or 0.
	Pending uint64 `json:"pending,omitempty"`
	// Skip is how many sequences to skip once the open ledger is sealed.
	Skip int64 `json:"skip,omitempty"`
}

// Open returns the open ledger, or nil.
func (l Log) Open() *Ledger {
	if n := len(l.Ledgers); n > 0 && !l.Ledgers[n-1].Sealed {
		return &l.Ledgers[n-1]
	}
	return nil
}

// Ledger returns the ledger of that id, or nil.
func (l Log) Ledger(id uint64) *Ledger {
	if i := slices.IndexFunc(l.Ledgers, func(ledger Ledger) bool { return ledger.ID == id }); i >= 0 {
		return &l.Ledgers[i]
	}
	return nil
}

// Ledger is a run of a log's entries, written by one owner to one ensemble.
type Ledger struct {
	ID uint64 `json:"id"`
	// Stores are the identities of the ensemble. Entry i is on WriteQuorum of them, in order
	// from the one at i modulo their number.
	Stores      []string `json:"stores"`
	WriteQuorum int      `json:"writeQuorum"`
	AckQuorum   int      `json:"ackQuorum"`
	// FirstSequence and FirstTime are those of the first entry. Times are Unix nanoseconds.
	FirstSequence int64 `json:"firstSequence"`
	FirstTime     int64 `json:"firstTime"`
	// Suspect says that any of the copies may be damaged.
	Suspect bool `json:"suspect,omitempty"`
	// Copied says that the entries are copies, with the sequences and times that they have in another log. They may
	// skip sequences, from FirstSequence on. It needs version 2.
	Copied bool `json:"copied,omitempty"`

	// The rest is set when the ledger is sealed.
	Sealed      bool  `json:"sealed,omitempty"`
	Entries     int64 `json:"entries,omitempty"`
	Bytes       int64 `json:"bytes,omitempty"`
	EndSequence int64 `json:"endSequence,omitempty"`
	LastTime    int64 `json:"lastTime,omitempty"`
	// Unchecked is how many of the last entries may not have reached all of their stores.
	Unchecked int64 `json:"unchecked,omitempty"`
	// Lost is the sequences that were skipped, in order: for an accepted loss, a recovery or a torn end.
	Lost []Gap `json:"lost,omitempty"`
	// Revision rises with each repair and each accepted loss.
	Revision uint64 `json:"revision,omitempty"`
	// Rewritten says that the ledger holds what survived of others. Its entries may skip sequences, and it may have
	// none. Its sequences and times are those of the ledgers that it replaced, whatever its entries' are.
	Rewritten bool `json:"rewritten,omitempty"`
	// Messages is how many messages still had their content when the ledger was rewritten. In a Copied ledger it
	// is the number of messages, or 0 if a takeover has sealed the ledger.
	Messages int64 `json:"messages,omitempty"`
}

// Skips reports whether the ledger's entries may skip sequences.
func (l *Ledger) Skips() bool { return l.Rewritten || l.Copied }

// Gap is a run of a ledger's entries of which no copy is left, and the sequences skipped for them.
type Gap struct {
	FromIndex    int64 `json:"fromIndex"`
	ToIndex      int64 `json:"toIndex"`
	FromSequence int64 `json:"fromSequence"`
	ToSequence   int64 `json:"toSequence"`
}

// Seal is the final extent of a ledger. Its fields are those of [Ledger].
type Seal struct {
	Ledger      uint64 `json:"ledger"`
	Entries     int64  `json:"entries"`
	Bytes       int64  `json:"bytes"`
	EndSequence int64  `json:"endSequence"`
	LastTime    int64  `json:"lastTime"`
	Unchecked   int64  `json:"unchecked,omitempty"`
	Messages    int64  `json:"messages,omitempty"`
}

// Opening is the start of a ledger. Its fields are those of [Ledger].
type Opening struct {
	Stores      []string `json:"stores"`
	WriteQuorum int      `json:"writeQuorum"`
	AckQuorum   int      `json:"ackQuorum"`
	FirstTime   int64    `json:"firstTime"`
	Copied      bool     `json:"copied,omitempty"`
}

// Log returns one of a topic's logs.
func (t *Topic) Log(kind LogKind) Log { return *t.log(kind) }

func (t *Topic) log(kind LogKind) *Log {
	if kind == StateLog {
		return &t.State
	}
	return &t.Messages
}

// Log returns a log and the epoch of its bundle. The error is a [NotFound] rejection.
func (s *State) Log(ref LogRef) (log Log, epoch uint64, err error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.log(ref)
}

func (s *State) log(ref LogRef) (Log, uint64, error) {
	topic := s.topics[ref.Topic]
	if topic == nil || topic.Incarnation != ref.Incarnation || (ref.Kind != MessageLog && ref.Kind != StateLog) {
		return Log{}, 0, reject(NotFound, "%s does not exist", ref)
	}
	bundle, _ := s.bundleOf(ref.Topic)
	return topic.Log(ref.Kind), bundle.Epoch, nil
}

// LedgerHolders returns the topics that have ledgers, in no order, and the id that the next
// ledger will get. Both are read at the same moment, so a lower id that none of the topics lists or has pending
// will never be in use again, unless a rewrite has reserved it. [Changes] lists those.
func (s *State) LedgerHolders() (topics []*Topic, nextLedger uint64) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	topics = s.topicsWhere(func(t *Topic) bool { return len(t.Messages.Ledgers)+len(t.State.Ledgers) > 0 })
	return topics, s.cluster.Ledger + 1
}

// emptyLedger returns a sealed ledger without entries that starts where the log ends. A gap can be recorded in it.
func (l *Log) emptyLedger(id uint64) Ledger {
	return Ledger{
		ID: id, Sealed: true, FirstSequence: l.Next, EndSequence: l.Next, FirstTime: l.LastTime, LastTime: l.LastTime,
	}
}

// skip makes the sequences to be skipped a gap at the end of the last ledger.
func (l *Log) skip() {
	l.Next, l.Skip = l.Next+l.Skip, 0
	if len(l.Ledgers) == 0 {
		return
	}
	last := &l.Ledgers[len(l.Ledgers)-1]
	last.lose(Gap{FromIndex: last.Entries, ToIndex: last.Entries, FromSequence: last.EndSequence, ToSequence: l.Next})
	last.EndSequence = l.Next
}

// lose adds gaps to a ledger, and joins those that touch.
func (l *Ledger) lose(gaps ...Gap) {
	gaps = slices.Concat(l.Lost, gaps)
	slices.SortFunc(gaps, func(a, b Gap) int {
		return cmp.Or(cmp.Compare(a.FromSequence, b.FromSequence), cmp.Compare(a.FromIndex, b.FromIndex))
	})
	l.Lost = nil
	for _, gap := range gaps {
		if n := len(l.Lost); n > 0 && gap.FromSequence <= l.Lost[n-1].ToSequence {
			last := &l.Lost[n-1]
			last.ToIndex, last.ToSequence = max(last.ToIndex, gap.ToIndex), max(last.ToSequence, gap.ToSequence)
		} else {
			l.Lost = append(l.Lost, gap)
		}
	}
}

// seal ends the open ledger, and drops it if it covers no sequence. version is the cluster version.
func (l *Log) seal(seal Seal, version int) error {
	ledger := l.Open()
	switch {
	case ledger == nil || ledger.ID != seal.Ledger:
		return reject(Conflict, "ledger %d is not open", seal.Ledger)
	case seal.Entries < 0 || seal.EndSequence-ledger.FirstSequence < seal.Entries ||
		seal.Unchecked < 0 || seal.Unchecked > seal.Entries:
		return reject(Invalid, "ledger %d can't end at sequence %d with %d entries",
			ledger.ID, seal.EndSequence, seal.Entries)
	}
	ledger.Sealed, ledger.Entries, ledger.Bytes, ledger.Unchecked = true, seal.Entries, seal.Bytes, seal.Unchecked
	ledger.EndSequence, ledger.LastTime = seal.EndSequence, max(seal.LastTime, l.LastTime)
	ledger.Messages = seal.Messages
	if version >= 2 && seal.Entries > 0 && seal.LastTime >= ledger.FirstTime {
		ledger.LastTime = seal.LastTime // An earlier ledger may have been written while a clock was far ahead.
	}
	l.Next, l.LastTime, l.Pending = ledger.EndSequence, ledger.LastTime, 0
	l.Version++
	if ledger.EndSequence == ledger.FirstSequence {
		l.Ledgers = l.Ledgers[:len(l.Ledgers)-1]
	}
	return nil
}

// sealAndSkip is seal, with the sequences from the seal's end up to next as a gap. The ledger stays to
// record that gap even if it has no entry.
func (l *Log) sealAndSkip(seal Seal, next int64, version int) error {
	gap := Gap{FromIndex: seal.Entries, ToIndex: seal.Entries, FromSequence: seal.EndSequence, ToSequence: next}
	ledger := l.Open()
	if ledger == nil || next <= seal.EndSequence {
		return l.seal(seal, version)
	}
	seal.EndSequence, seal.LastTime = next, cmp.Or(seal.LastTime, ledger.FirstTime)
	if err := l.seal(seal, version); err != nil {
		return err
	}
	ledger.lose(gap)
	return nil
}

func (l *Log) open(id uint64, o Opening) error {
	if ledger := l.Open(); ledger != nil {
		return reject(Conflict, "ledger %d is still open", ledger.ID)
	}
	if err := validateEnsemble(o.Stores, o.WriteQuorum, o.AckQuorum); err != nil {
		return err
	}
	l.Ledgers = append(l.Ledgers, Ledger{ID: id, Stores: o.Stores, WriteQuorum: o.WriteQuorum, AckQuorum: o.AckQuorum,
		FirstSequence: l.Next, FirstTime: o.FirstTime, Copied: o.Copied})
	l.Version++
	return nil
}

func validateEnsemble(stores []string, writeQuorum, ackQuorum int) error {
	if len(slices.Compact(slices.Sorted(slices.Values(stores)))) != len(stores) {
		return reject(Invalid, "an ensemble names a store twice")
	}
	return Replication{Ensemble: len(stores), WriteQuorum: writeQuorum, AckQuorum: ackQuorum}.Validate()
}

func (l *Log) sealedAt(id, revision uint64) (*Ledger, error) {
	switch ledger := l.Ledger(id); {
	case ledger == nil:
		return nil, reject(NotFound, "ledger %d does not exist", id)
	case !ledger.Sealed || ledger.Revision != revision:
		return nil, reject(Conflict, "ledger %d has changed", id)
	default:
		return ledger, nil
	}
}
