package soak

import (
	"bytes"
	"errors"
	"testing"
)

func TestOnlyItsOwnPayloadSettlesAMessage(t *testing.T) {
	a, other := newAccount(&clients{}, "sparse-stream-1"), newAccount(&clients{}, "sparse-stream-11")
	number, whole := a.next(smallSize)
	a.stored(message{number: number}, smallSize)
	flipped := bytes.Clone(whole)
	flipped[smallSize-1] ^= 1
	for name, data := range map[string][]byte{
		"flipped": flipped, "cut": whole[:smallSize-1], "empty": nil,
		"another topic's": other.payload(number, smallSize),
	} {
		if _, err := a.delivered(data); !errors.Is(err, errBroken) || len(a.undelivered) != 1 {
			t.Errorf("%s: got %v, and %v is undelivered", name, err, a.undelivered)
		}
	}
	if got, err := a.delivered(whole); got != number || err != nil || len(a.undelivered) != 0 {
		t.Errorf("got %d, %v, and %v is undelivered", got, err, a.undelivered)
	}
}
