// Package outbox is the outgoing half of a client connection: a bounded queue and its one writer.
//
// Invariants:
//   - Frames leave in the order queued. Queueing never waits for the client, so a topic may do it under its lock.
//   - Every byte of Plan.Reads handed over with a delivery is released exactly once, whether the
//     delivery is written or dropped.
//   - A slow client holds Plan.Reads for about 10 ms. Then what is queued for it is set aside: it counts in
//     Plan.Stalled, or it moves to the spill file. A writer that waits for its socket keeps no message alive.
//   - Frames that nothing was charged for count in Plan.Stalled from 256 KiB on. If that overflows, whoever
//     queues them writes them to the spill file.
//   - A connection is closed for memory only if the spill file has no room either, and then only if its client
//     has stopped reading, or is behind with frames that nobody can hold back.
//   - An idle outbox has no goroutine, buffer or running timer.
//
// Deliveries are bounded by the high-water mark, which their senders must respect, taking turns. Answers are bounded
// by WaitRoom, which pauses the reading of requests. Past a hard limit the connection is closed.
package outbox
