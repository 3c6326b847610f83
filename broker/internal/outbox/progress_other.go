//go:build !linux

package outbox

import "net"

func socketProgress(net.Conn) (p Progress, known bool) { return p, false }
