//go:build race

package world

// A simulation runs one task at a time, so the race detector only slows it down.
const raceDetector = true
