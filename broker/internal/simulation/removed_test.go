package simulation

// This file checks a topic's removed sequences.

var removedEvents = []string{"removal above the start", "given up", "filtered out"}

// checkRemoved fails if a load has removed a message that a subscription is owed.
func (l *load) checkRemoved() {
	m, set := l.model, l.topic.Removed()
	if !set.HasHoles() {
		return
	}
	for _, message := range m.from(set.Start()) {
		if message.removed || !set.Has(message.sequence) {
			continue
		}
		message.removed = true
		m.sim.Reached["removal above the start"]++
		for _, sub := range m.subscriptions {
			if sub.owes(message) && l.isNewest() {
				m.failf("sequence %d is removed, though %s needs it", message.sequence, sub.name)
			}
		}
	}
}

// excuseRemoved says that a subscription which has just been created or moved isn't owed what was removed before.
func (sub *subscriptionModel) excuseRemoved() {
	for _, message := range sub.log.from(sub.owedFrom) {
		if message.removed {
			sub.acks[message] = ackTicks{}
		}
	}
}

// holdsUnwanted reports whether an interest stream or a work queue still has a message that nobody can want, once
// its clients have acknowledged all that they can get.
func (st *stream) holdsUnwanted(l *load, isQueue bool) bool {
	for _, message := range st.log.messages {
		wanted := false
		for _, p := range st.pullers {
			matches := p.matches(message)
			wanted = wanted || !matches && isQueue || matches && p.maxDeliver > 0 && !p.done[message]
		}
		if !wanted && !l.topic.Removed().Has(message.sequence) {
			return true
		}
	}
	return false
}
