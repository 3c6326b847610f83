package vfs

import (
	"testing"

	"golang.org/x/sys/unix"
)

// A duplicate of the descriptor is what a child holds between fork and exec.
func TestALockEndsThoughAChildSharesItsFile(t *testing.T) {
	dir := t.TempDir()
	for range 2 {
		held, err := OS{}.Lock(dir)
		if err != nil {
			t.Fatal(err)
		}
		inherited, err := unix.Dup(int(held.(lock).dir.Fd()))
		if err != nil {
			t.Fatal(err)
		}
		defer unix.Close(inherited)
		if err := held.Close(); err != nil {
			t.Fatal(err)
		}
	}
}
