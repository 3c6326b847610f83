//go:build race

package store

// The sweeps run on one goroutine, so the race detector only slows them: it gets a sample.
func init() { sweepStride = 10 }
