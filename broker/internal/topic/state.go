package topic

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/weir/weir/broker/internal/statelog"
	"github.com/weir/weir/broker/internal/strictjson"
)

// The kinds of record that the topic itself writes.
const (
	topicRecord        statelog.Kind = 'f' // the persistent state, as JSON
	subscriptionRecord statelog.Kind = 's' // the named subscription's settings, as JSON
	cursorRecord       statelog.Kind = 'c' // a snapshot or a delta of the named subscription's cursor
	removalRecord      statelog.Kind = 'r' // the named subscription is gone
)

// persistentState is the section for what the state log keeps about the topic as a whole.
type persistentState struct {
	ProducerEpoch uint64 `json:"producerEpoch,omitempty"`
	Terminated    bool   `json:"terminated,omitempty"`
	// Start is where an extension has moved the first sequence.
	Start int64 `json:"start,omitempty"`

	extra   Extra
	changed bool
	// durableStart is the Start that a crash would bring back.
	durableStart int64
}

func (p *persistentState) Encode(c *statelog.Commit, snapshot bool) func() {
	if !p.changed && !snapshot {
		return nil
	}
	p.changed = false
	c.Add(topicRecord, "", p.extra.encodeWith(p))
	start := p.Start
	return func() { p.durableStart = start }
}

func (p *persistentState) Apply(kind statelog.Kind, _ string, data []byte) error {
	if kind != topicRecord {
		return statelog.ErrUnknownKind
	}
	p.Reset()
	err := p.extra.decodeWith(data, p, "producerEpoch", "terminated", "start")
	p.durableStart = p.Start
	return err
}

func (p *persistentState) Reset() { *p = persistentState{} }
func (p *persistentState) Lost()  {}

// Extra returns an extension's fields in the topic's own record.
func (l *Locked) Extra() *Extra { return &l.persistent.extra }

// SaveState has the topic's own record written with the next commit.
func (l *Locked) SaveState() {
	l.persistent.changed = true
	l.State.Changed()
}

// StartAt makes a sequence the first that anyone can read, and acknowledges what lies below it for every
// subscription. It does nothing if the topic starts there or later already, or is held.
func (l *Locked) StartAt(sequence int64) (moved bool) {
	if first, _ := l.topic.View().Bounds(); sequence <= first || l.State.Held() {
		return false
	}
	l.topic.start.Store(sequence)
	l.persistent.Start = sequence
	l.SaveState()
	for s := range l.Subscriptions.All {
		s.ExpireBelow(sequence)
	}
	return true
}

// DurableStart returns the highest sequence given to StartAt that a crash would bring back.
func (l *Locked) DurableStart() int64 { return l.persistent.durableStart }

// Extra is the fields that one extension keeps in a JSON record of the topic's, where format 1 has them. A new
// feature keeps its state in a section of its own instead.
type Extra struct {
	// Fields points to the extension's struct, or is nil.
	Fields any
	// stored has the fields that were restored, until the extension claims them.
	stored map[string]json.RawMessage
}

// Claim decodes the restored fields into a struct, which is then written in their place. An extension does so in
// its Load. Fields that nobody claims fail the load.
func (x *Extra) Claim(fields any) error {
	stored := x.stored
	x.Fields, x.stored = fields, nil
	if len(stored) == 0 {
		return nil
	}
	return strictjson.Unmarshal(statelog.JSON(stored), fields)
}

// Unclaimed reports whether there are restored fields to claim.
func (x *Extra) Unclaimed() bool { return len(x.stored) > 0 }

// encodeWith returns one JSON object with the fields of own and then the extra ones.
func (x *Extra) encodeWith(own any) []byte {
	const emptyObject = len("{}")
	data, extra := statelog.JSON(own), statelog.JSON(x.Fields)
	switch {
	case x.Fields == nil || len(extra) == emptyObject:
		return data
	case len(data) == emptyObject:
		return extra
	}
	return slices.Concat(data[:len(data)-1], []byte(","), extra[1:])
}

// decodeWith decodes an object into own, whose fields have those names, and keeps the others.
func (x *Extra) decodeWith(data []byte, own any, names ...string) error {
	*x = Extra{}
	err := errors.Join(json.Unmarshal(data, own), json.Unmarshal(data, &x.stored))
	for _, name := range names {
		delete(x.stored, name)
	}
	if len(x.stored) == 0 {
		x.stored = nil
	}
	return err
}

func (l *Locked) checkExtras() error {
	extras := []*Extra{l.Extra()}
	for s := range l.Subscriptions.All {
		extras = append(extras, &s.Extra)
	}
	if i := slices.IndexFunc(extras, (*Extra).Unclaimed); i >= 0 {
		return fmt.Errorf("the fields %.300s are from a newer version of Weir", statelog.JSON(extras[i].stored))
	}
	return nil
}
