package soak

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
)

// errBroken marks what no retry can put right.
var errBroken = errors.New("a promise is broken")

// recentCount is how many of a topic's latest messages are remembered. Every limit keeps at least so many.
const recentCount = 32

// message is one that the cluster has acknowledged.
type message struct {
	// number counts the sends to a topic. A send that failed uses its number up, since it may have been stored.
	number uint64
	// sequence is JetStream's, and 0 for a message that a Pulsar producer sent.
	sequence uint64
}

// account tracks the messages that one topic must still deliver or hold.
type account struct {
	*clients
	name string
	sent uint64
	// undelivered has the acknowledged messages that the topic's consumer has yet to get, by number.
	undelivered map[uint64]message
	recent      []message
}

func newAccount(c *clients, name string) *account {
	return &account{clients: c, name: name, undelivered: map[uint64]message{}}
}

// payload is a number, and then bytes that follow from it, the size and the topic's name, and that don't compress.
func (a *account) payload(number uint64, size int) []byte {
	var seed [32]byte
	binary.BigEndian.PutUint64(seed[:], number)
	binary.BigEndian.PutUint32(seed[8:], uint32(size))
	copy(seed[12:], a.name)
	data := make([]byte, size)
	copy(data, seed[:8])
	_, _ = rand.NewChaCha8(seed).Read(data[8:]) // it never fails
	return data
}

// next returns the number and the payload of a new message.
func (a *account) next(size int) (uint64, []byte) {
	a.sent++
	return a.sent, a.payload(a.sent, size)
}

// stored notes that the cluster has acknowledged a message.
func (a *account) stored(m message, size int) {
	a.undelivered[m.number] = m
	a.recent = append(a.recent[max(0, len(a.recent)+1-recentCount):], m)
	a.acknowledged.Add(1)
	a.written.Add(int64(size))
}

// identify returns the number of a payload, which must be one of this topic's, and whole.
func (a *account) identify(data []byte) (uint64, error) {
	a.checked.Add(1)
	if len(data) > 8 {
		number := binary.BigEndian.Uint64(data)
		if bytes.Equal(data, a.payload(number, len(data))) {
			return number, nil
		}
	}
	return 0, fmt.Errorf("%w: got %d bytes that were never sent, starting with %.16x", errBroken, len(data), data)
}

// delivered notes that the consumer has got a payload, and returns its number.
func (a *account) delivered(data []byte) (uint64, error) {
	number, err := a.identify(data)
	delete(a.undelivered, number)
	return number, err
}

// missing adds to an error which messages the consumer was waiting for.
func (a *account) missing(err error) error {
	return fmt.Errorf("the acknowledged messages %d have not been delivered: %w",
		slices.Sorted(maps.Keys(a.undelivered)), err)
}
