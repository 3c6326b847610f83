package peer

import (
	"net"
	"sync"
	"sync/atomic"
	"testing"
)

// Proxy is a loopback TCP proxy that can lose everything without closing anything.
type Proxy struct {
	listener net.Listener
	target   atomic.Pointer[string]
	cut      atomic.Bool
}

// NewProxy returns a proxy that closes new connections until it has a target.
func NewProxy(t testing.TB) *Proxy {
	p := &Proxy{listener: listen(t)}
	p.PointAt("")
	var accepting sync.WaitGroup
	t.Cleanup(func() {
		p.listener.Close()
		accepting.Wait()
	})
	accepting.Go(func() {
		for {
			in, err := p.listener.Accept()
			if err != nil {
				return
			}
			out, err := net.Dial("tcp", *p.target.Load())
			if err != nil {
				in.Close()
				continue
			}
			go p.pump(in, out)
			go p.pump(out, in)
		}
	})
	return p
}

func (p *Proxy) Addr() string           { return p.listener.Addr().String() }
func (p *Proxy) PointAt(address string) { p.target.Store(&address) }

// Cut starts or ends a partition. A connection that lost bytes stays silent for good.
func (p *Proxy) Cut(cut bool) { p.cut.Store(cut) }

func (p *Proxy) pump(from, to net.Conn) {
	defer from.Close()
	for buffer, dead := make([]byte, 32<<10), false; ; {
		n, err := from.Read(buffer)
		dead = dead || p.cut.Load()
		if !dead {
			if _, writeErr := to.Write(buffer[:n]); err != nil || writeErr != nil {
				to.Close()
			}
		}
		if err != nil {
			return
		}
	}
}

func listen(t testing.TB) net.Listener {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	return l
}
