package metadata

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

// Log is a list of ledgers, of which only the last may be open.
type Log struct {
	Ledgers []Ledger `json:"ledgers,omitempty"`
	// Next is the sequence after the last sealed ledger. It stays when all is trimmed.
	Next int64 `json:"next,omitempty"`
}

// Ledger is a run of a log's entries, written by one owner to one ensemble.
type Ledger struct {
	ID uint64 `json:"id"`
	// Stores are the identities of the ensemble.
	Stores      []string `json:"stores"`
	WriteQuorum int      `json:"writeQuorum"`
	AckQuorum   int      `json:"ackQuorum"`
	// FirstSequence and FirstTime are those of the first entry. Times are Unix nanoseconds.
	FirstSequence int64 `json:"firstSequence"`
	FirstTime     int64 `json:"firstTime"`

	// The rest is set when the ledger is sealed.
	Sealed      bool  `json:"sealed,omitempty"`
	Entries     int64 `json:"entries,omitempty"`
	Bytes       int64 `json:"bytes,omitempty"`
	EndSequence int64 `json:"endSequence,omitempty"`
	LastTime    int64 `json:"lastTime,omitempty"`
}

var logCommands = []Command{}
