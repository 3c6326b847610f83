package history

import (
	"fmt"
	"time"
)

// Delete removes an object. Objects also have the verbs Get and Put.
const Delete Verb = "delete"

// Garbled is the version of an object whose bytes no put has written.
const Garbled = -1

// ObjectOperation is one try of an operation on an object. One client makes all the operations on a name, in turn.
type ObjectOperation struct {
	Name string `json:"name"`
	Verb Verb   `json:"verb"`
	// Version names the content that was put or read. It is 0 for a delete, and for a get that found no object.
	Version int `json:"version"`
	// Error is set if the try failed.
	Error string `json:"error,omitempty"`
	// From is the start of the operation's first try, and To is the end of this one.
	From time.Duration `json:"from"`
	To   time.Duration `json:"to"`
}

func (o ObjectOperation) isStoredWrite() bool { return o.Verb != Get && o.Error == "" }

// ObjectOperation records a try that has just ended.
func (r *Recorder) ObjectOperation(o ObjectOperation) {
	r.mu.Lock()
	defer r.mu.Unlock()
	o.To = r.Now()
	r.history.ObjectOperations = append(r.history.ObjectOperations, o)
	if o.isStoredWrite() {
		r.acknowledged++
	}
}

// objects checks that each get returns what the last acknowledged put or delete of its name left.
//
// A write that failed may still take effect, even after later ones. A failed delete can then only remove the object.
// A failed put can replace it with one that lacks chunks, so nothing is promised of that name any more.
func (c *checker) objects(r *Result) {
	type object struct {
		version                 int
		putFailed, deleteFailed bool
	}
	objects := map[string]object{}
	for _, o := range c.ObjectOperations {
		known := objects[o.Name]
		switch {
		case o.Error != "":
			known.putFailed = known.putFailed || o.Verb == Put
			known.deleteFailed = known.deleteFailed || o.Verb == Delete
		case o.Verb != Get:
			known.version = o.Version
		case !known.putFailed:
			r.expect(o.Version == known.version || o.Version == 0 && known.deleteFailed, func() string {
				return fmt.Sprintf("a get of %s at %s found %s, and not %s",
					o.Name, o.To, describeVersion(o.Version), describeVersion(known.version))
			})
		}
		objects[o.Name] = known
	}
}

func describeVersion(version int) string {
	switch version {
	case Garbled:
		return "garbled bytes"
	case 0:
		return "an absent object"
	}
	return fmt.Sprint("version ", version)
}

// objectWaits checks that no operation goes on failing. That is how lost chunks show, since a get waits for them.
func (c *checker) objectWaits(r *Result) {
	for _, o := range c.ObjectOperations {
		r.expect(c.within(c.Timeout, o.From, o.To), func() string {
			return fmt.Sprintf("a %s of %s waited from %s to %s %s", o.Verb, o.Name, o.From, o.To, o.Error)
		})
	}
}
