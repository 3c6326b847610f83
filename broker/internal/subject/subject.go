// Package subject checks and matches NATS subjects.
//
// A subject is tokens joined by dots. In a filter, the token * stands for any one token, and a
// last token > for one or more. In a subject that is published they are tokens like any other.
//
// Invariant: what passes Valid or ValidFilter holds no blank or control character, so it can go
// into a protocol line as it is.
package subject

import (
	"bytes"
	"slices"
	"strings"
)

const (
	// MaxLength bounds a subject or a filter, in bytes.
	MaxLength = 4096
	// maxTokens bounds a filter, since each of its tokens costs a node of a Tree.
	maxTokens = 64
)

// Valid reports whether s may be published to.
func Valid[T string | []byte](s T) bool {
	previous := byte('.')
	for i := range len(s) {
		c := s[i]
		if c <= ' ' || c == 0x7f || c == '.' && previous == '.' {
			return false
		}
		previous = c
	}
	return previous != '.' && len(s) <= MaxLength
}

// ValidFilter reports whether s may be subscribed to.
func ValidFilter(s string) bool {
	return Valid(s) && !strings.Contains("."+s, ".>.") && strings.Count(s, ".") < maxTokens
}

// Cut returns the first token of a subject and the rest, which is nil after the last token.
func Cut(subject []byte) (token, rest []byte) {
	if i := bytes.IndexByte(subject, '.'); i >= 0 {
		return subject[:i], subject[i+1:]
	}
	return subject, nil
}

// Match reports whether a filter matches a subject.
func Match(filter string, subject []byte) bool {
	for filter != "" && len(subject) > 0 {
		var want string
		var token []byte
		want, filter, _ = strings.Cut(filter, ".")
		token, subject = Cut(subject)
		if want == ">" {
			return true
		}
		if want != "*" && want != string(token) {
			return false
		}
	}
	return filter == "" && len(subject) == 0
}

// Tree finds the values whose filters match a subject. The zero value is empty.
type Tree[V comparable] struct {
	values   []V
	literals map[string]*Tree[V]
	one, all *Tree[V] // below * and >
}

func (t *Tree[V]) child(token string) *Tree[V] {
	switch token {
	case "*":
		return t.one
	case ">":
		return t.all
	}
	return t.literals[token]
}

func (t *Tree[V]) setChild(token string, child *Tree[V]) {
	switch {
	case token == "*":
		t.one = child
	case token == ">":
		t.all = child
	case child == nil:
		delete(t.literals, token)
	case t.literals == nil:
		t.literals = map[string]*Tree[V]{token: child}
	default:
		t.literals[token] = child
	}
}

// Add stores a value under a valid filter.
func (t *Tree[V]) Add(filter string, value V) {
	for token := range strings.SplitSeq(filter, ".") {
		if t.child(token) == nil {
			t.setChild(token, &Tree[V]{})
		}
		t = t.child(token)
	}
	t.values = append(t.values, value)
}

// Remove undoes Add.
func (t *Tree[V]) Remove(filter string, value V) {
	if filter == "" {
		t.values = slices.DeleteFunc(t.values, func(v V) bool { return v == value })
		return
	}
	token, rest, _ := strings.Cut(filter, ".")
	if child := t.child(token); child != nil {
		child.Remove(rest, value)
		if len(child.values)+len(child.literals) == 0 && child.one == nil && child.all == nil {
			t.setChild(token, nil)
		}
	}
}

// AppendMatches appends the values whose filters match a subject.
func (t *Tree[V]) AppendMatches(found []V, subject []byte) []V {
	for len(subject) > 0 {
		var token []byte
		token, subject = Cut(subject)
		if t.all != nil {
			found = append(found, t.all.values...)
		}
		if t.one != nil {
			found = t.one.AppendMatches(found, subject)
		}
		if t = t.literals[string(token)]; t == nil {
			return found
		}
	}
	return append(found, t.values...)
}
