// Package idtable remembers which sequence ids each producer of a topic has stored, so that a
// message that is sent again is stored once. It has no clock, I/O, goroutine or lock.
//
// Clients send ids in any order, with gaps, and not consecutively within a batch. So a producer's
// ids are a list of runs above a floor. A producer is a name together with a role.
//
// Invariants:
//   - A message counts as stored only if its producer stored that id, or the id is below the
//     producer's floor. The floor rises only when the producer's own list overflows.
//   - No id above [Producer.Last] counts as stored.
//   - Whatever else is forgotten, to stay within the bounds, can cause only duplicates.
//   - The table describes what was appended. The caller may store an encoding of it only once those
//     appends are confirmed.
//   - A log can lose confirmed messages. The caller finds that out with [Table.SetGaps] at a load,
//     and has their ids forgotten.
//   - The record of format 1 holds only the highest ids, which prove nothing about lower ones. A
//     table that is loaded from it trusts only the frames that are replayed into it.
package idtable
