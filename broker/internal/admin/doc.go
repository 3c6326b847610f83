// Package admin is the HTTP server. It serves health, metrics, lookup, and the admin API at Pulsar's
// paths and in its JSON. What Pulsar has no path for is under /weir/v1. The server only decodes, calls
// and encodes; package catalog makes the changes.
//
// Invariants:
//   - Every route is a row of one table, which names the right that it needs.
//   - Any node answers any request, and never with a redirect. Work on a topic's logs goes to its
//     owner over the peer transport. A node never forwards a request that was forwarded to it, so
//     there are no loops. It declines, and the first node looks the owner up again until the request times out.
//   - A request that names a tenant sees every change of metadata that was answered before it began,
//     except a client's lookup of a known topic, which must work during an election.
//   - A request is checked in full before anything is changed. A field that Weir wouldn't enforce
//     is refused.
//   - Every failure is a JSON object whose "reason" names the cause.
package admin
