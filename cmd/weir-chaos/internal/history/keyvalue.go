package history

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/anishathalye/porcupine"
)

// searchTimeout bounds the search for an order of one key's operations. A search that doesn't end fails the check.
const searchTimeout = time.Minute

// Verb is what an operation does to a key or an object.
type Verb string

// The operations on a key.
const (
	Get Verb = "get"
	// Put sets the value, or with the value 0 deletes the key.
	Put           Verb = "put"
	CompareAndSet Verb = "compare-and-set"
)

// KeyOperation is one operation on a key of a bucket, with all its tries. The checks skip a failed get.
type KeyOperation struct {
	Key  string `json:"key"`
	Verb Verb   `json:"verb"`
	// Value is what was read or written. No value is written twice, and 0 is none.
	Value int64 `json:"value"`
	// Expected is the value whose revision a compare-and-set has named.
	Expected int64 `json:"expected,omitempty"`
	// Revision is 0 unless the answer gave one.
	Revision uint64 `json:"revision,omitempty"`
	// Outcome is Unknown for a compare-and-set that was refused after a try without an answer. That try has taken
	// effect by then, or never will. To is Forever if the outcome is Unanswered.
	Outcome Outcome       `json:"outcome"`
	From    time.Duration `json:"from"`
	To      time.Duration `json:"to"`
}

// Expiry is whether a key with a TTL was there at the end of a run.
type Expiry struct {
	Key string `json:"key"`
	// Due says that its TTL had long passed. Otherwise the TTL was far from over.
	Due   bool `json:"due"`
	Found bool `json:"found"`
}

// KeyOperation records an operation that has begun, and returns the function that records it as it has ended. A get
// counts only from then on.
func (r *Recorder) KeyOperation(begun KeyOperation) (ended func(KeyOperation)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	begun.From, begun.To, begun.Outcome = r.Now(), Forever, Unanswered
	index := len(r.history.KeyOperations)
	r.history.KeyOperations = append(r.history.KeyOperations, begun)
	return func(o KeyOperation) {
		r.mu.Lock()
		defer r.mu.Unlock()
		o.From, o.To = begun.From, r.Now()
		r.history.KeyOperations[index] = o
		if o.isStoredWrite() {
			r.acknowledged++
		}
	}
}

func (o KeyOperation) isStoredWrite() bool { return o.Verb != Get && o.Outcome == Acknowledged }

// Expiry records the fate of a key with a TTL.
func (r *Recorder) Expiry(e Expiry) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.history.Expiries = append(r.history.Expiries, e)
}

// register is the state of one key. Its revision is 0 if that is unknown.
type register struct {
	value    int64
	revision uint64
}

// step reports whether an operation can have had its result in this state, and returns the state after it.
func (k register) step(o KeyOperation) (possible bool, next register) {
	switch holds := k.value == o.Expected; {
	case o.Verb == Get && o.Revision == 0:
		return o.Value == k.value, k
	case o.Verb == Get:
		return o.Value == k.value && (k.revision == 0 || k.revision == o.Revision), register{o.Value, o.Revision}
	case o.Outcome == Refused:
		return !holds, k
	case o.Verb == CompareAndSet && !holds:
		return o.Outcome != Acknowledged, k
	}
	return o.Revision == 0 || o.Revision > k.revision, register{o.Value, o.Revision}
}

var registerModel = porcupine.Model{
	Init: func() any { return register{} },
	Step: func(state, input, _ any) (bool, any) { return state.(register).step(input.(KeyOperation)) },
}

// linearizability checks that each key's operations can be put in one order, which keeps to their times.
func (c *checker) linearizability(r *Result) {
	byKey := map[string][]porcupine.Operation{}
	for _, o := range c.KeyOperations {
		if o.Verb != Get || o.Outcome == Acknowledged {
			byKey[o.Key] = append(byKey[o.Key], porcupine.Operation{Input: o, Call: int64(o.From), Return: int64(o.To)})
		}
	}
	for _, key := range slices.Sorted(maps.Keys(byKey)) {
		operations := byKey[key]
		result := porcupine.CheckOperationsTimeout(registerModel, operations, searchTimeout)
		r.Checked += len(operations) - 1
		r.expect(result == porcupine.Ok, func() string {
			if result == porcupine.Unknown {
				return fmt.Sprintf("no order of the %d operations on %s was found in time", len(operations), key)
			}
			return fmt.Sprintf("no order explains %+v", firstUnexplained(operations))
		})
	}
}

// firstUnexplained returns the first operation to end of those that the longest order leaves out.
func firstUnexplained(operations []porcupine.Operation) (first KeyOperation) {
	_, info := porcupine.CheckOperationsVerbose(registerModel, operations, searchTimeout)
	var longest []int
	for _, order := range info.PartialLinearizations()[0] {
		if len(order) > len(longest) {
			longest = order
		}
	}
	explained := make([]bool, len(operations))
	for _, i := range longest {
		explained[i] = true
	}
	for i, operation := range operations {
		if o := operation.Input.(KeyOperation); !explained[i] && (first.Key == "" || o.To < first.To) {
			first = o
		}
	}
	return first
}

// keyWaits checks that writes are answered as publishes must be.
func (c *checker) keyWaits(r *Result) {
	for _, o := range c.KeyOperations {
		if o.Verb != Get {
			r.expect(c.within(c.Timeout, o.From, min(o.To, c.End)), func() string {
				return fmt.Sprintf("a %s of %s waited from %s to %s", o.Verb, o.Key, o.From, min(o.To, c.End))
			})
		}
	}
}

func (c *checker) expiries(r *Result) {
	for _, e := range c.Expiries {
		r.expect(e.Found != e.Due, func() string {
			if e.Due {
				return fmt.Sprintf("%s has outlived its TTL", e.Key)
			}
			return fmt.Sprintf("%s is gone before the end of its TTL", e.Key)
		})
	}
}
