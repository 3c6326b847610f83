package nats

import (
	"errors"
	"io"
	"os"
	"time"
)

// slowArrival is how long a large message may take to arrive before it gives way to those of other clients.
const slowArrival = time.Second

// arrival reads a client's large messages. Each counts in the Arrivals share from before it is allocated until it has
// been stored, forwarded or delivered. Links between nodes don't use it, so that no two nodes wait for each other.
type arrival struct {
	conn *conn
	held int64
}

// read implements wire.Reader.ReadLarge.
func (a *arrival) read(start []byte, size int) ([]byte, error) {
	if err := a.acquire(size); err != nil {
		return nil, err
	}
	whole, socket := make([]byte, size), a.conn.socket
	arrived := copy(whole, start)
	_ = socket.SetReadDeadline(time.Now().Add(slowArrival)) // A dead socket fails the read too.
	n, err := io.ReadFull(a, whole[arrived:])
	_ = socket.SetReadDeadline(time.Time{})
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return a.readSlowly(whole, arrived+n)
	}
	return whole, err
}

// readSlowly waits for the rest of a message in the Stalled share, or else in the spill file.
func (a *arrival) readSlowly(whole []byte, arrived int) ([]byte, error) {
	size, stalled := len(whole), a.conn.server.config.Topics.Env().Memory.Stalled
	if !stalled.TryAcquire(int64(size)) {
		return a.spool(whole[:arrived], size)
	}
	defer stalled.Release(int64(size))
	a.release()
	if _, err := io.ReadFull(a, whole[arrived:]); err != nil {
		return nil, err
	}
	return whole, a.acquire(size)
}

func (a *arrival) spool(start []byte, size int) ([]byte, error) {
	spool := a.conn.server.config.Outboxes.NewSpool()
	defer spool.Reset()
	arrived := len(start)
	if _, err := spool.Write(start); err != nil { // The file has no room, so others have to wait.
		spool.Reset()
		_, err := io.ReadFull(a, start[arrived:size])
		return start[:size], err
	}
	a.release()
	if _, err := io.CopyN(spool, a, int64(size-arrived)); err != nil {
		return nil, err
	}
	if err := a.acquire(size); err != nil {
		return nil, err
	}
	whole := make([]byte, size)
	_, err := io.ReadFull(spool, whole)
	return whole, err
}

// Read reads from the socket, and notes that the client is alive.
func (a *arrival) Read(b []byte) (int, error) {
	a.conn.silences.Store(0)
	return a.conn.socket.Read(b)
}

func (a *arrival) acquire(size int) error {
	server := a.conn.server
	err := server.config.Topics.Env().Memory.Arrivals.Acquire(server.ctx, int64(size))
	if err == nil {
		a.held = int64(size)
	}
	return err
}

func (a *arrival) release() {
	if a.held > 0 {
		a.conn.server.config.Topics.Env().Memory.Arrivals.Release(a.held)
		a.held = 0
	}
}
