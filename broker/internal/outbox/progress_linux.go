package outbox

import (
	"net"

	"golang.org/x/sys/unix"
)

// socketProgress returns how much the other end of a TCP socket has acknowledged.
func socketProgress(conn net.Conn) (p Progress, known bool) {
	raw := rawSocket(conn)
	if raw == nil {
		return p, false
	}
	_ = raw.Control(func(fd uintptr) { // It fails only if the socket is closed.
		info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
		if err == nil && info.Bytes_acked > 0 { // Some sandboxes leave the count at 0.
			p, known = Progress{taken: int64(info.Bytes_acked), behind: info.Notsent_bytes > 0}, true
		}
	})
	return p, known
}
