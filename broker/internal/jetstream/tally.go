package jetstream

import (
	"math"
	"slices"

	"github.com/weir/weir/cursor"
)

// maxUpcoming bounds the matches that a consumer knows ahead of its position, at 8 bytes each.
const maxUpcoming = 1024

// tally is what a filtered consumer knows of the matches from its position on. The index's events keep it up to date.
//
// The count is only ever reported. What is skipped is decided by the list of upcoming matches alone, so a wrong count
// could not lose a message.
type tally struct {
	// pending counts the matches in [from, to) that aren't passed. to is math.MaxInt64 once the counting is done.
	pending, from, to int64
	// passed is the cursor as it was at the count, if it had acknowledged anything above the position. The cursor
	// itself won't do, since it may pass a removed message before the index reports that.
	passed    *cursor.Cursor
	passedEnd int64

	// upcoming has every match in [from, known), in order, and may have some that were removed since.
	upcoming []int64
	// known is math.MaxInt64 while upcoming reaches the end of the index, and so takes each new match.
	known int64
	// denseEnd is a sequence below which every message matches, so that none needs to be looked up.
	denseEnd int64
}

// newTally returns one that has counted nothing, for a cursor and a position.
func newTally(acked *cursor.Cursor, position int64) *tally {
	t := &tally{from: position, to: position, known: position, passedEnd: position}
	if acked.NextAcked(position) < math.MaxInt64 {
		t.passed, t.passedEnd = acked.Clone(), acked.Top()
	}
	return t
}

func (t *tally) isPassed(sequence int64) bool { return t.passed != nil && t.passed.Acked(sequence) }

// counts reports whether a match is part of pending.
func (t *tally) counts(sequence int64) bool {
	return t.from <= sequence && sequence < t.to && !t.isPassed(sequence)
}

// added takes a new match.
func (t *tally) added(sequence int64) {
	if !t.counts(sequence) {
		return
	}
	t.pending++
	switch {
	case t.known < math.MaxInt64:
	case len(t.upcoming) < maxUpcoming:
		t.upcoming = append(t.upcoming, sequence)
	default:
		t.known = sequence
	}
}

// moveTo follows the position, which has gone past that many of the pending matches.
func (t *tally) moveTo(position, matches int64) {
	t.from, t.known, t.pending = position, max(t.known, position), t.pending-matches
	if t.upcoming = t.upcomingFrom(position); len(t.upcoming) == 0 {
		t.upcoming = nil
	}
	if position >= t.passedEnd {
		t.passed = nil
	}
}

func (t *tally) upcomingFrom(sequence int64) []int64 {
	i, _ := slices.BinarySearch(t.upcoming, sequence)
	return t.upcoming[i:]
}
