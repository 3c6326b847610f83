package reclaim

import (
	"math/rand/v2"
	"slices"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/message"
)

const (
	// sampleSize keeps the standard error of an estimate near 2% of the ledger.
	sampleSize = 512
	// maxOpenedBytes bounds what a compressed batch may grow to. A larger one stays whole.
	maxOpenedBytes = 16 << 20
)

// A sample tells how much of a ledger is live, after any further removals and whatever the sizes of its messages. It
// has the sequences that own some bytes picked at random, so a message is in it in proportion to its size.
type sample struct {
	// bytes were live when the ledger was read.
	bytes     int64
	sequences []int64
	// estimate is the last result, which holds while the ledger keeps that many messages.
	estimate, kept int64
}

// live estimates the live bytes of the ledger, given that it keeps some number of messages.
func (s *sample) live(gone droppable, kept int64) int64 {
	if kept == s.kept {
		return s.estimate
	}
	s.estimate, s.kept = s.bytes, kept
	if len(s.sequences) > 0 {
		var live int64
		for _, sequence := range s.sequences {
			if !gone.has(sequence) {
				live++
			}
		}
		s.estimate = max(s.bytes*live/int64(len(s.sequences)), 1)
	}
	return s.estimate
}

// sampler makes a sample from the entries that a rewrite would keep. It picks one byte from each stride.
type sampler struct {
	sample
	stride, next int64
	random       *rand.Rand
}

// newSampler takes a seed, since a simulation must be able to replay it.
func newSampler(ledgerBytes int64, seed uint64) *sampler {
	s := &sampler{stride: ledgerBytes/sampleSize + 1, random: rand.New(rand.NewPCG(seed, 0))}
	s.next = s.random.Int64N(s.stride)
	return s
}

// add shares the bytes of a stripped entry among the messages that it keeps.
func (s *sampler) add(e entry.Entry, gone droppable) {
	start := s.bytes
	s.bytes += int64(len(e))
	if s.next >= s.bytes {
		return
	}
	// In a batch that can't be opened, all messages count as of one size.
	var weights []uint32
	if !message.MemberSizes(e.Body(), maxOpenedBytes, func(_, size int) { weights = append(weights, uint32(size)) }) ||
		len(weights) != e.Count() {
		weights = slices.Repeat([]uint32{1}, e.Count())
	}
	var total, passed int64
	for i := range weights {
		if gone.has(e.First() + int64(i)) {
			weights[i] = 0
		}
		total += int64(weights[i])
	}
	for i, weight := range weights {
		passed += int64(weight)
		for end := start + int64(len(e))*passed/max(total, 1); s.next < end; {
			s.sequences = append(s.sequences, e.First()+int64(i))
			s.next = int64(len(s.sequences))*s.stride + s.random.Int64N(s.stride)
		}
	}
}

// strip returns an entry without the members that are gone. It has the same sequences and the same time.
func strip(e entry.Entry, gone droppable) entry.Entry {
	frame := message.Strip(e.Body(), maxOpenedBytes, func(index int) bool { return gone.has(e.First() + int64(index)) })
	if len(frame) >= len(e.Body()) {
		return e
	}
	stripped := entry.New(e.Count(), frame)
	stripped.Stamp(e.First(), e.Time())
	return stripped
}
