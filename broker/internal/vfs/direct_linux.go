package vfs

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// directAlign is what the offset, the length and the buffer of a direct read are multiples of.
const directAlign = 4096

// OpenUncached implements FS.
func (o OS) OpenUncached(path string) (File, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECT, 0)
	if errors.Is(err, unix.EINVAL) {
		return o.Open(path)
	} else if err != nil {
		return nil, err
	}
	return directFile{osFile{f}}, nil
}

// directFile is opened with O_DIRECT.
type directFile struct{ osFile }

// ReadAt reads the aligned range around p into a buffer of its own.
func (f directFile) ReadAt(p []byte, offset int64) (int, error) {
	skip := int(offset % directAlign)
	length := (skip + len(p) + directAlign - 1) / directAlign * directAlign
	buffer := make([]byte, length+directAlign)
	buffer = buffer[-uintptr(unsafe.Pointer(&buffer[0]))%directAlign:][:length]
	var got int
	err := f.call("read", func(fd int) (err error) {
		got, err = unix.Pread(fd, buffer, offset-int64(skip))
		return err
	})
	if err == nil && got >= skip+len(p) {
		return copy(p, buffer[skip:]), nil
	}
	if err != nil && !errors.Is(err, unix.EINVAL) {
		return 0, err
	}
	// The file ends early, the read was cut short, or the device needs another alignment.
	return f.readCached(p, offset)
}

func (f directFile) readCached(p []byte, offset int64) (int, error) {
	cached, err := os.Open(f.Name())
	if err != nil {
		return 0, err
	}
	defer cached.Close()
	return cached.ReadAt(p, offset)
}
