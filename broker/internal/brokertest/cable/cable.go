// Package cable gives tests a loopback TCP proxy that can be cut or slowed.
package cable

import (
	"io"
	"net"
	"sync"
	"testing"
	"time"
)

const throttledBuffer = 128 << 10

// Cable carries the connections made to its address to a target. While it is cut it carries
// nothing and reports nothing, as a network that drops packets does.
type Cable struct {
	listener net.Listener
	workers  sync.WaitGroup

	mu      sync.Mutex
	changed sync.Cond
	target  string
	rate    int
	cut     bool
	closed  bool
	conns   map[net.Conn]struct{}
}

// New returns a cable that lasts until the test ends. It closes connections until it has a target.
func New(t testing.TB) *Cable {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	c := &Cable{listener: listener, conns: map[net.Conn]struct{}{}}
	c.changed.L = &c.mu
	c.workers.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			c.workers.Go(func() { c.carry(conn) })
		}
	})
	t.Cleanup(func() {
		listener.Close()
		c.update(func() {
			c.closed = true
			for conn := range c.conns {
				conn.Close()
			}
		})
		c.workers.Wait()
	})
	return c
}

// Addr is the address to connect to.
func (c *Cable) Addr() string { return c.listener.Addr().String() }

// Plug sends new connections to target.
func (c *Cable) Plug(target string) { c.update(func() { c.target = target }) }

// Throttle limits each new connection to that many bytes a second, each way.
func (c *Cable) Throttle(rate int) { c.update(func() { c.rate = rate }) }

// Cut holds back all bytes, both ways.
func (c *Cable) Cut() { c.update(func() { c.cut = true }) }

// Mend delivers what was held back, and carries on.
func (c *Cable) Mend() { c.update(func() { c.cut = false }) }

func (c *Cable) update(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
	c.changed.Broadcast()
}

// waitUntilMended waits until the cable is not cut, and returns its target, or "" if it is closed.
func (c *Cable) waitUntilMended() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.cut && !c.closed {
		c.changed.Wait()
	}
	if c.closed {
		return ""
	}
	return c.target
}

func (c *Cable) carry(near net.Conn) {
	defer near.Close()
	target := c.waitUntilMended()
	if target == "" {
		return
	}
	far, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	defer far.Close()
	var rate int
	c.update(func() { c.conns[near], c.conns[far], rate = struct{}{}, struct{}{}, c.rate })
	if rate > 0 { // Or else the kernel would take megabytes at once, which no slow link does.
		_ = near.(*net.TCPConn).SetReadBuffer(throttledBuffer)
		_ = far.(*net.TCPConn).SetReadBuffer(throttledBuffer)
	}
	defer c.update(func() { delete(c.conns, near); delete(c.conns, far) })
	if c.waitUntilMended() != "" {
		c.workers.Go(func() { c.copy(far, near, rate) })
		c.copy(near, far, rate)
	}
}

func (c *Cable) copy(to io.WriteCloser, from io.Reader, rate int) {
	defer to.Close()
	buffer := make([]byte, 32<<10)
	for {
		n, readErr := from.Read(buffer)
		c.waitUntilMended()
		if _, err := to.Write(buffer[:n]); err != nil || readErr != nil {
			return
		}
		if rate > 0 {
			time.Sleep(time.Duration(n) * time.Second / time.Duration(rate))
		}
	}
}
