package vfs

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

func randomFile(t *testing.T, size int) (path string, content []byte) {
	path, content = filepath.Join(t.TempDir(), "file"), make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content) // It never fails.
	if err := os.WriteFile(path, content, 0o600); err != nil {
		t.Fatal(err)
	}
	return path, content
}

func TestUncachedReadsNeedNoAlignment(t *testing.T) {
	path, content := randomFile(t, 10_000)
	f, err := OS{}.OpenUncached(path)
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	for _, from := range []int{0, 1, 4095, 4096, 9999, 10_000} {
		for _, length := range []int{1, 4096, 5000, 20_000} {
			got, want := make([]byte, length), content[from:min(from+length, len(content))]
			n, err := f.ReadAt(got, int64(from))
			if !bytes.Equal(got[:n], want) || errors.Is(err, io.EOF) != (len(want) < length) {
				t.Errorf("a read of %d bytes at %d gave %d and %v", length, from, n, err)
			}
		}
	}
}

func TestUncachedReadsAddNothingToTheCache(t *testing.T) {
	const size = 1 << 20
	path, _ := randomFile(t, size)
	plain, err := OS{}.Edit(path)
	if err != nil {
		t.Fatal(err)
	}
	defer plain.Close()
	mapped, err := unix.Mmap(int(plain.(osFile).Fd()), 0, size, unix.PROT_READ, unix.MAP_SHARED)
	if err = errors.Join(err, plain.Sync()); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Munmap(mapped) }()
	cachedPages := func() int {
		pages := make([]byte, size/os.Getpagesize())
		_, _, errno := unix.Syscall(unix.SYS_MINCORE,
			uintptr(unsafe.Pointer(&mapped[0])), size, uintptr(unsafe.Pointer(&pages[0])))
		if errno != 0 {
			t.Skipf("mincore: %v", errno)
		}
		return len(pages) - bytes.Count(pages, []byte{0})
	}
	f, err := OS{}.OpenUncached(path)
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	plain.Evict(0, size)
	if _, direct := f.(directFile); !direct || cachedPages() > 0 {
		t.Skip("this file system can't bypass the cache")
	}
	if _, err := f.ReadAt(make([]byte, size-100), 50); err != nil || cachedPages() > 0 {
		t.Errorf("the read gave %v, and left %d pages in the cache", err, cachedPages())
	}
}
