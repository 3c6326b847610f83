package dispatcher

// ResumeConsumerSeq has a Pull subscription that has delivered nothing go on after a consumer sequence.
func (d *Dispatcher) ResumeConsumerSeq(last int64) {
	if p, ok := d.strategy.(*puller); ok && p.lastConsumerSeq == 0 {
		p.lastConsumerSeq = last
	}
}
