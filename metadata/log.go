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

// Log is a list of ledgers whose sequences adjoin. Only the last may be open.
type Log struct {
	Ledgers []Ledger `json:"ledgers,omitempty"`
	// Next is the sequence after the last sealed ledger, and LastTime the time of the last
	// sealed entry. They stay when all is trimmed.
	Next     int64 `json:"next,omitempty"`
	LastTime int64 `json:"lastTime,omitempty"`
	// Version rises whenever a ledger is opened or sealed.
	Version uint64 `json:"version,omitempty"`
	// Token is that of the last roll or reservation, by which its proposer knows it.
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
	if i := slices.IndexFunc(l.Ledgers, func(g Ledger) bool { return g.ID == id }); i >= 0 {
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

	// The rest is set when the ledger is sealed.
	Sealed      bool  `json:"sealed,omitempty"`
	Entries     int64 `json:"entries,omitempty"`
	Bytes       int64 `json:"bytes,omitempty"`
	EndSequence int64 `json:"endSequence,omitempty"`
	LastTime    int64 `json:"lastTime,omitempty"`
	// Unchecked is how many of the last entries may not have reached all of their stores.
	Unchecked int64 `json:"unchecked,omitempty"`
	// Lost is what an operator has given up, in order.
	Lost []Gap `json:"lost,omitempty"`
	// Revision rises with each repair and each accepted loss.
	Revision uint64 `json:"revision,omitempty"`
}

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
}

// Opening is the start of a ledger. Its fields are those of [Ledger].
type Opening struct {
	Stores      []string `json:"stores"`
	WriteQuorum int      `json:"writeQuorum"`
	AckQuorum   int      `json:"ackQuorum"`
	FirstTime   int64    `json:"firstTime"`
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
// ledger will get. Both are of one moment: a lower id that none of them lists or has pending
// is dead for ever.
func (s *State) LedgerHolders() (topics []*Topic, nextLedger uint64) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for _, topic := range s.topics {
		if len(topic.Messages.Ledgers)+len(topic.State.Ledgers) > 0 {
			topics = append(topics, topic)
		}
	}
	return topics, s.cluster.Ledger + 1
}

func (s *State) lastLedger() uint64 {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.cluster.Ledger
}

// changeLog lets change work on a copy of a log, which replaces the log unless change fails.
func (s *State) changeLog(ref LogRef, change func(*Log) error) error {
	log, _, err := s.log(ref)
	if err != nil {
		return err
	}
	log.Ledgers = slices.Clone(log.Ledgers)
	if err := change(&log); err != nil {
		return err
	}
	if log.Skip > 0 && log.Open() == nil {
		log.skip()
	}
	*edit(s.topics, ref.Topic).log(ref.Kind) = log
	return nil
}

// unseenSequences is how many sequences a lost majority may have used without this replica's knowledge.
const unseenSequences = 1 << 30

// skipSequences makes every message log go on far ahead of all that it holds.
func (s *State) skipSequences() {
	for _, t := range sortedValues(s.topics) {
		_ = s.changeLog(LogRef{t.Name, t.Incarnation, MessageLog}, func(l *Log) error { // the log exists
			l.Skip += unseenSequences
			return nil
		})
	}
}

// skip makes the sequences to be skipped a gap at the end of the last ledger.
func (l *Log) skip() {
	l.Next, l.Skip = l.Next+l.Skip, 0
	if len(l.Ledgers) == 0 {
		return
	}
	g := &l.Ledgers[len(l.Ledgers)-1]
	g.lose(Gap{FromIndex: g.Entries, ToIndex: g.Entries, FromSequence: g.EndSequence, ToSequence: l.Next})
	g.EndSequence = l.Next
}

// lose adds gaps to a ledger, and joins those that touch.
func (g *Ledger) lose(gaps ...Gap) {
	gaps = slices.Concat(g.Lost, gaps)
	slices.SortFunc(gaps, func(a, b Gap) int {
		return cmp.Or(cmp.Compare(a.FromSequence, b.FromSequence), cmp.Compare(a.FromIndex, b.FromIndex))
	})
	g.Lost = nil
	for _, gap := range gaps {
		if n := len(g.Lost); n > 0 && gap.FromSequence <= g.Lost[n-1].ToSequence {
			last := &g.Lost[n-1]
			last.ToIndex, last.ToSequence = max(last.ToIndex, gap.ToIndex), max(last.ToSequence, gap.ToSequence)
		} else {
			g.Lost = append(g.Lost, gap)
		}
	}
}

// changeOwnLog is changeLog for the owner of the log's bundle.
func (s *State) changeOwnLog(ref LogRef, epoch uint64, change func(*Log) error) error {
	if _, current, err := s.log(ref); err == nil && current != epoch {
		return reject(Superseded, "%s is at epoch %d, not %d", ref, current, epoch)
	}
	return s.changeLog(ref, change)
}

// seal ends the open ledger, and drops it if it takes no sequence.
func (l *Log) seal(seal Seal) error {
	g := l.Open()
	switch {
	case g == nil || g.ID != seal.Ledger:
		return reject(Conflict, "ledger %d is not open", seal.Ledger)
	case seal.Entries < 0 || seal.EndSequence-g.FirstSequence < seal.Entries || seal.Unchecked < 0 || seal.Unchecked > seal.Entries:
		return reject(Invalid, "ledger %d can't end at sequence %d with %d entries", g.ID, seal.EndSequence, seal.Entries)
	}
	g.Sealed, g.Entries, g.Bytes, g.Unchecked = true, seal.Entries, seal.Bytes, seal.Unchecked
	g.EndSequence, g.LastTime = seal.EndSequence, max(seal.LastTime, l.LastTime)
	l.Next, l.LastTime, l.Pending = g.EndSequence, g.LastTime, 0
	l.Version++
	if g.EndSequence == g.FirstSequence {
		l.Ledgers = l.Ledgers[:len(l.Ledgers)-1]
	}
	return nil
}

func (l *Log) open(id uint64, o Opening) error {
	if g := l.Open(); g != nil {
		return reject(Conflict, "ledger %d is still open", g.ID)
	}
	if err := validateEnsemble(o.Stores, o.WriteQuorum, o.AckQuorum); err != nil {
		return err
	}
	l.Ledgers = append(l.Ledgers, Ledger{ID: id, Stores: o.Stores, WriteQuorum: o.WriteQuorum, AckQuorum: o.AckQuorum,
		FirstSequence: l.Next, FirstTime: o.FirstTime})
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
	switch g := l.Ledger(id); {
	case g == nil:
		return nil, reject(NotFound, "ledger %d does not exist", id)
	case !g.Sealed || g.Revision != revision:
		return nil, reject(Conflict, "ledger %d has changed", id)
	default:
		return g, nil
	}
}

var logCommands = []Command{RollLog{}, ReserveLedger{}, CommitTakeover{}, TrimLog{}, SuspectLedger{}, RepairLedger{}, AcceptLoss{}}

// RollLog is a writer's step: it seals the open ledger, opens the next, or both, provided that
// the log is still at Version. Repeating it before the log moves on succeeds and changes nothing.
type RollLog struct {
	Log     LogRef `json:"log"`
	Epoch   uint64 `json:"epoch"`
	Version uint64 `json:"version"`
	// Token is random, and the same in every repeat.
	Token uint64   `json:"token"`
	Seal  *Seal    `json:"seal,omitempty"`
	Open  *Opening `json:"open,omitempty"`
}

// Applied reports whether this roll is the last thing that opened or sealed a ledger of log.
func (c RollLog) Applied(log Log) bool { return log.Token == c.Token && log.Version > c.Version }

func (c RollLog) apply(s *State) error {
	return s.changeOwnLog(c.Log, c.Epoch, func(l *Log) error {
		if c.Applied(*l) {
			return nil
		}
		if l.Version != c.Version {
			return reject(Conflict, "%s has another writer", c.Log)
		}
		l.Token = c.Token
		if c.Seal != nil {
			if err := l.seal(*c.Seal); err != nil {
				return err
			}
		}
		if c.Open != nil {
			if err := l.open(s.cluster.Ledger+1, *c.Open); err != nil {
				return err
			}
			s.cluster.Ledger++
		}
		return nil
	})
}

// ReserveLedger takes a ledger id for the entries that a takeover found in the open ledger, and
// lists it as pending in place of any earlier one. The id is the proposer's while the log has its Token.
type ReserveLedger struct {
	Log   LogRef `json:"log"`
	Epoch uint64 `json:"epoch"`
	Open  uint64 `json:"open"`
	Token uint64 `json:"token"`
}

func (c ReserveLedger) apply(s *State) error {
	return s.changeOwnLog(c.Log, c.Epoch, func(l *Log) error {
		if g := l.Open(); g == nil || g.ID != c.Open {
			return reject(Conflict, "ledger %d is not open", c.Open)
		}
		if l.Token != c.Token {
			s.cluster.Ledger++
			l.Pending, l.Token = s.cluster.Ledger, c.Token
		}
		return nil
	})
}

// CommitTakeover seals the open ledger and adds the pending one, if the takeover filled one.
// A repeat is a conflict, so the proposer reads the outcome from the state.
type CommitTakeover struct {
	Log       LogRef     `json:"log"`
	Epoch     uint64     `json:"epoch"`
	Seal      Seal       `json:"seal"`
	Recovered *Recovered `json:"recovered,omitempty"`
}

// Recovered is a pending ledger that has been filled.
type Recovered struct {
	Opening Opening `json:"opening"`
	Seal    Seal    `json:"seal"`
}

func (c CommitTakeover) apply(s *State) error {
	return s.changeOwnLog(c.Log, c.Epoch, func(l *Log) error {
		r := c.Recovered
		if r != nil && (l.Pending == 0 || l.Pending != r.Seal.Ledger) {
			return reject(Conflict, "ledger %d is not pending", r.Seal.Ledger)
		}
		l.Token = 0
		if err := l.seal(c.Seal); err != nil || r == nil {
			return err
		}
		if err := l.open(r.Seal.Ledger, r.Opening); err != nil {
			return err
		}
		return l.seal(r.Seal)
	})
}

// TrimLog drops the sealed ledgers that hold no sequence at or above Below.
type TrimLog struct {
	Log   LogRef `json:"log"`
	Epoch uint64 `json:"epoch"`
	Below int64  `json:"below"`
}

func (c TrimLog) apply(s *State) error {
	return s.changeOwnLog(c.Log, c.Epoch, func(l *Log) error {
		l.Ledgers = slices.DeleteFunc(l.Ledgers, func(g Ledger) bool { return g.Sealed && g.EndSequence <= c.Below })
		return nil
	})
}

// SuspectLedger asks for a ledger to be sealed, if it is open, and for all its copies to be checked.
type SuspectLedger struct {
	Log    LogRef `json:"log"`
	Ledger uint64 `json:"ledger"`
}

func (c SuspectLedger) apply(s *State) error {
	return s.changeLog(c.Log, func(l *Log) error {
		if g := l.Ledger(c.Ledger); g != nil && !g.Suspect {
			g.Suspect = true
			if g.Sealed {
				g.Revision++ // a repair under way may not be checking all of it
			}
		}
		return nil
	})
}

// RepairLedger records that Stores hold every copy of a sealed ledger, provided that it is still at Revision.
type RepairLedger struct {
	Log         LogRef   `json:"log"`
	Ledger      uint64   `json:"ledger"`
	Revision    uint64   `json:"revision"`
	Stores      []string `json:"stores"`
	WriteQuorum int      `json:"writeQuorum"`
}

func (c RepairLedger) apply(s *State) error {
	return s.changeLog(c.Log, func(l *Log) error {
		g, err := l.sealedAt(c.Ledger, c.Revision)
		if err != nil {
			return err
		}
		g.Stores, g.WriteQuorum, g.AckQuorum = c.Stores, c.WriteQuorum, min(g.AckQuorum, c.WriteQuorum)
		g.Suspect, g.Unchecked = false, 0
		g.Revision++
		return validateEnsemble(g.Stores, g.WriteQuorum, g.AckQuorum)
	})
}

// AcceptLoss gives up entries of a ledger that is still at Revision. Lost adds to what was given
// up before. Seal is for an open ledger that no takeover can end.
type AcceptLoss struct {
	Log      LogRef `json:"log"`
	Epoch    uint64 `json:"epoch"`
	Ledger   uint64 `json:"ledger"`
	Revision uint64 `json:"revision"`
	Seal     *Seal  `json:"seal,omitempty"`
	Lost     []Gap  `json:"lost"`
}

func (c AcceptLoss) apply(s *State) error {
	return s.changeOwnLog(c.Log, c.Epoch, func(l *Log) error {
		if c.Seal != nil {
			l.Token = 0
			if err := l.seal(*c.Seal); err != nil {
				return err
			}
		}
		g, err := l.sealedAt(c.Ledger, c.Revision)
		if err != nil {
			return err
		}
		g.lose(c.Lost...)
		g.Suspect = true
		g.Revision++
		return nil
	})
}
