package localcluster

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strconv"
)

// LimitDisk gives the server a file system of that many bytes for its data directory. It is a tmpfs in a mount
// namespace of the server's own, so it needs Linux but not root, and it vanishes with the process, data included.
func (s *Server) LimitDisk(size int64) error {
	if _, err := exec.LookPath("unshare"); err != nil || runtime.GOOS != "linux" {
		return fmt.Errorf("a small disk for %s needs Linux, and unshare from util-linux", s.Name)
	}
	script := fmt.Sprintf(`mount -t tmpfs -o size=%d tmpfs "$0" && exec "$@"`, size)
	s.Command = append([]string{"unshare", "--map-root-user", "--mount", "sh", "-c", script, s.DataDir}, s.Command...)
	return os.MkdirAll(s.DataDir, 0o755)
}

// MountedDataDir is the path at which other processes see the data directory of a started server with a limited disk.
func (s *Server) MountedDataDir() string {
	return "/proc/" + strconv.Itoa(s.cmd.Process.Pid) + "/root" + s.DataDir
}
