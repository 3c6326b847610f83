// Package pulsar is the server for the Pulsar protocol. It decodes clients' commands, calls package topic, and
// encodes the answers. It holds no policy.
//
// Invariants:
//   - A connection has one goroutine, its reader. Publishes, acks, permits and closes take effect
//     on it, in the order sent. Requests that may wait run in other goroutines, a bounded number at a time.
//   - Every request with an id gets one answer, unless the connection ends first.
//   - A client hears nothing about a producer or a consumer before the answer that opens it.
//   - Bad input ends only the connection that sent it, and the cause is logged.
//   - While the broker itself has paused a reader, it keeps that connection alive.
//   - No timeout ends a connection whose client is still reading a backlog, or still sending a message.
//
// Every command passes through conn.handle, and every topic name through conn.topicName or
// session.authorize, which ask package auth.
//
// Locking: conn.mu is taken under a topic's lock, so package topic is never called with it held.
package pulsar
