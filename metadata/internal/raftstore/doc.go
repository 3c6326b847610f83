// Package raftstore keeps a node's Raft log, vote and snapshot in one bolt file.
//
// Invariants:
//   - Every record has a checksum, and every transaction updates a digest of all records, so a
//     changed record and a missing one are both found.
//   - bolt trusts its file and can fault or loop on a damaged one, so the whole file is verified
//     before bolt sees it. A damaged file is never written to.
//   - The log is read from memory, so a read never fails. Raft would panic if one did.
//   - The entries kept behind the snapshot lead up to it without a break, so they are committed.
//   - A full disk makes a write wait. Any other failed write or sync ends the store for good.
package raftstore
