// Package balance decides which node serves which bundle.
//
// Ownership lives in metadata. Liveness and load do not: each node polls every other for a report
// (heartbeat.go), judges them by that alone (liveness.go), and acts on its judgement at each tick
// (watch.go). The work is divided so:
//
//   - Any node assigns a bundle that has no owner, when a lookup first needs it.
//   - An owner splits its bundles that carry too much load, and carries out every graceful move:
//     it holds lookups, releases the topics, commits, and then tells the clients.
//   - The Raft leader reassigns the bundles of failed nodes, splits bundles that have too many
//     topics, and decides what to shed.
//
// Safety rests on none of these judgements. Every assignment is a compare-and-set that raises the
// bundle's epoch, so a wrong guess costs clients a reconnection and loses nothing.
package balance
