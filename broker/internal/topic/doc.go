// Package topic is one loaded topic: it attaches producers, orders their appends, and drives a cursor and a
// dispatcher for each subscription. Features plug into it as an [Extension], with their durable state in a
// statelog.Section. They read through a [View], and take a subscription's messages as a [Sink].
//
// Invariants:
//   - A producer gets its receipts in the order of its publishes, each only after the entry is
//     confirmed. Once one publish of a producer is dropped, so are all its later ones.
//   - Nothing unconfirmed is delivered.
//   - A subscribe, unsubscribe, seek, skip, new producer epoch or ack with a receipt is answered
//     only when the state log holds it.
//   - Messages are trimmed only below one minimum: that of every durable floor and every extension's [Needs].
//   - While its state log has a gap, a topic is held: nothing is trimmed or removed until ReleaseHold.
//   - Stamps come from the node's clock.Clock, and whatever removes by age uses its Cutoff.
//   - A Topic serves one incarnation under one epoch. Once it stops it never serves again; the
//     next use loads a new Topic, which takes the logs over.
//   - An idle topic has no goroutine and no timer. Its [Host] calls Tick when it is due.
//   - Tasks, waits and timers come from a sched.Scheduler and nothing depends on the order of a map, so a
//     simulation can replay a topic from a seed.
//
// A topic has one lock, which is never held while waiting. The types say who holds it. The methods of [Topic],
// [View], [Producer] and [Consumer] are called without it. [Topic.Lock] returns a [Locked], and code that has a
// Locked, or a [Subscription] or anything else that it got from one, holds the lock. It is also held in calls to a
// [Client], which must therefore neither block nor call back.
package topic
