package outbox

import "net"

// Progress is how far a client had read at some time. The zero value is the start of its connection.
type Progress struct {
	taken  int64
	behind bool // there was more for it to take
}

// Advanced reports whether the client has been working through a backlog since p, and sets p to the present.
// Such a client is alive, though it may be long before it sees a ping.
//
// Bytes that were taken at once prove nothing: the kernel does that for a process that hangs.
func (o *Outbox) Advanced(p *Progress) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.advanced(p)
}

func (o *Outbox) advanced(p *Progress) bool {
	conn := o.conn
	if secure, ok := conn.(interface{ NetConn() net.Conn }); ok {
		conn = secure.NetConn()
	}
	// A socket's buffer holds megabytes, which a slow link takes minutes to carry. So ask the kernel if it can tell.
	now, known := socketProgress(conn)
	if !known {
		now.taken = o.written
	}
	now.behind = now.behind || o.queued.Load() > 0
	before := *p
	*p = now
	return now.taken > before.taken && (now.behind || before.behind)
}
