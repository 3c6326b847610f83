package dispatcher

import "time"

// A DelayIndex keeps the delayed entries of one log for all its Shared and KeyShared dispatchers, which then pass
// them without reading or remembering each. They must not be used concurrently with it, or with each other.
//
// The index must release each entry that it holds, by calling [Dispatcher.ComeDue] on every dispatcher, no later
// than in the Advance that reaches the entry's time. It may release an entry sooner, as when it is short of memory.
// That costs reads, and nothing is delivered early: a dispatcher that reads the entry calls Hold again.
type DelayIndex interface {
	// Advance sets the index's clock, and releases what is due.
	Advance(now time.Time)
	// NextDue returns the time at which to call Advance, if any entry is held.
	NextDue() (time.Time, bool)
	// Hold reports whether an entry's time is after the index's clock, and if so holds it. It may hold it already.
	Hold(first int64, count int, deliverAt int64) bool
	// NextHeld returns the first run of held sequences at or above from, as [start, end). More held sequences may
	// follow the run directly.
	NextHeld(from int64) (start, end int64, ok bool)
	// CountHeld counts the held entries that start in [from, to).
	CountHeld(from, to int64) int
	// ReadAhead is called before a read that is likely to find delayed entries. If it reports true, the index does
	// that read once for all dispatchers, and has NextRead called again when it is done.
	ReadAhead(from int64) bool
}

// ComeDue says that the [DelayIndex] has released some consecutive entries of count messages each, of which the
// first starts at first. It may be called from within the index's Advance. Other types than Shared and KeyShared
// ignore it.
func (d *Dispatcher) ComeDue(first int64, count, entries int) {
	s, ok := d.strategy.(*shared)
	if !ok {
		return
	}
	// An entry that the position has yet to pass will be read as a new one.
	size := int64(count)
	from := first + max(d.cursor.Floor()-first, 0)/size*size
	to := first + min((d.position-first)/size, int64(entries))*size
	if count == 1 {
		d.bounds.addUnbatched(from, to)
		s.queue.addRange(from, to)
		return
	}
	for ; from < to; from += size {
		d.bounds.add(&Entry{First: from, Count: count})
		s.queue.add(from)
	}
}

// delay reports whether an entry must wait for its time, and if so sees to it that it joins the queue then.
//
// The clock is that of the last advance, so that an entry can't overtake one with the same delivery time that is
// still among the delayed.
func (s *shared) delay(e *Entry) bool {
	switch {
	case e.DeliverAt <= 0, s.limits.NoDelays:
		return false
	case s.config.Delays != nil:
		return s.config.Delays.Hold(e.First, e.Count, e.DeliverAt)
	case e.DeliverAt <= s.clock:
		return false
	}
	s.delayed.push(timer{at: e.DeliverAt, seq: e.First})
	return true
}

func (s *shared) advance(now time.Time) {
	if s.config.Delays != nil {
		s.config.Delays.Advance(now)
		return
	}
	s.clock = now.UnixMilli()
	for t, ok := s.delayed.popDue(s.clock); ok; t, ok = s.delayed.popDue(s.clock) {
		s.queue.add(t.seq)
	}
}

func (s *shared) deadline() (time.Time, bool) {
	if s.config.Delays != nil {
		return s.config.Delays.NextDue()
	}
	if len(s.delayed) == 0 {
		return time.Time{}, false
	}
	return time.UnixMilli(s.delayed[0].at), true
}

func (s *shared) countDelayed() int {
	if s.config.Delays != nil {
		return s.config.Delays.CountHeld(s.cursor.Floor(), s.position)
	}
	return len(s.delayed)
}

// nextHeld returns the first run of sequences at or above from that the index holds.
func (s *shared) nextHeld(from int64) (start, end int64, ok bool) {
	if s.config.Delays == nil {
		return 0, 0, false
	}
	return s.config.Delays.NextHeld(from)
}

// freshReadAroundHeld is freshRead for a log with delayed entries. It moves the position past those that the index
// holds, and ends the read before the next long run of them.
func (s *shared) freshReadAroundHeld(entries int, logEnd int64) (Read, bool) {
	start, end, held := s.nextHeld(s.Position())
	for held && start == s.position {
		s.position, s.amongDelayed = end, true
		start, end, held = s.nextHeld(s.Position())
	}
	read, ok := s.freshRead(entries, logEnd)
	if ok && held && end-start > maxReplayGap {
		read.MaxEntries = int(min(int64(read.MaxEntries), start-read.From))
	}
	return read, ok
}

// leaveToIndex reports whether the index reads from a sequence in place of the dispatcher.
func (s *shared) leaveToIndex(from int64) bool {
	return s.amongDelayed && !s.limits.NoDelays && s.config.Delays != nil && s.config.Delays.ReadAhead(from)
}
