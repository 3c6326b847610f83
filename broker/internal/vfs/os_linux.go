package vfs

import (
	"errors"
	"io/fs"

	"golang.org/x/sys/unix"
)

func blockUnit(st *unix.Statfs_t) int64 { return int64(st.Frsize) } //nolint:unconvert // 32 bits on some processors

func (f osFile) Sync() error { return f.call("fdatasync", unix.Fdatasync) }

func (f osFile) WriteOut(offset, length int64) error {
	err := f.call("sync_file_range", func(fd int) error {
		return unix.SyncFileRange(fd, offset, length, unix.SYNC_FILE_RANGE_WRITE_AND_WAIT)
	})
	if errors.Is(err, errors.ErrUnsupported) || errors.Is(err, unix.EPERM) {
		return nil // Some sandboxes lack the call; Sync does all the work there.
	}
	return err
}

func (f osFile) Evict(offset, length int64) {
	_ = f.call("fadvise", func(fd int) error { return unix.Fadvise(fd, offset, length, unix.FADV_DONTNEED) })
}

// call runs a system call on the descriptor, again if a signal interrupted it.
func (f osFile) call(name string, syscall func(fd int) error) error {
	raw, err := f.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) {
		for err = syscall(int(fd)); errors.Is(err, unix.EINTR); {
			err = syscall(int(fd))
		}
	}); closed != nil {
		err = closed
	}
	if err != nil {
		return &fs.PathError{Op: name, Path: f.Name(), Err: err}
	}
	return nil
}
