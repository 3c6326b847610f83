// Package topic serves the topics that this node owns: it admits producers, appends what they
// publish, and drives a cursor and a dispatcher for each subscription. The front doors call it
// and hold no policy of their own.
//
// Invariants:
//   - A producer gets its receipts in the order of its publishes, each only after the entry is
//     confirmed. Once one publish of a producer is dropped, so are all its later ones.
//   - Nothing unconfirmed is delivered.
//   - A subscribe, unsubscribe, seek, skip, new producer epoch or ack with a receipt is answered
//     only when the state log holds it. A plain ack is written within ackDelay.
//   - Messages are trimmed only below every durable floor, and below the sequence from which
//     deduplication would be replayed.
//   - While its state log has a gap, a topic is held: nothing is trimmed or removed until ReleaseHold.
//   - Stamps come from the node's clock.Clock, and whatever removes by age uses its Cutoff.
//   - The state log never has a sequence id whose message isn't confirmed, and a producer is told
//     where to go on only when no crash could bring back a higher id of its name and role.
//   - A Topic serves one incarnation under one epoch. Once it stops it never serves again; the
//     next use loads a new Topic, which takes the logs over.
//   - An idle topic has no goroutine and no timer. One sweep serves them all.
//
// The files, by what they serve:
//   - service, catalog, lifecycle, host and sweep: finding, loading, tending and stopping topics
//   - producer, publish, dedup and dedup_state: the way in
//   - subscription, consumer, pump and ack: the way out
//   - statelog and stateformat: what survives a restart besides the messages
//   - retention, backlog and throttle: policies
//   - stream_* and pull_*: JetStream's streams and pull consumers, on top of the same
//
// Locking: Topic.mu guards a topic with all its producers, subscriptions and consumers, and is
// never held while waiting. It may be held when calling a log, and is held when calling a
// ProducerClient or a ConsumerClient, whose methods must therefore neither block nor call back.
// Service.mu is never held together with it.
package topic
