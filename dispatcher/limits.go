package dispatcher

// DefaultConsumerUnacked applies where [Limits] leave ConsumerUnacked at zero.
const DefaultConsumerUnacked = 50_000

// Limits are the settings of a Shared or KeyShared subscription that may change while it has consumers. The other
// types ignore them. An entry is never split, so the last one that is delivered may pass a limit.
type Limits struct {
	// ConsumerUnacked is the number of unacknowledged messages at which a consumer gets no more.
	ConsumerUnacked int
	// Unacked is the same for all consumers together. The default is no limit.
	Unacked int
	// NoDelays has each entry that is read from now on delivered at once, whatever time it names.
	NoDelays bool
}

// SetLimits replaces the limits, and reports whether they have changed.
func (d *Dispatcher) SetLimits(limits Limits) (changed bool) {
	changed, d.limits = limits != d.limits, limits
	return changed
}

// room returns how many more messages a consumer may be given before it is at a limit of unacknowledged ones.
func (d *Dispatcher) room(c *consumer) int64 {
	room := int64(positiveOr(d.limits.ConsumerUnacked, d.config.maxUnacked)) - c.unacked
	if d.limits.Unacked > 0 {
		room = min(room, int64(d.limits.Unacked)-d.unacked)
	}
	return room
}

// addUnacked changes the number of messages that a consumer holds.
func (d *Dispatcher) addUnacked(c *consumer, messages int64) {
	c.unacked += messages
	d.unacked += messages
}
