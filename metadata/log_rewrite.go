package metadata

import "slices"

const rewriteFeature = "rewriting ledgers"

// reservation is the ledger that a rewrite is filling. It is void once its log is gone or has another epoch.
type reservation struct {
	Log    LogRef `json:"log"`
	Epoch  uint64 `json:"epoch"`
	Token  uint64 `json:"token"`
	Ledger uint64 `json:"ledger"`
}

func (s *State) isVoid(r reservation) bool {
	_, epoch, err := s.log(r.Log)
	return err != nil || epoch != r.Epoch
}

func (s *State) reservationOf(ref LogRef) (reservation, bool) {
	for _, r := range s.cluster.Rewrites {
		if r.Log == ref && !s.isVoid(r) {
			return r, true
		}
	}
	return reservation{}, false
}

// endReservation drops a log's reservation, and all that are void.
func (s *State) endReservation(ref LogRef) {
	var kept []reservation
	for _, r := range s.cluster.Rewrites {
		if r.Log != ref && !s.isVoid(r) {
			kept = append(kept, r)
		}
	}
	s.cluster.Rewrites = kept
}

// reservedLedgers returns the ledgers that rewrites are filling.
func (s *State) reservedLedgers() (ids []uint64) {
	for _, r := range s.cluster.Rewrites {
		if !s.isVoid(r) {
			ids = append(ids, r.Ledger)
		}
	}
	return ids
}

// RewriteOf returns the ledger that is reserved for a rewrite of a log, and the token of its [ReserveRewrite].
func (s *State) RewriteOf(ref LogRef) (ledger, token uint64, found bool) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	r, found := s.reservationOf(ref)
	return r.Ledger, r.Token, found
}

// ReserveRewrite takes a ledger id for a rewrite, in place of the log's earlier reservation. Stores keep that ledger
// until the rewrite is committed or cancelled, or the epoch passes. A repeat changes nothing.
type ReserveRewrite struct {
	Log   LogRef `json:"log"`
	Epoch uint64 `json:"epoch"`
	// First is the first ledger to be replaced. A repeat that comes after the commit doesn't find it.
	First uint64 `json:"first"`
	Token uint64 `json:"token"`
}

func (ReserveRewrite) since() (version int, feature string) { return 2, rewriteFeature }

func (c ReserveRewrite) apply(s *State) error {
	return s.changeOwnLog(c.Log, c.Epoch, func(l *Log) error {
		if l.Ledger(c.First) == nil {
			return reject(Conflict, "ledger %d is gone", c.First)
		}
		if r, found := s.reservationOf(c.Log); !found || r.Token != c.Token {
			s.endReservation(c.Log)
			s.cluster.Ledger++
			s.cluster.Rewrites = append(s.cluster.Rewrites, reservation{c.Log, c.Epoch, c.Token, s.cluster.Ledger})
		}
		return nil
	})
}

// CancelRewrite gives up the reservation that has Token, if there is one.
type CancelRewrite struct {
	Log   LogRef `json:"log"`
	Token uint64 `json:"token"`
}

func (CancelRewrite) since() (version int, feature string) { return 2, rewriteFeature }

func (c CancelRewrite) apply(s *State) error {
	if r, found := s.reservationOf(c.Log); found && r.Token == c.Token {
		s.endReservation(c.Log)
	}
	return nil
}

// LedgerAt names a sealed ledger at one revision.
type LedgerAt struct {
	ID       uint64 `json:"id"`
	Revision uint64 `json:"revision,omitempty"`
}

// CommitRewrite puts the reserved ledger in the place of adjacent sealed ones, provided that each is still at its
// revision. The new ledger gets their bounds and their gaps, and is left for repair to check. A repeat is a
// conflict, so the proposer reads the outcome from the state.
type CommitRewrite struct {
	Log   LogRef     `json:"log"`
	Epoch uint64     `json:"epoch"`
	Old   []LedgerAt `json:"old"`
	// GapIndexes has, for each gap of the old ledgers, how many of the new ledger's entries come before it.
	GapIndexes []int64 `json:"gapIndexes,omitempty"`

	// Ledger is the reserved id. The other fields are those of [Ledger].
	Ledger      uint64   `json:"ledger"`
	Stores      []string `json:"stores"`
	WriteQuorum int      `json:"writeQuorum"`
	AckQuorum   int      `json:"ackQuorum"`
	Entries     int64    `json:"entries"`
	Bytes       int64    `json:"bytes"`
	Messages    int64    `json:"messages"`
}

func (CommitRewrite) since() (version int, feature string) { return 2, rewriteFeature }

func (c CommitRewrite) apply(s *State) error {
	return s.changeOwnLog(c.Log, c.Epoch, func(l *Log) error {
		if r, found := s.reservationOf(c.Log); !found || r.Ledger != c.Ledger {
			return reject(Conflict, "ledger %d is not reserved", c.Ledger)
		}
		start, err := l.findRun(c.Old)
		if err != nil {
			return err
		}
		end := start + len(c.Old)
		ledger, err := c.replacing(l.Ledgers[start:end])
		if err != nil {
			return err
		}
		// A node is removed once no ledger names it, and no ledger names one that holds only a reserved copy.
		for _, store := range c.Stores {
			if ledger.Entries > 0 && !s.isStaying(store) {
				return reject(Conflict, "store %s is leaving the cluster, or has left", store)
			}
		}
		l.Ledgers = slices.Concat(l.Ledgers[:start], []Ledger{ledger}, l.Ledgers[end:])
		s.endReservation(c.Log)
		return nil
	})
}

func (s *State) isStaying(store string) bool {
	for _, node := range s.nodes {
		if node.Store == store && node.State != Leaving {
			return true
		}
	}
	return false
}

// findRun returns the position of adjacent sealed ledgers that are unchanged.
func (l *Log) findRun(run []LedgerAt) (start int, err error) {
	if len(run) == 0 {
		return 0, reject(Invalid, "a rewrite names no ledger")
	}
	start = slices.IndexFunc(l.Ledgers, func(ledger Ledger) bool { return ledger.ID == run[0].ID })
	for i, want := range run {
		if start < 0 || start+i == len(l.Ledgers) {
			return 0, reject(Conflict, "ledger %d is gone", want.ID)
		}
		if ledger := &l.Ledgers[start+i]; ledger.ID != want.ID || !ledger.Sealed || ledger.Revision != want.Revision {
			return 0, reject(Conflict, "ledger %d has changed", want.ID)
		}
	}
	return start, nil
}

// replacing returns the new ledger.
func (c CommitRewrite) replacing(old []Ledger) (Ledger, error) {
	first, last := &old[0], &old[len(old)-1]
	ledger := Ledger{
		ID: c.Ledger, Stores: c.Stores, WriteQuorum: c.WriteQuorum, AckQuorum: c.AckQuorum,
		FirstSequence: first.FirstSequence, FirstTime: first.FirstTime,
		EndSequence: last.EndSequence, LastTime: last.LastTime,
		Sealed: true, Entries: c.Entries, Bytes: c.Bytes, Unchecked: c.Entries, Rewritten: true, Messages: c.Messages,
	}
	span := ledger.EndSequence - ledger.FirstSequence
	if min(c.Entries, c.Messages, c.Bytes) < 0 || max(c.Entries, c.Messages) > span {
		return ledger, reject(Invalid, "%d sequences can't hold %d entries of %d messages", span, c.Entries, c.Messages)
	}
	var gaps []Gap
	for i := range old {
		gaps = append(gaps, old[i].Lost...)
	}
	if len(gaps) != len(c.GapIndexes) || !slices.IsSorted(slices.Concat([]int64{0}, c.GapIndexes, []int64{c.Entries})) {
		return ledger, reject(Invalid, "a rewrite misplaces the gaps of its ledgers")
	}
	for i, index := range c.GapIndexes {
		gaps[i].FromIndex, gaps[i].ToIndex = index, index
	}
	ledger.lose(gaps...)
	return ledger, validateEnsemble(c.Stores, c.WriteQuorum, c.AckQuorum)
}
