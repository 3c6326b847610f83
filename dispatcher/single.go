package dispatcher

import "time"

// single serves Exclusive and Failover. One consumer gets everything in order, so it holds
// whatever is unacknowledged below the position, and no state is kept for each entry.
type single struct {
	*Dispatcher
	active *consumer
}

// Active returns the consumer that an Exclusive or Failover subscription delivers to, or 0.
// Add and Remove can change it.
func (d *Dispatcher) Active() ConsumerID {
	if s, ok := d.strategy.(*single); ok && s.active != nil {
		return s.active.id
	}
	return 0
}

func (s *single) join(c *consumer) error {
	if s.config.Type == Exclusive && s.active != nil {
		return errBusy
	}
	if s.config.Type == Failover {
		c.Ranges = nil // a filter would acknowledge what a standby wants
	}
	s.insertConsumer(c, func(other *consumer) bool {
		return c.Priority < other.Priority || c.Priority == other.Priority && c.Name < other.Name
	})
	s.elect()
	return nil
}

func (s *single) leave(*consumer) { s.elect() }

func (s *single) elect() {
	var chosen *consumer
	if len(s.consumers) > 0 {
		best := 1
		for best < len(s.consumers) && s.consumers[best].Priority == s.consumers[0].Priority {
			best++
		}
		chosen = s.consumers[s.config.Partition%best]
	}
	if chosen != s.active {
		s.active = chosen
		s.position = s.cursor.Floor()
	}
}

func (s *single) plan(end int64) (Read, bool) {
	if s.active == nil || !s.ready(s.active) {
		return Read{}, false
	}
	return s.freshRead(s.entriesFor(s.active.permits, &s.active.average), end)
}

func (s *single) dispatch(entries []Entry, _ time.Time) {
	c := s.active
	for i := range entries {
		e := &entries[i]
		// The position is below the entry if there was a rewind during the read.
		if c == nil || !s.ready(c) || s.Position() < e.First {
			return
		}
		if e.end() <= s.position {
			continue
		}
		s.position = e.end()
		s.bounds.add(e)
		if len(c.Ranges) > 0 && !inRanges(c.Ranges, e.Key) {
			s.cursor.Ack(e.First, e.end())
			continue
		}
		s.deliver(c, i, e, s.cursor.Unacked(e.First, e.end()), 0)
	}
}

func (s *single) redeliver(c *consumer, _ []int64) {
	if c == s.active {
		s.position = s.cursor.Floor()
	}
}

func (s *single) stall(end int64) Stall {
	if s.Position() >= end {
		return StallNone
	}
	return s.obstacle(s.active)
}

func (s *single) count(stats *Stats) { stats.Unacked = s.cursor.Unacked(0, s.position) }

func (*single) advance(time.Time)           {}
func (*single) deadline() (time.Time, bool) { return time.Time{}, false }
func (*single) ack(_, _ int64)              {}
func (*single) reset()                      {}
