package history

import (
	"fmt"
	"slices"
	"time"
)

// Table is what a compacted reader made of a topic, from its start to its last id. Each key has one sender.
type Table struct {
	Topic string        `json:"topic"`
	From  time.Duration `json:"from"`
	To    time.Duration `json:"to"`
	// Values has the number of each key's last message, unless that was a tombstone. Messages counts all that came.
	Values   map[string]int `json:"values"`
	Messages int            `json:"messages"`
	// Final says that all of the topic was compacted before, and that no fault was in effect.
	Final bool `json:"final,omitempty"`
}

// Table records what a compacted reader has read.
func (r *Recorder) Table(t Table) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.history.Tables = append(r.history.Tables, t)
}

func (c *checker) tables(r *Result) {
	type topicKey struct{ topic, key string }
	var keys []topicKey
	writes := map[topicKey][]*Publish{}
	for i, p := range c.Publishes {
		k := topicKey{p.Topic, p.Key}
		if p.Key != "" && writes[k] == nil {
			keys = append(keys, k)
		}
		writes[k] = append(writes[k], &c.Publishes[i])
	}
	for _, t := range c.Tables {
		known := 0
		for _, k := range keys {
			if k.topic != t.Topic {
				continue
			}
			number, has := t.Values[k.key]
			if has {
				known++
			}
			r.expect(t.allows(writes[k], number, has), func() string {
				if has {
					return fmt.Sprintf("the table of %s from %v has message %d for key %s",
						t.Topic, t.From, number, k.key)
				}
				return fmt.Sprintf("the table of %s from %v lacks key %s", t.Topic, t.From, k.key)
			})
		}
		r.expect(known == len(t.Values) && (!t.Final || t.Messages == known), func() string {
			return fmt.Sprintf("the table of %s from %v has %d keys from %d messages, and %d of them were written",
				t.Topic, t.From, len(t.Values), t.Messages, known)
		})
	}
}

// allows reports whether a key's writes explain its value, or its absence.
func (t Table) allows(writes []*Publish, number int, has bool) bool {
	// The table is at least as new as the last write that was acknowledged before it was read.
	oldest := -1
	for i, p := range writes {
		if p.Outcome == Acknowledged && p.Answered < t.From {
			oldest = i
		}
	}
	isTombstone := func(p *Publish) bool { return p.Tombstone && p.Sent < t.To }
	if !has {
		return oldest < 0 || slices.ContainsFunc(writes[oldest:], isTombstone)
	}
	i := slices.IndexFunc(writes, func(p *Publish) bool { return p.Number == number && !p.Tombstone && p.Sent < t.To })
	return i >= 0 && i >= oldest
}
