// Package peer carries all traffic between nodes over one port.
//
// Nodes are addressed by name. Every connection opens with a handshake that agrees on the protocol version and
// checks the cluster, the name of the node dialled and, if there is one, the cluster secret. The connection then
// becomes either a carrier of raw streams or a link that carries calls. It keeps the version that was agreed, and is
// closed if the cluster is upgraded past that version.
//
// From version 2, the raw streams of one channel from one node to another share a connection, through yamux. Each has
// a window of its own, so a stream that nobody reads holds a bounded amount and delays no other.
//
// Calls keep these rules:
//
//   - Calls of one method to one node reach its handler in the order made.
//     Each is delivered at most once; nothing is resent after a link breaks.
//   - A call's callback runs exactly once, never inside Call, with no lock held.
//   - An error from the transport leaves it unknown whether the handler ran.
//   - Bytes handed to the transport are not copied and must never change again.
//     Bytes handed out by it belong to the receiver.
//   - Store writes, store reads, Raft and control calls use separate links, so
//     that back-pressure on one never delays another.
package peer
