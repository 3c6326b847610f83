package dispatcher

// Discard acknowledges [from, to) because the log no longer has those messages. Unlike Ack, it never covers more.
func (d *Dispatcher) Discard(from, to int64) { d.acknowledge(from, to) }

// OnGiveUp has a Pull subscription call report for each message that reaches MaxDeliver, just before that counts as
// acknowledged. report must not call the dispatcher.
func (d *Dispatcher) OnGiveUp(report func(seq int64)) {
	if p, ok := d.strategy.(*puller); ok {
		p.onGiveUp = report
	}
}
