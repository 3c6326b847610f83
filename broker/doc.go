// Package broker runs a Weir node inside a Go program.
//
// [Start] opens a data directory and listens; [Node.Close] hands the node's topics over and stops
// it. A single node is a cluster of one and runs the same code as any other. A receipt from a
// node means that the message is synced to disk on a quorum of stores.
//
// This package only wires the parts together. They are started from the bottom up, so that each
// part starts after those that it uses, and stopped in the opposite order.
package broker
