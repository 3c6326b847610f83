// Package pulsar is the front door for Pulsar clients. It decodes their commands, calls package
// topic, and encodes the answers; it holds no policy.
//
// Invariants:
//   - A connection has one goroutine, its reader. Publishes, acks, permits and closes take effect
//     on it, in the order sent. Requests that may wait run beside it, a bounded number at a time.
//   - Every request with an id gets one answer, unless the connection ends first.
//   - A client hears nothing about a producer or a consumer before the answer that opens it.
//   - What a client sends costs its own connection at most, and the cause is logged.
//   - While the broker is what holds a reader up, it keeps that connection alive.
//
// Every command passes through conn.handle, and every topic name through conn.topicName or
// session.authorize, which ask package auth.
//
// Locking: conn.mu is taken under a topic's lock, so package topic is never called with it held.
package pulsar
