//go:build !race

package ledger

const defaultSeeds = 300
