//go:build race

package ledger

// The simulation runs on one goroutine, so the race detector only slows it: it gets a sample.
const defaultSeeds = 20
