// Package cursor records which messages of a topic a subscription has acknowledged.
//
// A message is named by its sequence, which is never negative, and ranges are half-open:
// [from, to). A cursor is a floor, below which everything is acknowledged, plus a compressed
// bitmap of the sequences acknowledged above it. There is no cap on holes.
//
// Invariants: the floor itself is unacknowledged; only Reset, or applying a snapshot, takes an
// acknowledgement back; and a snapshot followed by every later delta, in order, rebuilds the
// cursor exactly.
//
// The package does no I/O and has no clock or goroutine. A Cursor is not safe for concurrent use.
package cursor
