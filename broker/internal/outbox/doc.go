// Package outbox is the outgoing half of a client connection: a bounded queue and its one writer.
//
// Invariants:
//   - Frames leave in the order queued, and queueing never blocks, so a topic may do it under its lock.
//   - Every byte of Plan.Reads handed over with a delivery is released exactly once, whether the
//     delivery is written or dropped.
//   - A client that stops reading holds Plan.Reads for about 200 ms. Then all that is queued for it
//     counts in Plan.Stalled, and when that overflows the connection stalled longest is closed.
//   - An idle outbox has no goroutine, buffer or running timer.
//
// Deliveries are bounded by the high-water mark, which their sender must respect. Answers are bounded by WaitRoom,
// which pauses the reading of requests. Past a hard limit the connection is closed.
package outbox
