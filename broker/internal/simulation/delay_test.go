package simulation

import (
	"time"

	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/simulation/world"
	"github.com/weir/weir/broker/internal/topic"
)

// This file has the delayed messages. It checks that none is early. That none is lost follows from the model of a
// subscription, which owes them like any other.

var delayEvents = []string{"delayed delivery", "delayed batch", "full delay index"}

// delays is how one producer delays its entries.
type delays struct {
	chance  float64
	longest time.Duration
	// grain rounds the times up, so that more entries have the same time than a full index has timers for.
	grain time.Duration
}

func drawDelays(w *world.World) delays {
	return delays{
		chance:  world.Pick(w, 0, 0.1, 0.1, 0.5, 0.9, 1),
		longest: world.Pick(w, 300*time.Millisecond, 2*time.Second, 2*time.Second, 6*time.Second),
		grain:   world.Pick(w, time.Millisecond, time.Second, 3*time.Second),
	}
}

// next returns the delivery time of an entry, if it has one.
func (d delays) next(s *simulation) (time.Time, bool) {
	if !s.Chance(d.chance) {
		return time.Time{}, false
	}
	return s.Sim.Now().Add(s.UpTo(d.longest) + d.grain).Truncate(d.grain), true
}

func (c *consumer) checkDeliveryTime(d topic.Delivery) {
	s, n := c.log.sim, c.load.node
	info, _ := message.Peek(d.Entry.Body()) // Its producer has checked it.
	if info.DeliverAt == 0 || c.ordered() {
		return
	}
	if n.Sched.Now().UnixMilli() < info.DeliverAt {
		c.log.failf("%s gets sequence %d before its time", c.name, d.Entry.First())
	}
	s.Reached["delayed delivery"]++
	if d.Entry.Count() > 1 {
		s.Reached["delayed batch"]++
	}
	if n.Memory.Delays.Used() > n.Memory.Delays.Limit() {
		s.Reached["full delay index"]++
	}
}
