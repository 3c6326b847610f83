package admin

import (
	"fmt"
	"time"

	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/dispatcher"
)

// slowStorage is how long a read must take before storage is named as the cause of a stall.
const slowStorage = 250 * time.Millisecond

// explainStall says why a subscription is behind: in a few fixed words, which are empty if nothing
// holds delivery up, and in a sentence for an operator.
func explainStall(s topic.SubscriptionStats) (reason, sentence string) {
	if s.Backlog == 0 {
		return "", "It is not behind: every message is acknowledged."
	}
	pull := s.Type == dispatcher.Pull.String()
	var why string
	switch who, holds := stalledConsumers(s); {
	case s.Stall == dispatcher.StallNoConsumer && pull:
		why = "no JetStream client is pulling from it"
	case s.Stall == dispatcher.StallNoConsumer:
		why = "no consumer is connected"
	case s.Stall == dispatcher.StallNoPermits:
		why = who + " has no permits left: the application isn't taking messages from its receive queue fast enough"
	case s.Stall == dispatcher.StallUnackedCap && pull:
		why = "it has reached max_ack_pending, with " + countMessages(s.Unacked) + " unacknowledged"
	case s.Stall == dispatcher.StallUnackedCap:
		why = who + " has reached the cap on unacknowledged messages, with " + countMessages(holds) +
			", and gets no more until it acknowledges some"
	case s.Stall == dispatcher.StallSocketFull:
		why = who + " isn't reading from its connection fast enough"
	case s.Stall == dispatcher.StallKeyHeld:
		why = "keys have moved to a new consumer, which must wait until their former consumer acknowledges the " +
			"messages that it holds"
	case s.Stall == dispatcher.StallKeyUnowned:
		why = "some keys are in hash ranges that no consumer has claimed"
	case s.Stall == dispatcher.StallDelayed:
		why = "delayed messages are waiting for their delivery time"
	case s.Unacked >= s.Backlog:
		why = "all is delivered, and the consumers have yet to acknowledge it"
	case s.Throttled:
		reason, why = "rate limit", "a rate limit on the topic or its subscriptions holds delivery back"
	case s.Reading > slowStorage:
		reason, why = "slow storage", fmt.Sprintf("storage is slow: a read has taken %s",
			s.Reading.Round(10*time.Millisecond))
	default:
		return "", fmt.Sprintf("It is %s behind, and nothing holds delivery up.", countMessages(s.Backlog))
	}
	if s.Stall != dispatcher.StallNone {
		reason = s.Stall.String()
	}
	return reason, fmt.Sprintf("It is %s behind because %s.", countMessages(s.Backlog), why)
}

// stalledConsumers names the first consumer that has the subscription's stall, and counts what it holds.
func stalledConsumers(s topic.SubscriptionStats) (who string, holds int64) {
	stalled := 0
	for _, c := range s.Consumers {
		// A standby gets nothing in any case.
		if c.Stall == s.Stall && (s.ActiveConsumer == "" || c.Name == s.ActiveConsumer) {
			stalled++
			if stalled == 1 {
				who, holds = fmt.Sprintf("consumer %.80q at %s", c.Name, c.Address), c.Unacked
			}
		}
	}
	switch {
	case stalled == 0:
		who = "a client" // a pull is not listed as a consumer
	case stalled > 1:
		who += fmt.Sprintf(", like %d more,", stalled-1)
	}
	return who, holds
}

func countMessages(count int64) string {
	if count == 1 {
		return "1 message"
	}
	return fmt.Sprint(count, " messages")
}
