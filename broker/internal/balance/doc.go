// Package balance decides which node serves which bundle.
//
// Ownership is stored in metadata, but liveness and load are not. Each node polls every other node for a report
// (heartbeat.go), decides from those reports alone which nodes are up (liveness.go), and acts on that at each tick
// (watch.go). The nodes divide the work as follows:
//
//   - Any node assigns a bundle that has no owner, when a lookup first needs it.
//   - An owner splits its bundles that carry too much load, and carries out every graceful move:
//     it holds lookups, releases the topics, commits, and then tells the clients.
//   - The Raft leader reassigns the bundles of failed nodes, splits bundles that have too many
//     topics, and decides what to shed.
//
// Safety depends on none of these decisions. Every assignment is a compare-and-set that raises the bundle's epoch,
// so a wrong guess costs clients a reconnection and loses nothing.
package balance
