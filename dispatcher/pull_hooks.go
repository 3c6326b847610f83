package dispatcher

// PullHooks are what a Pull subscription asks its caller. Each may be nil, and none may change the dispatcher.
type PullHooks struct {
	// Backlog counts the messages that were never delivered. It is called only to give Accepts and Overhead
	// their argument.
	Backlog func() int64
	// Accepts reports whether a pull may take a message, given the backlog and the number of unacknowledged messages
	// before that. When its answer may have changed for another reason, call NextRead.
	Accepts func(id ConsumerID, backlog, unacked int64) bool
	// Overhead returns what a delivery of one message costs a pull with a byte limit, on top of its size in
	// Entry.Sizes. The backlog is what remains after that delivery.
	Overhead func(d Delivery, backlog int64) int64
	// Exhausted is told of a message that has come back from its last delivery. If it keeps the message, that stays
	// pending and is reported again each second, until it is acknowledged or discarded.
	Exhausted func(seq int64, deliveries int) (keep bool)
}

// SetPullHooks replaces the hooks of a Pull subscription.
func (d *Dispatcher) SetPullHooks(hooks PullHooks) {
	if p, ok := d.strategy.(*puller); ok {
		p.hooks = hooks
	}
}

// OnGiveUp has a Pull subscription call report for each message that reaches MaxDeliver, just before that counts as
// acknowledged. report must not call the dispatcher.
func (d *Dispatcher) OnGiveUp(report func(seq int64)) {
	if p, ok := d.strategy.(*puller); ok {
		p.onGiveUp = report
	}
}

// countBacklog asks for the backlog if a hook will need it. sizing says that byte limits are about to be checked.
func (p *puller) countBacklog(sizing bool) {
	if p.hooks.Backlog != nil && (p.hooks.Accepts != nil || sizing) {
		p.backlog = p.hooks.Backlog()
	}
}

// takes reports whether a pull can take a message now.
func (p *puller) takes(c *consumer) bool {
	return p.ready(c) && (p.hooks.Accepts == nil || p.hooks.Accepts(c.id, p.backlog, p.pending))
}

// cost returns what the next delivery would count for in a pull's byte limit.
func (p *puller) cost(c *consumer, e *Entry, seq int64, redeliveries int) (size int64) {
	if i := seq - e.First; i < int64(len(e.Sizes)) {
		size = int64(e.Sizes[i])
	}
	if c.MaxBytes <= 0 || p.hooks.Overhead == nil {
		return size
	}
	backlog := p.backlog
	if redeliveries == 0 {
		backlog = max(backlog-1, 0)
	}
	return size + p.hooks.Overhead(Delivery{
		Consumer: c.id, Messages: 1, Redeliveries: redeliveries, First: seq, ConsumerSeq: p.lastConsumerSeq + 1,
	}, backlog)
}
