//go:build faults

package broker

import (
	"io/fs"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/weir/weir/broker/internal/vfs"
)

const faultPoll = 20 * time.Millisecond

// faultyDisk is steered by the file "<data-dir>.fault", which holds "full" or a duration to add to
// every sync. The first operation that a fault touches creates "<data-dir>.fault.hit".
type faultyDisk struct {
	vfs.OS
	control string
	fault   atomic.Pointer[diskFault]
}

type diskFault struct {
	text  string
	delay time.Duration
	hit   atomic.Bool
}

func (n *Node) openMachine() machine {
	d := &faultyDisk{control: n.config.DataDir + ".fault"}
	d.fault.Store(&diskFault{})
	go func() {
		for ; n.life.Err() == nil; time.Sleep(faultPoll) {
			if text, _ := os.ReadFile(d.control); string(text) != d.fault.Load().text {
				delay, _ := time.ParseDuration(string(text))
				d.fault.Store(&diskFault{text: string(text), delay: delay})
			}
		}
	}()
	return machine{disk: d, wallClock: time.Now}
}

func (d *faultyDisk) noteHit(fault *diskFault) {
	if !fault.hit.Swap(true) {
		_ = os.WriteFile(d.control+".hit", nil, 0o644) // without it the run fails
	}
}

func (d *faultyDisk) full() bool {
	fault := d.fault.Load()
	if fault.text == "full" {
		d.noteHit(fault)
	}
	return fault.text == "full"
}

func (d *faultyDisk) Space(dir string) (vfs.Space, error) {
	space, err := d.OS.Space(dir)
	if d.full() {
		space.Free = 0
	}
	return space, err
}

func (d *faultyDisk) Create(path string) (vfs.File, error) {
	if d.full() {
		return nil, &fs.PathError{Op: "create", Path: path, Err: syscall.ENOSPC}
	}
	return d.wrap(d.OS.Create(path))
}

func (d *faultyDisk) Edit(path string) (vfs.File, error) { return d.wrap(d.OS.Edit(path)) }

func (d *faultyDisk) wrap(file vfs.File, err error) (vfs.File, error) {
	if err != nil {
		return nil, err
	}
	return faultyFile{file, d}, nil
}

type faultyFile struct {
	vfs.File
	disk *faultyDisk
}

// Write lets a full disk overwrite, as ext4 and XFS do, and refuses what would grow the file.
func (f faultyFile) Write(offset int64, buffers ...[]byte) error {
	if f.disk.full() {
		end := offset
		for _, b := range buffers {
			end += int64(len(b))
		}
		if size, err := f.Size(); err == nil && end > size {
			return syscall.ENOSPC
		}
	}
	return f.File.Write(offset, buffers...)
}

func (f faultyFile) Sync() error {
	if fault := f.disk.fault.Load(); fault.delay > 0 {
		f.disk.noteHit(fault)
		for end := time.Now().Add(fault.delay); time.Now().Before(end) && f.disk.fault.Load() == fault; {
			time.Sleep(faultPoll)
		}
	}
	return f.File.Sync()
}
