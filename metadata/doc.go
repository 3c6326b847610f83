// Package metadata holds what a Weir cluster agrees on, and the Raft group that replicates it.
//
// [State] is the cluster's nodes, namespaces, bundles, topics, ledger lists and schemas. It
// changes only through a [Command]. [Group] orders commands with Raft and applies them to a
// State on every node, and a [Feed] tells what they have changed. The files named group_*.go hold the
// group, and the others the state.
//
// Invariants:
//   - Applying a command reads no clock, does no I/O and doesn't depend on map order, so all
//     replicas stay equal.
//   - A command either takes full effect or is refused with a [Rejection] and changes nothing.
//   - Commands are idempotent: a proposer that got no answer repeats the same command.
//   - Ledger ids, incarnations and epochs come from counters that never fall.
//   - A replica may be stale. Whatever must be current is decided by a compare-and-set inside
//     a command, never by reading first.
//   - A command names the incarnation that it is meant for, or is [Pinned] to it, so one that
//     arrives late changes nothing newer. Version 1 can check pins only before it sends.
//   - What clients add is bounded, and checked by the proposer. The broker's own commands and all
//     deletions are never refused for lack of space.
//   - Values that a State returns are shared and never change. Callers must not modify them.
package metadata
